"""A digest of all that can bear on a run's future, taken while every task is blocked.

Two runs with one fingerprint have the same futures, for these reasons:

- What happens next depends only on the objects that the tasks and the outside world can reach, on
  where each task is suspended, on the clock, and on the order in which Trio runs tasks.
- The digest covers that graph of objects: each one's type and every field, the order of each dict
  and list, and which references lead to the same object. It follows whatever fields an object has,
  so a new field counts without a change here. A type that it cannot read is an error.
- A suspended coroutine counts as its code, its instruction, its locals and its stack. A timer
  counts through the cancel scope that holds its deadline.
- Under `fixed_order`, the order of a turn depends only on the tasks' relative ages, which count.
- The judge is one of the objects, so two runs are merged only if they would be judged alike.

The two tables below are the only exceptions, and each entry says why it is safe. Any other
difference keeps two runs apart, even one that could never matter. That costs time, and never hides
an ordering. The digest has 128 bits, so a collision is not a practical concern.
"""

import gc
import marshal
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import cache, partial
from hashlib import blake2b
from itertools import chain, count
from struct import calcsize
from typing import Any

from trio.lowlevel import Task

# Nothing inside an object of these types counts. They are named, since some are private.
_OPAQUE = {
    # Counts for the metrics and the console, on which no decision of the scheduler depends.
    "tercet.scheduler.statistics.Counters",
    "tercet.scheduler.statistics.RecentCancel",
    # These follow from the scenario. A model's place in the registry says which spec it has.
    "tercet.scheduler.spec.ModelSpec",
    "tercet.scheduler.graph.Graph",
    "tercet.scheduler.graph.Route",
    "tercet.server.lab.explore.scenario.Setup",
    "functools._lru_cache_wrapper",  # An ensemble's cache of its graph's routes.
    "trio.CancelReason",  # Only the text of a `Cancelled` comes from it.
    # An async generator refers to the loop, whose tasks and timers count by themselves.
    "trio.Runner",
    "trio.AsyncGenerators",
}
# These fields do not count.
_SKIPPED = {
    # Nothing sets a context variable, a task's age counts as its place, and the rest are counts.
    "trio.Task": {"context", "_counter", "_cancel_points", "_schedule_points"},
    "tercet.scheduler.runtime.Runtime": {"recent_cancels"},  # It is for the console.
    # These explain a violation, and do not decide whether there is one. Any event of a released
    # request is a violation, since the engine never uses a number twice.
    "tercet.server.lab.trace.invariants.Checker": {"_released"},
    "tercet.server.lab.trace.invariants._Call": {"history"},
    "tercet.server.lab.explore.judge.Judge": {"events"},
    "tercet.server.lab.explore.world.World": {"noticed"},  # It is cleared before each use.
}

_ATOMS = frozenset([types.NoneType, bool, int, float, str, bytes])
_Reader = Callable[[Any], Iterable[object]]


def fingerprint(root: object, tasks: Sequence[Task]) -> bytes:
    """`tasks` are the run's own, oldest first. Digests can be compared only within one process."""
    # An object is written as its place in this list, and its parts are written in their turn.
    objects: list[Any] = [root, *tasks]
    places = {id(each): place for place, each in enumerate(objects)}
    written: list[object] = []
    sets = []
    for each in objects:
        kind: type = type(each)
        written.append([id(kind)])
        if kind in (set, frozenset, weakref.WeakSet):
            sets.append(each)
            continue
        for part in _reader(kind)(each):
            if (kind := type(part)) in _ATOMS:
                written.append(part)
            elif (place := places.get(id(part))) is not None:
                written.append((place,))
            elif kind is Task:  # It is the explorer's own task, or one of Trio's.
                written.append(())
            else:
                if not issubclass(kind, tuple):  # It does not matter whether a tuple is shared.
                    places[id(part)] = len(objects)
                written.append((len(objects),))
                objects.append(part)
    for members in sets:
        written.append(sorted(filter(None, [_member(members, each, places) for each in members])))
    # Later versions of the format write a value differently if it is shared.
    return blake2b(marshal.dumps(written, 2), digest_size=16).digest()


def _member(members: object, member: object, places: dict[int, int]) -> str | None:
    """A set has no order, so its members are named by the places at which they were found."""
    if type(member) in _ATOMS or isinstance(member, Enum):
        return repr(member)
    if id(member) in places:
        return f"@{places[id(member)]}"
    if isinstance(members, weakref.WeakSet) or type(member).__name__ in ("Task", "CancelStatus"):
        return None  # It is garbage, or it belongs to a task that is not the run's.
    raise TypeError(f"cannot fingerprint a {type(member).__qualname__} that only a set holds")


def _items(mapping: dict[object, object]) -> Iterable[object]:
    return chain.from_iterable(mapping.items())


def _coroutine(frame_name: str, coroutine: Any) -> Iterable[object]:
    """The collector sees the stack too, which has a loop's iterator and what is awaited."""
    parts = [part for part in gc.get_referents(coroutine) if type(part) is not types.FrameType]
    frame = getattr(coroutine, frame_name)
    return parts if frame is None else (frame.f_lasti, " ".join(frame.f_locals), *parts)


def _iterator(iterator: Any) -> Iterable[object]:
    """An iterator's pickled form has its position, and the collector knows what it is over."""
    return *iterator.__reduce__()[1:], *gc.get_referents(iterator)


_ITERABLES: list[Iterable[object]] = [[], (), {}, {}.values(), {}.items(), range(0)]
_READERS: dict[type, _Reader] = {
    object: lambda _: (),
    list: iter,
    tuple: iter,
    deque: iter,
    dict: _items,
    OrderedDict: _items,
    defaultdict: _items,
    count: lambda counter: (repr(counter),),
    partial: lambda call: (call.func, call.args, call.keywords),
    types.CellType: gc.get_referents,
    types.CodeType: lambda code: (id(code),),
    types.CoroutineType: partial(_coroutine, "cr_frame"),
    types.GeneratorType: partial(_coroutine, "gi_frame"),
    types.AsyncGeneratorType: partial(_coroutine, "ag_frame"),
    types.FunctionType: lambda each: (id(each.__code__), each.__closure__, each.__defaults__),
    types.MethodType: lambda method: (method.__func__, method.__self__),
    types.BuiltinMethodType: lambda method: (method.__name__, method.__self__),
    types.ModuleType: lambda module: (module.__name__,),
    types.TracebackType: lambda _: (),
    **{type(iter(each)): _iterator for each in _ITERABLES},
}


def _name(kind: type) -> str:
    """Trio's releases differ in the modules that they give for their classes."""
    module = "trio" if kind.__module__.startswith("trio.") else kind.__module__
    return f"{module}.{kind.__name__}"


@cache
def _reader(kind: type) -> _Reader:
    """Return a function that lists the parts of an object of this type."""
    names = list(map(_name, kind.__mro__))
    if kind in _READERS:
        return _READERS[kind]
    if names[0] in _OPAQUE:
        return lambda _: ()
    if names[0] in ("builtins.anext_awaitable", "builtins.coroutine_wrapper"):
        return gc.get_referents  # Each only wraps a coroutine.
    if issubclass(kind, Enum | type | types.MethodDescriptorType | types.WrapperDescriptorType):
        return lambda constant: (id(constant),)
    if issubclass(kind, BaseException):
        return lambda error: (error.args, vars(error))
    if issubclass(kind, tuple):
        return iter
    slots = [
        name
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
        and name not in ("__weakref__", "__dict__")
    ]
    # A type that is written in C may have state that no field shows. Its size gives that away.
    pointers = len(slots) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    if kind.__itemsize__ or kind.__basicsize__ != object.__basicsize__ + pointers * calcsize("P"):
        raise TypeError(f"cannot fingerprint a {names[0]}")
    skipped = {field for name in names for field in _SKIPPED.get(name, ())}
    slots = [name for name in slots if name not in skipped]

    def read_slots(each: object) -> list[object]:
        return [getattr(each, name, NotImplementedError) for name in slots]  # A slot may be unset.

    def read_all(each: object) -> list[object]:
        fields = vars(each)
        keys = sorted(fields.keys() - skipped)
        return [" ".join(keys), *map(fields.__getitem__, keys), *read_slots(each)]

    return read_all if kind.__dictoffset__ else read_slots
