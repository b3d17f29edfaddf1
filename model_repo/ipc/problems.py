"""Why a model cannot be loaded, in the terms that its author needs: file, line and hint."""

import msgspec

FieldPath = tuple[str | int, ...]  # An example is ("input", 1, "dims").


class Problem(msgspec.Struct, frozen=True):
    message: str
    hint: str = ""
    file: str = ""
    line: int | None = None
    field: FieldPath = ()  # Code that sees the config but not its file names a field instead.

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        text = f"{place}: {self.message}" if place else self.message
        return f"{text}\nhint: {self.hint}" if self.hint else text


class LoadError(Exception):
    def __init__(self, problem: Problem) -> None:
        super().__init__(str(problem))
        self.problem = problem


def config_error(message: str, *field: str | int, hint: str = "") -> LoadError:
    return LoadError(Problem(message, hint, field=field))
