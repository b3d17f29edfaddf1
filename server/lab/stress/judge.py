"""Judges the values of answers, by holding them to the answers that lone requests get.

A few requests, the probes, are learned before any caller has hung up. They are sent again after
each scenario, so the next scenario starts on a server whose lone answers can still be trusted.

A model may be random in rare cases, so one difference proves nothing. It is a fault only if it
keeps coming after cancels or among other callers, too often for chance, and never comes alone.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import trio

from tercet.server.lab.stress.checks import Fault, Kind
from tercet.server.lab.stress.player import Heard, Player
from tercet.server.lab.stress.scenario import LEAVING, Behavior, Caller, Scenario
from tercet.server.lab.values import Array, Values, describe, differing

PROBES = 3  # Two would each keep to one of a model's two connections, and hide a stale reply.
_LEARNING_ROUNDS = 8
_CHANCE = 1e-3  # A difference is a fault once randomness is this unlikely to explain it.
_LONE_FIRST, _LONE_EACH, _REPLAYS, _PROBE_ROUNDS = 20, 5, 30, 12
_CONFIRMING_TIMEOUTS = 6  # Confirming a difference may take this many times --timeout.
_FLOOR = 0.01  # An output near zero is rounded as if it were this share of its usual size.
_MAX_HISTORY = 32 << 20  # Bytes, with `_CALLER_BYTES` for each caller.
_CALLER_BYTES = 256


class Judge:
    """Plays scenarios as `Player` does, with the lone requests that judging them needs."""

    def __init__(self, player: Player, tolerance: float) -> None:
        self.player = player
        self.probes: dict[Caller, Values] = {}
        self.seconds: dict[Caller, float] = {}  # A probe has been answered this quickly.
        self.random: set[str] = set()  # These outputs differ between lone requests.
        self.matched = 0  # This many answers were held to a lone answer, and agreed.
        self.unconfirmed = ""  # This describes a difference that did not come again.
        self.history: deque[Scenario] = deque()  # These were played since the probes were learned.
        self._tolerance = tolerance
        self._floors: dict[str, float] = {}
        self._agreed = 0  # The probes have given their first answers again this many times.
        self._confirmed = False  # A wrong answer has been confirmed, so the next needs no proof.
        self._history_bytes = 0

    @property
    def judged(self) -> set[str]:
        return {name for values in self.probes.values() for name in values} - self.random

    async def learn(
        self, candidates: Sequence[Caller], seconds: float
    ) -> tuple[Scenario, Fault] | None:
        """Choose the probes, and find which outputs are random. Return any fault that was met."""
        self.probes, self._agreed, self._history_bytes = {}, 0, 0
        self.history.clear()
        first: dict[Caller, Values] = {}
        end = trio.current_time() + seconds
        try:
            for caller in dict.fromkeys(map(alone, candidates)):
                if len(first) >= 2 and trio.current_time() > end:
                    break
                # Cutting a stream short would be a cancel, after which nothing can be learned.
                if values := await self._ask(caller):
                    first[caller] = values
            self._floors = _floors(list(first.values()))
            for turn in range(0 if self._confirmed else _LEARNING_ROUNDS):
                if turn >= 2 and trio.current_time() > end:
                    break
                for caller in self._choose(first) if turn else first:
                    start = trio.current_time()
                    if (values := await self._ask(caller)) is not None:
                        took = trio.current_time() - start
                        self.seconds[caller] = min(took, self.seconds.get(caller, took))
                        self.random.update(self._differing(first[caller], values))
                        self._agreed += turn > 0
        except Fault as fault:
            return (caller,), fault
        self.probes = {caller: first[caller] for caller in self._choose(first)}
        return None

    async def play(self, scenario: Scenario, seconds: float = math.inf) -> Fault | None:
        self._remember(scenario)
        end = trio.current_time() + seconds
        try:
            expected = dict(self.probes)
            is_lone = len(scenario) == 1 and scenario[0].behavior is Behavior.WAIT
            for caller in scenario if self.judged and not is_lone else ():
                wanted = caller.behavior not in LEAVING and alone(caller) not in expected
                if wanted and (values := await self._ask(alone(caller), end)):
                    expected[alone(caller)] = values
            heard = await self._play(scenario, end)
            if wrong := self._first_wrong(heard, expected):
                await self._confirm(scenario, expected, *wrong)
        except Fault as fault:
            return fault
        return None

    async def is_healthy(self) -> bool:
        if not await self.player.is_healthy():
            return False
        try:
            return not await self._wrong_probes()
        except Fault:
            return False

    def _choose(self, first: dict[Caller, Values]) -> list[Caller]:
        """Prefer requests whose answers differ, since only those show one given for another."""
        chosen: list[Caller] = []
        for caller, values in first.items():
            if all(self._differing(first[other], values) for other in chosen):
                chosen.append(caller)
        return list(dict.fromkeys([*chosen, *first]))[:PROBES]

    async def _ask(self, caller: Caller, end: float = math.inf) -> Values | None:
        """Send a lone request. A refusal gives no outputs, and any other lack of an answer None."""
        heard: list[Heard] = []
        if fault := await self.player.call((caller,), end, heard):
            raise fault
        return heard[0].values if heard else None

    async def _play(self, scenario: Scenario, end: float) -> list[Heard]:
        heard: list[Heard] = []
        if fault := await self.player.play(scenario, end, list(self.probes), heard):
            raise fault
        # A batch may be refused for another caller's values.
        return [each for each in heard if each.values or each.is_after]

    def _first_wrong(
        self, heard: list[Heard], expected: dict[Caller, Values]
    ) -> tuple[Heard, list[str]] | None:
        for each in heard:
            if (values := expected.get(alone(each.caller))) is not None:
                if names := self._differing(values, each.values):
                    return each, names
                self.matched += bool(set(values) - self.random)
                self._agreed += each.is_after
        return None

    def _differing(self, expected: Values, got: Values) -> list[str]:
        interface = self.player.target.interface
        if interface.max_batch_size and not self.player.target.decoupled:
            got = {name: _unpadded(expected.get(name, []), arrays) for name, arrays in got.items()}
        names = differing(expected, got, self._tolerance, self._floors)
        return [name for name in names if name not in self.random]

    async def _wrong_probes(self) -> list[list[str]]:
        """Send each probe alone, and return the outputs that differ for each that is wrong."""
        answers = [(values, await self._ask(probe)) for probe, values in self.probes.items()]
        found = (self._differing(old, new) for old, new in answers if new is not None)
        return [names for names in found if names]

    async def _confirm(
        self, scenario: Scenario, expected: dict[Caller, Values], wrong: Heard, names: list[str]
    ) -> None:
        """Raise `Fault` if the model's own randomness cannot explain a difference."""
        request = alone(wrong.caller)
        detail = describe(names[0], expected[request], wrong.values)
        detail += ", which is what the same request got alone"
        if wrong.is_after:
            detail += " (for a plain request, after this scenario)"
        end = trio.current_time() + _CONFIRMING_TIMEOUTS * self.player.timeout
        if (
            self._confirmed
            or await self._lasts(names, end)
            or await self._recurs(scenario, request, expected[request], names, end)
        ):
            self._confirmed = True
            raise Fault(Kind.WRONG_ANSWER, detail)
        if not self.random.issuperset(names):
            self.unconfirmed = detail

    async def _lasts(self, names: list[str], end: float) -> bool:
        """Whether the probes, which always agreed before, now keep getting other answers."""
        asked = wrong = 0
        latest: dict[Caller, Values] = {}
        for probe in islice(cycle(self.probes), _PROBE_ROUNDS * PROBES):
            if (asked >= 2 * PROBES and not wrong) or trio.current_time() > end:
                break
            if (values := await self._ask(probe)) is not None:
                latest[probe] = values
                asked, wrong = asked + 1, wrong + bool(self._differing(self.probes[probe], values))
                if (
                    len(latest) == len(self.probes)
                    and _chance(self._agreed, asked, wrong) < _CHANCE
                ):
                    # An output that changes for all requests alike is a clock, or the like.
                    self.random |= self._constant(self.probes, names) & self._constant(
                        latest, names
                    )
                    return not self.random.issuperset(names)
        return False

    def _constant(self, answers: dict[Caller, Values], names: list[str]) -> set[str]:
        first, *rest = answers.values()
        varying = {name for other in rest for name in self._differing(first, other)}
        return {name for name in names if rest and name in first} - varying

    async def _recurs(
        self, scenario: Scenario, request: Caller, expected: Values, names: list[str], end: float
    ) -> bool:
        """Whether the request keeps getting other answers in the scenario, and never alone."""
        lone = asked = wrong = 0
        for turn in range(_REPLAYS):
            for _ in range(_LONE_EACH if turn else _LONE_FIRST):
                if self.random.issuperset(names) or trio.current_time() > end:
                    return False
                if (values := await self._ask(request)) is not None:
                    self.random.update(self._differing(expected, values))
                    lone += 1
            self._remember(scenario)
            for each in await self._play(scenario, end):
                if alone(each.caller) == request:
                    asked, wrong = asked + 1, wrong + bool(self._differing(expected, each.values))
            if _chance(lone, asked, wrong) < _CHANCE or await self._lasts(names, end):
                return not self.random.issuperset(names)
        return False

    def _remember(self, scenario: Scenario) -> None:
        self.history.append(scenario)
        self._history_bytes += _size(scenario)
        while self._history_bytes > _MAX_HISTORY and len(self.history) > 1:
            self._history_bytes -= _size(self.history.popleft())


def alone(caller: Caller) -> Caller:
    return replace(caller, behavior=Behavior.WAIT, ms=0)


def _chance(agreed: int, asked: int, wrong: int) -> float:
    """How likely a random model is to differ only in the later answers: Fisher's exact test."""
    return math.comb(asked, wrong) / math.comb(agreed + asked, wrong)


def _floors(answers: list[Values]) -> dict[str, float]:
    sizes: dict[str, list[float]] = {}
    for values in answers:
        for name, (array, *_) in values.items():
            if array.dtype.kind not in "biuO":
                magnitudes = np.abs(array[np.isfinite(array)].astype(np.float64))
                sizes.setdefault(name, []).append(magnitudes.max(initial=0))
    return {name: _FLOOR * sorted(found)[len(found) // 2] for name, found in sizes.items()}


def _unpadded(expected: list[Array], got: list[Array]) -> list[Array]:
    """Cut off the padding that a batch's longest row gave this one."""
    if not (len(expected) == len(got) == 1 and expected[0].ndim == got[0].ndim > 1):
        return got
    own, padding = tuple(map(slice, expected[0].shape)), np.ones(got[0].shape, bool)
    padding[own] = False
    is_padded = len(got[0]) == len(expected[0]) and len(set(got[0][padding].tolist())) == 1
    return [got[0][own]] if is_padded else got


def _size(scenario: Scenario) -> int:
    return sum(_CALLER_BYTES + sum(len(t.data) for t in caller.inputs) for caller in scenario)
