"""Parses a scenario's file, and finds the line that an error is about."""

import difflib
import re
import tomllib
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from tercet.model_repo.ipc.problems import FieldPath, LoadError, Problem
from tercet.server.lab.simulate.scenario import FORMAT
from tercet.server.telemetry.event_log import header_line

BUILT_IN = Path(__file__).with_name("built_in.toml")
MAX_BYTES = 1 << 18

T = TypeVar("T")

_STATEMENT = re.compile(r"^[ \t]*(?:\[+[ \t]*[A-Za-z]|[\w.\"' -]+=)", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Source:
    path: Path
    text: str

    @classmethod
    def read(cls, path: Path) -> "Source":
        """Read the file's text. Raises `LoadError`."""
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
            if data.startswith(header_line().partition(b",")[0]):
                message = "this is an event log, and not a scenario"
                hint = "`tercet trace` and `tercet simulate` read a log from a file, or from -"
            elif len(data) <= MAX_BYTES:
                return cls(path, data.decode("utf-8-sig"))
            else:
                message, hint = f"a scenario may be at most {MAX_BYTES >> 10} KiB", ""
        except OSError as error:
            message, hint = f"cannot read the scenario: {error.strerror}", ""
        except UnicodeDecodeError:
            message, hint = "the file is not UTF-8 text", "save it as UTF-8"
        raise LoadError(Problem(message, hint, str(path)))

    def parse(self, table: type[T]) -> T:
        """Parse the text and check each value. Raises `LoadError`."""
        try:
            values = tomllib.loads(self.text)
        except (ValueError, RecursionError) as error:
            raise LoadError(Problem(f"not valid TOML: {error}", file=str(self.path))) from None
        if "format" not in values:
            raise self.error("the scenario has no `format`", hint=f"begin with: format = {FORMAT}")
        if values["format"] != FORMAT:
            message = f"this release reads format {FORMAT}; got {values['format']!r}"
            raise self.error(message, "format")
        try:
            return msgspec.convert(values, table)
        except msgspec.ValidationError as error:
            raise self._explain(str(error), table, values) from None

    def error(self, message: str, *field: str | int, hint: str = "") -> LoadError:
        return LoadError(Problem(message, hint, str(self.path), self._line(field)))

    def _explain(self, text: str, table: type, values: dict[str, Any]) -> LoadError:
        message, _, where = text.partition(" - at `$")
        field = [int(key) if key.isdigit() else key for key in re.findall(r"\w+", where)]
        hint = ""
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", message, re.DOTALL):
            message, hint = "unknown key", suggestion(unknown[1], _choices(table, field, values))
            field.append(unknown[1])
        elif invalid := re.fullmatch(r"Invalid (?:enum )?value '(.*)'", message, re.DOTALL):
            message = f"unknown value {invalid[1]!r}"
            hint = suggestion(invalid[1], _choices(table, field, values))
        message = message.replace("Object missing required field", "missing").replace(" | null", "")
        message = message[0].lower() + message[1:].replace("object", "table")
        keys = ".".join(key for key in field if isinstance(key, str))
        return self.error(f"{keys}: {message}" if keys else message, *field, hint=hint)

    def _line(self, field: FieldPath) -> int | None:
        """`tomllib` keeps no positions, so find the shortest start of the file with the value."""
        starts = [found.start() for found in _STATEMENT.finditer(self.text)]
        ends = [*starts[1:], len(self.text)]
        index = bisect_left(ends, True, key=lambda end: _has(self.text[:end], field))
        if not field or index >= len(starts):
            return None
        return self.text.count("\n", 0, starts[index]) + 1


def suggestion(word: str, known: list[str]) -> str:
    if close := difflib.get_close_matches(word, known, 1):
        return f"did you mean {close[0]}?"
    return f"expected one of {', '.join(known)}"


def _has(text: str, field: FieldPath) -> bool:
    try:
        value: Any = tomllib.loads(text)
        for key in field:
            value = value[key]
    except (ValueError, LookupError, TypeError):
        return False
    return True


def _choices(root: type, field: list[str | int], value: Any) -> list[str]:
    """List the keys of the table at this field, or the words that its value may be."""
    kind = inspect.type_info(root)
    for key in field:
        if key == "kind":
            return [str(table.tag) for table in _tables(kind)]
        if isinstance(kind, inspect.VarTupleType):
            kind = kind.item_type
        else:
            kind = _fields(kind, value)[str(key)]
        value = value[key]
    if isinstance(kind, inspect.LiteralType):
        return [str(word) for word in kind.values]
    return list(_fields(kind, value))


def _tables(kind: inspect.Type) -> Iterator[inspect.StructType]:
    members = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    return (member for member in members if isinstance(member, inspect.StructType))


def _fields(kind: inspect.Type, value: dict[str, Any]) -> dict[str, inspect.Type]:
    table = next(table for table in _tables(kind) if table.tag in (None, value.get("kind")))
    return {field.name: field.type for field in table.fields}
