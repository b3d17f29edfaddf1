"""Read the integers and the sizes of containers in a model's variables, without running its code.

A pool of any kind keeps such a count, so one that moves with each cancel suggests a leak.
"""

import gc
from collections import deque
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from types import FrameType, FunctionType, ModuleType

Key = tuple[int, int]  # This is an object's id, and the position of an integer in it.
Counts = dict[Key, int]

_SIZE = -1  # This position stands for the object's own size.
_CONTAINERS = (list, deque, set, dict, tuple)
_DEPTH = 8
_MAX_OBJECTS = 20_000
_MAX_MEMBERS = 256  # A larger container holds data, and is not looked into.


def read_counts(module: ModuleType, instance: object, is_own: Callable[[Path], bool]) -> Counts:
    counts: Counts = {}
    seen: dict[int, object] = {}
    waiting: deque[tuple[object, int]] = deque([(module, 0), (instance, 0)])
    while waiting and len(seen) < _MAX_OBJECTS:
        item, depth = waiting.popleft()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if (size := _size(item)) is not None:
            counts[id(item), _SIZE] = size
        if depth == _DEPTH or (size or 0) > _MAX_MEMBERS:
            continue
        for position, member in enumerate(_members(item, is_own)):
            if type(member) is int:
                counts[id(item), position] = member
            elif gc.is_tracked(member) or type(member) is dict:
                waiting.append((member, depth + 1))
    return counts


def moved(before: Counts, after: Counts, least: int) -> set[Key]:
    return {key for key in before.keys() & after.keys() if abs(after[key] - before[key]) >= least}


def _size(item: object) -> int | None:
    for kind in _CONTAINERS:
        if issubclass(type(item), kind):
            return kind.__len__(item)  # type: ignore[arg-type]
    return SimpleQueue.qsize(item) if issubclass(type(item), SimpleQueue) else None  # type: ignore[arg-type]


def _members(item: object, is_own: Callable[[Path], bool]) -> list[object]:
    if type(item) is ModuleType:
        variables = dict(vars(item))
        if not ((file := variables.get("__file__")) and is_own(Path(file))):
            return []
        return [value for name, value in variables.items() if not name.startswith("__")]
    return [] if issubclass(type(item), type | FunctionType | FrameType) else gc.get_referents(item)
