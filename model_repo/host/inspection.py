"""Look at what a thread or task was given, to tell a request's work from a background loop."""

import dis
from collections import UserDict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from graphlib import CycleError, TopologicalSorter
from inspect import unwrap
from itertools import pairwise
from queue import Queue, SimpleQueue
from traceback import walk_tb
from types import CodeType, CoroutineType, FunctionType, MethodType, ModuleType
from typing import Any

from tercet.model_repo.host.session import Session, Work

QUEUES = (Queue, SimpleQueue)
_MAX_FIELDS = 1024  # At most this many objects at each depth are searched.
_ITERATES = {"FOR_ITER", "GET_ANEXT", "SEND"}  # A `for` or an `await` jumps back to these.
_LEAVES = ("RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")

_models: list[object] = []


class WorkHolder:
    """A request or a response sender. A thread that is handed one works for its request."""

    __slots__ = ()
    _work: Work | None


def follow_model(model: object) -> None:
    """Note the model's module or object, since what it refers to outlasts requests."""
    if Session.current is not None:  # A unit test's process loads many models.
        _models.append(model)


def kept_by_model(depth: int) -> set[int]:
    """Return the ids of the model's attributes and globals, and of what they hold."""
    own = [value for model in _models for value in _attributes(model)]
    return set(map(id, [*_models, *_reachable(own, depth)]))


def works_in(items: Iterable[object], depth: int, skipped: Collection[int] = ()) -> list[Work]:
    """Find the works of the requests and senders that the items are, or hold."""
    found = _reachable(items, depth, skipped)
    return [item._work for item in found if issubclass(type(item), WorkHolder) and item._work]


def split_call(function: Any, arguments: Iterable[object]) -> tuple[CodeType | None, list[object]]:
    """Return the code that a function or coroutine runs, and its arguments and closure."""
    given = list(arguments)
    if isinstance(function, CoroutineType):
        return function.cr_code, [*given, *_fields(function)]
    while isinstance(function, partial):
        given = [*function.args, *function.keywords.values(), *given]
        function = function.func
    if getattr(function, "__qualname__", "") == "Context.run" and given:  # asyncio.to_thread
        return split_call(given[0], given[1:])
    if isinstance(function, MethodType):
        function = function.__func__
    if not isinstance(function, FunctionType):
        return None, given
    function = unwrap(function, stop=lambda each: not isinstance(each.__wrapped__, FunctionType))  # type: ignore[attr-defined]
    return function.__code__, [*given, *_fields(function)]


def is_streamer(item: object) -> bool:
    """Whether the item has the methods of transformers' streamers."""
    return hasattr(type(item), "put") and hasattr(type(item), "end")


def is_data(item: Any) -> bool:
    """Whether the item is what a request's thread is given: tensors, or a way to send results."""
    values = list(item.values()) if issubclass(type(item), dict | UserDict) else [item]
    return any(
        hasattr(type(value), "__dlpack__") or issubclass(type(value), QUEUES) or is_streamer(value)
        for value in values[:_MAX_FIELDS]
    )


@lru_cache(1024)
def has_while_loop(code: CodeType) -> bool:
    """Whether the code can run in a circle, other than through a `for` or an `await`."""
    steps = list(dis.get_instructions(code))
    iterates = {step.offset for step in steps if step.opname in _ITERATES}
    graph = TopologicalSorter[int]()
    for step, following in reversed(list(pairwise([*steps, steps[-1]]))):
        if step.opname == "EXTENDED_ARG" and following.offset in iterates:
            iterates.add(step.offset)
        if step is not following and not step.opname.startswith(_LEAVES):
            graph.add(following.offset, step.offset)
    for step in steps:
        if step.opcode in dis.hasjrel and (
            step.argval > step.offset or step.argval not in iterates
        ):
            graph.add(step.argval, step.offset)
    try:
        graph.prepare()
    except CycleError:
        return True
    return False


def in_use_at(error: BaseException, wanted: Callable[[type], bool]) -> list[object]:
    """Find the objects of the wanted types that the code which raised was working with."""
    found: list[object] = []
    for frame, _ in walk_tb(error.__traceback__):
        if not frame.f_globals.get("__name__", "").startswith("tercet."):
            scopes = frame.f_globals, getattr(frame.f_locals.get("self"), "__dict__", {})
            named = [scope.get(name) for scope in scopes for name in frame.f_code.co_names]
            used = _reachable([*frame.f_locals.values(), *named], 2)
            found += (item for item in used if wanted(type(item)))
    return found


def _reachable(items: Iterable[object], depth: int, skipped: Collection[int] = ()) -> Iterator[Any]:
    level = list(items)
    for left in range(depth, -1, -1):
        below: list[object] = []
        for item in level:
            if id(item) not in skipped:
                yield item
                with suppress(Exception):  # A proxy object may raise when it is looked at.
                    if left and len(below) + len(fields := _fields(item)) <= _MAX_FIELDS:
                        below += fields
        level = below


def _fields(item: object) -> Collection[object]:
    for model in _models:
        if item is model:  # Every thread can reach the model, so what that holds says nothing.
            return ()
    match item:
        case tuple() | list() | set():
            return item
        case dict():
            return item.values()
        case MethodType():
            return [item.__self__]
        case partial():
            return [item.func, *item.args, *item.keywords.values()]
        case FunctionType():
            held = list(item.__defaults__ or ())
            for cell in item.__closure__ or ():
                with suppress(ValueError):  # The variable has no value yet.
                    held.append(cell.cell_contents)
            return held
        case CoroutineType() if item.cr_frame is not None:
            return list(item.cr_frame.f_locals.values())
        case ModuleType() | type():
            return ()
    return _attributes(item)


def _attributes(item: object) -> list[object]:
    return list(getattr(item, "__dict__", {}).values())
