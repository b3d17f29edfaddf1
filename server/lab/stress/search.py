"""Hypothesis draws scenarios until time is up, and shrinks the first that shows a fault."""

import hashlib
import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

import hypothesis
import trio
from hypothesis.errors import NoSuchExample

from tercet.server.lab.stress.checks import Fault, Kind
from tercet.server.lab.stress.judge import Judge
from tercet.server.lab.stress.player import Player
from tercet.server.lab.stress.scenario import Scenario, ScenarioSpace, hang_ups

# Hypothesis remembers what it has tried, so a long run is many short ones.
_ROUND = 300
_LEAST_HANG_UPS = 2
_RETRY = 0.1
_SHORTEST_TIMEOUT = 0.5


@dataclass(slots=True)
class Finding:
    scenario: Scenario
    fault: Fault
    remark: str = ""  # This says how far the scenario was shrunk.
    history: tuple[Scenario, ...] = ()  # These were played before it, and it may need them.


class _Stop(BaseException):
    """Hypothesis has no time limit, and takes any `Exception` for a failing example."""


class Search:
    def __init__(self, judge: Judge, duration: float, shrink_time: float, recovery: float) -> None:
        """After a fault, the server gets `recovery` seconds to be well again."""
        self._recovery = recovery
        self.finding: Finding | None = None
        self._judge = judge
        self._player = judge.player
        self._end = time.monotonic() + duration
        self._least_time = duration / 2  # The search gets this long, however long the setup took.
        self._shrink_time = shrink_time
        self._verdicts: dict[bytes, bool] = {}
        self._just_failed = False  # The last scenario showed a fault.
        self._down = False  # The server did not recover from one.
        # Waiting out each hang would leave time for few attempts. So a hang is shrunk with this
        # shorter timeout, and the result replaces `finding` once it also fails with the full one.
        self._short_timeout: float | None = None
        self._smallest: Finding | None = None

    def run(self, space: ScenarioSpace, seed: int) -> None:
        settings = hypothesis.settings(
            max_examples=_ROUND,
            database=None,
            deadline=None,
            derandomize=False,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            verbosity=hypothesis.Verbosity.quiet,
        )
        scenarios, random = space.scenarios(), Random(seed)
        with suppress(_Stop):
            remark = "a lone hang-up" if self._hang_up_fails() else "shrunk"
            while self._smallest is None:
                with suppress(NoSuchExample):
                    hypothesis.find(scenarios, self._fails, settings=settings, random=random)
            self._drop_callers(self._smallest)
            self._smallest.remark = remark
        if self.finding and self._smallest and self.finding is not self._smallest:
            self._confirm(self._smallest, self.finding)
        if (found := self.finding) and found.history[-1:] == (found.scenario,):
            found.history = found.history[:-1]

    def _hang_up_fails(self) -> bool:
        """Hypothesis begins with callers who wait, so a short run might otherwise cancel none."""
        judge, end = self._judge, time.monotonic() + self._least_time / 2
        seconds = {probe: judge.seconds[probe] for probe in judge.probes if probe in judge.seconds}
        for played, scenario in enumerate(hang_ups(seconds)):
            if played >= _LEAST_HANG_UPS and time.monotonic() > end:
                break
            if self._finds(scenario, self._least_time):
                return True
        return False

    def _fails(self, scenario: Scenario) -> bool:
        if self._smallest is not None:
            return self._fails_too(scenario, self._smallest)
        if self._least_time:  # This is the first scenario that is drawn.
            self._end = max(self._end, time.monotonic() + self._least_time)
            self._least_time = 0
        if (left := self._end - time.monotonic()) <= 0:
            raise _Stop
        return self._finds(scenario, left)

    def _finds(self, scenario: Scenario, seconds: float) -> bool:
        if (fault := trio.run(self._judge.play, scenario, seconds)) is None:
            return False
        # Shrinking works on a server that is already harmed, so the history ends with this one.
        history = tuple(self._judge.history)
        self.finding = self._smallest = Finding(
            scenario, fault, "shrinking was interrupted", history
        )
        self._verdicts[_key(scenario)] = True
        self._just_failed = True
        self._end = time.monotonic() + self._shrink_time
        if short := short_timeout(self._player, fault.kind):
            self._short_timeout, self._smallest = short, replace(self.finding)
        self._drop_callers(self._smallest)
        return True

    def _drop_callers(self, smallest: Finding) -> None:
        """Try removing each caller. This helps most, and Hypothesis may do it late or never."""
        for index in reversed(range(len(smallest.scenario))):
            if fewer := smallest.scenario[:index] + smallest.scenario[index + 1 :]:
                self._fails_too(fewer, smallest)

    def _fails_too(self, scenario: Scenario, smallest: Finding) -> bool:
        # A race may not repeat, and Hypothesis needs one verdict for each scenario.
        if (key := _key(scenario)) not in self._verdicts:
            if time.monotonic() >= self._end:
                smallest.remark = "--shrink-time ran out, so there may be a smaller one"
                raise _Stop
            if not self._recovered():
                smallest.remark = "the server did not recover, so it could not be shrunk further"
                raise _Stop
            fault = self._play(scenario, self._short_timeout)
            self._verdicts[key] = fault is not None and fault.kind is smallest.fault.kind
            if fault and self._verdicts[key] and len(scenario) <= len(smallest.scenario):
                smallest.fault = fault
        if self._verdicts[key] and len(scenario) <= len(smallest.scenario):
            smallest.scenario = scenario
        return self._verdicts[key]

    def _confirm(self, smallest: Finding, first: Finding) -> None:
        if smallest.scenario == first.scenario:
            first.remark = smallest.remark
            return
        self._end = math.inf
        fault = self._play(smallest.scenario, None) if self._recovered() else None
        if fault is not None and fault.kind is first.fault.kind:
            self.finding = replace(smallest, fault=fault)
        else:
            first.remark = "no smaller one could be confirmed"

    def _play(self, scenario: Scenario, timeout: float | None) -> Fault | None:
        with self._player.with_timeout(timeout):
            fault = trio.run(self._judge.play, scenario, self._end - time.monotonic())
        self._just_failed = fault is not None
        return fault

    def _recovered(self) -> bool:
        """Wait for the server to recover, or it would fail the next scenario too."""
        if self._just_failed and not self._down:
            self._down = not trio.run(self._recover)
        return not self._down

    async def _recover(self) -> bool:
        end = trio.current_time() + self._recovery
        while not await self._judge.is_healthy():
            if trio.current_time() > end:
                return False
            await trio.sleep(_RETRY)
        return True


def short_timeout(player: Player, kind: Kind) -> float | None:
    """Return a timeout with which to shrink this kind of fault, if it can be shorter."""
    short = max(_SHORTEST_TIMEOUT, 2 * player.longest_wait)
    return short if kind in (Kind.HANG, Kind.LEFT_ALIVE) and short < player.timeout else None


def _key(scenario: Scenario) -> bytes:
    return hashlib.sha256(repr(scenario).encode()).digest()
