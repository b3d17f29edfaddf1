"""A scenario is a few callers who each send without waiting for the last one's answer.

They send in the order in which they are listed. It is drawn, shrunk and saved.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import cycle, islice
from random import Random

import numpy as np
from hypothesis import find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from tercet.scheduler.tensors import Tensor, dtype_of
from tercet.server.client.base import Arrays
from tercet.server.client.interface import Interface
from tercet.server.lab.strategies import Range, elements_of, fit, inputs_of, is_plain, within_length


class Behavior(StrEnum):
    WAIT = "wait"
    HANG_UP = "hang_up"  # The caller hangs up after `ms`.
    DEADLINE = "deadline"  # It has a deadline of `ms`.
    READ_SLOWLY = "read_slowly"  # It pauses for `ms` before each of its first few reads.
    CUT_OFF = "cut_off"  # It hangs up halfway through sending.


LEAVING = (Behavior.HANG_UP, Behavior.DEADLINE, Behavior.CUT_OFF)
SLOW_READS = 3
MAX_MS = 3_600_000
# Most callers wait, since only an answer can be checked.
_BEHAVIORS = (Behavior.WAIT, Behavior.WAIT, *Behavior)
_MILLISECONDS = (1, 2, 5, 10, 20, 50, 100)
_STRETCHES = (1, 1, 1, 2, 0.5, 4, 1, 8, 0.25, 16)
_SIXTEENTHS = (8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15)  # The first few are spread out.
_ONCE = settings(database=None, derandomize=True)


@dataclass(frozen=True, slots=True)
class Caller:
    inputs: tuple[Tensor, ...]
    outputs: tuple[str, ...] = ()  # An empty list asks for all.
    behavior: Behavior = Behavior.WAIT
    ms: int = 0
    binary: bool = False  # This applies over HTTP, if the server has that extension.


Scenario = tuple[Caller, ...]


def repeated(history: Sequence[Scenario], rounds: int) -> Iterator[list[Scenario]]:
    """Yield a history that many times, with callers who leave sooner or later in some rounds.

    On a server that is slower or faster than before, the same hang-up misses the line that it hit.
    """

    def stretched(caller: Caller, factor: float) -> Caller:
        if caller.behavior not in LEAVING or factor == 1 or not caller.ms:
            return caller
        return replace(caller, ms=max(1, int(factor * caller.ms)))

    for factor in islice(cycle(_STRETCHES), rounds):
        yield [tuple(stretched(caller, factor) for caller in scenario) for scenario in history]


def hang_ups(seconds: Mapping[Caller, float]) -> list[Scenario]:
    """Make lone callers who hang up all through the time that their answers take.

    Drawn callers leave within 100 ms, which reaches only the beginning of a slow model's work.
    """
    return [
        (replace(caller, behavior=Behavior.HANG_UP, ms=min(math.ceil(ms), MAX_MS)),)
        for share, caller in zip(_SIXTEENTHS, cycle(seconds))
        for ms in [1000 * seconds[caller] * share / 16]
    ]


@dataclass(frozen=True, slots=True)
class ScenarioSpace:
    """Which requests may be drawn."""

    interface: Interface
    ranges: dict[str, Range]  # Every numeric input has one.
    sizes: tuple[int, int]
    ragged: bool
    callers: int

    def scenarios(self) -> st.SearchStrategy[Scenario]:
        arrays = inputs_of(self.interface, self.ranges, self.sizes, ragged=self.ragged)
        names = [spec.name for spec in self.interface.outputs]
        outputs = st.lists(st.sampled_from(names), unique=True) if names else st.just([])

        @st.composite
        def callers(draw: st.DrawFn) -> Caller:
            inputs = tuple(Tensor.from_numpy(*item) for item in draw(arrays).items())
            wanted, binary = tuple(draw(outputs)), draw(st.booleans())
            behavior = draw(st.sampled_from(_BEHAVIORS))
            timed = behavior not in (Behavior.WAIT, Behavior.CUT_OFF)
            ms = draw(st.sampled_from(_MILLISECONDS)) if timed else 0
            return Caller(inputs, wanted, behavior, ms, binary)

        # With `min_size=1`, Hypothesis sometimes fails to shrink away the first caller.
        lists = st.lists(callers(), max_size=self.callers)
        return lists.filter(lambda drawn: drawn != []).map(tuple)

    def samples(self, count: int, seed: int) -> list[Caller]:
        """Draw about that many callers who wait for every output, the simplest first."""
        drawn: list[Caller] = []

        def keep(arrays: Arrays) -> bool:
            drawn.append(Caller(tuple(Tensor.from_numpy(*item) for item in arrays.items())))
            return False

        inputs = inputs_of(self.interface, self.ranges, self.sizes, ragged=self.ragged)
        few = settings(database=None, deadline=None, derandomize=False, max_examples=count)
        with suppress(NoSuchExample):
            find(inputs, keep, settings=few, random=Random(seed))
        return drawn

    def plain(self, near: float) -> Caller:
        """Make a caller who waits, with the smallest shapes and numbers closest to `near`."""
        inputs = []
        required = [spec for spec in self.interface.inputs if not spec.optional]
        for spec in self.interface.inputs if near else required or self.interface.inputs[:1]:
            shape = [self.sizes[0] if dim == -1 else dim for dim in spec.published_shape]
            if self.interface.max_batch_size and spec.published_shape[:1] == (-1,):
                shape[0] = 1
            value: object = b"" if spec.datatype == "BYTES" else False
            only = None
            if spec.name in self.ranges:
                low, high = fit(spec, self.ranges[spec.name])
                value = number = min(max(near, low), high)
                only = number, number
            if is_plain(self.interface, spec):
                value = find(
                    elements_of(self.interface, spec, only), lambda _: True, settings=_ONCE
                )
            array = np.empty(
                within_length(self.interface, spec, tuple(shape)), dtype_of(spec.datatype)
            )
            array.fill(value)
            inputs.append(Tensor.from_numpy(spec.name, array))
        return Caller(tuple(inputs))
