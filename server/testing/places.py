"""Find where in a model's own files a thread, a task or a generator is."""

import inspect
import linecache
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

Frames = Iterable[tuple[FrameType, int]]  # The outermost frame comes first.


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: {linecache.getline(*self).strip()}"


Place = tuple[Line, ...]  # These are the model's own lines in a stack, the outermost first.


class Places:
    def __init__(self, is_own: Callable[[Path], bool]) -> None:
        self._is_own = cache(lambda file: is_own(Path(file)))

    def among(self, frames: Frames) -> Place:
        lines = (Line(frame.f_code.co_filename, number) for frame, number in frames)
        return tuple(line for line in lines if self._is_own(line.file))

    def of_stack(self, frame: FrameType | None) -> Place:
        return self.among(walk_stack(frame))[::-1] if frame else ()

    def of_suspended(self, item: object) -> Place:
        return self.among(_suspended(item))


def _suspended(item: Any) -> Iterator[tuple[FrameType, int]]:
    """Yield the frames of a generator or a coroutine, and of those that it is waiting for."""
    for prefix, link in (("gi", "yieldfrom"), ("ag", "await"), ("cr", "await")):
        if (frame := getattr(item, f"{prefix}_frame", None)) is not None:
            yield frame, frame.f_lineno
            inner = getattr(item, f"{prefix}_{link}")
            # A decorator such as `torch.no_grad()` keeps the model's generator in a variable.
            if inner is None and frame.f_code.co_name != item.__name__:
                inner = next(filter(_is_generator, frame.f_locals.values()), None)
            yield from _suspended(inner)


def _is_generator(item: object) -> bool:
    return inspect.isgenerator(item) or inspect.isasyncgen(item)
