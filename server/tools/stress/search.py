"""Hypothesis draws scenarios until time is up, and shrinks the first that shows a fault."""

import hashlib
import time
from contextlib import suppress
from dataclasses import dataclass
from random import Random

import hypothesis
import trio
from hypothesis.errors import NoSuchExample

from tercet.server.tools.stress.judge import Fault
from tercet.server.tools.stress.scenario import Scenario, Space
from tercet.server.tools.stress.trial import Trials

# Hypothesis remembers what it has tried, so a long run is many short ones.
_ROUND = 300
_RETRY = 0.1


@dataclass(slots=True)
class Finding:
    scenario: Scenario
    fault: Fault
    remark: str = ""  # On how small it is.


class _Stop(BaseException):
    """Hypothesis has no time limit, and takes any `Exception` for a failing example."""


class Search:
    def __init__(self, trials: Trials, end: float, shrink_time: float) -> None:
        self.finding: Finding | None = None
        self._trials = trials
        self._end = end  # On `time.monotonic`.
        self._shrink_time = shrink_time
        self._verdicts: dict[bytes, bool] = {}
        self._hurt = False

    def run(self, space: Space, seed: int) -> None:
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
            while self.finding is None:
                with suppress(NoSuchExample):
                    smallest = hypothesis.find(
                        scenarios, self._fails, settings=settings, random=random
                    )
                    self._finish(smallest)

    def _finish(self, smallest: Scenario) -> None:
        assert self.finding is not None
        self.finding.scenario, self.finding.remark = smallest, "shrunk"

    def _fails(self, scenario: Scenario) -> bool:
        if self.finding is not None:
            # A race may not repeat, and Hypothesis needs one verdict for each scenario.
            if (key := _key(scenario)) not in self._verdicts:
                self._verdicts[key] = self._fails_too(scenario, self.finding)
            return self._verdicts[key]
        if (left := self._end - time.monotonic()) <= 0:
            raise _Stop
        if fault := trio.run(self._trials.play, scenario, left):
            self.finding = Finding(scenario, fault, "shrinking was cut short")
            self._verdicts[_key(scenario)] = self._hurt = True
            self._end = time.monotonic() + self._shrink_time
        return fault is not None

    def _fails_too(self, scenario: Scenario, finding: Finding) -> bool:
        if time.monotonic() >= self._end:
            finding.remark = "--shrink-time ran out, so there may be a smaller one"
            raise _Stop
        # A server that is still hurt would fail anything, and the wrong request would be blamed.
        if self._hurt and not trio.run(self._recover):
            finding.remark = "the server did not recover, so it could not be shrunk further"
            raise _Stop
        fault = trio.run(self._trials.play, scenario, self._end - time.monotonic())
        self._hurt = fault is not None
        if fault is None or fault.kind is not finding.fault.kind:
            return False
        finding.scenario, finding.fault = scenario, fault
        return True

    async def _recover(self) -> bool:
        end = trio.current_time() + self._trials.timeout
        while not await self._trials.is_well():
            if trio.current_time() > end:
                return False
            await trio.sleep(_RETRY)
        return True


def _key(scenario: Scenario) -> bytes:
    return hashlib.sha256(repr(scenario).encode()).digest()
