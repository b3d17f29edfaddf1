"""Recognize the files that a model's compiled code, or a program that it runs, has made.

A host reports only what its Python code writes, and Linux does not say who wrote a file. So a new
data file counts as the model's own if the model's processes have just written that many bytes.
"""

from collections import deque
from pathlib import Path

from tercet.model_repo.backends.table import model_filenames
from tercet.model_repo.instances.stamps import Stamp

_NEVER_OUTPUT = ("*.py", "*.pbtxt", "*.so", *model_filenames())


def may_be_output(path: Path) -> bool:
    return bool(path.name) and not any(map(path.match, _NEVER_OUTPUT))


class Outputs:
    def __init__(self) -> None:
        self.known: Stamp = {}  # Each is as the model last left it.
        # The bytes that had been written before each of the last two looks that found no edit.
        self._counts = deque([0], 2)

    def look(self, loaded: Stamp, now: Stamp, before: int, after: int) -> set[Path]:
        """Return the paths that are as the model left them, or that it made and are now gone.

        The numbers count the bytes that the model had written before and after `now` was taken.
        """
        gone = self.known.keys() - now.keys()
        changes = {
            path: marks
            for path, marks in now.items()
            if marks not in (loaded.get(path), self.known.get(path))
            and (path in self.known or path not in loaded)
            and may_be_output(path)
            and (not path.parts[0].isdecimal() or Path(path.parts[0]) in loaded)
        }
        growth = sum(
            max(0, marks[0] - (self.known.get(path) or (0,))[0])
            for path, marks in changes.items()
            if marks
        )
        if not changes or after - min(self._counts) >= max(1, growth):
            self._counts.append(before)
            self.known |= changes
        self.known = {path: marks for path, marks in self.known.items() if path not in gone}
        return gone | {path for path, marks in self.known.items() if marks == now[path]}
