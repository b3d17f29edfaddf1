"""Shrinks the history of a fault, by playing shorter ones on fresh servers."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

import trio

from tercet.server.lab.stress.checks import Fault
from tercet.server.lab.stress.judge import Judge
from tercet.server.lab.stress.saved import ROUNDS
from tercet.server.lab.stress.scenario import LEAVING, Behavior, Scenario, repeated
from tercet.server.lab.stress.search import Finding, short_timeout

History = tuple[Scenario, ...]

_ROUNDS = 3  # A shorter history is played this often in a row, since a hang-up may miss the model.
_LAST_LEAVERS = 8


class _OutOfTime(Exception):
    pass


class RestartShrinker:
    def __init__(
        self, judge: Judge, finding: Finding, restart: Callable[[], None], seconds: float
    ) -> None:
        """`restart` gives a fresh server, whose probes the judge has learned."""
        self.finding = finding
        self._judge = judge
        self._restart = restart
        self._end = time.monotonic() + seconds
        self._kind = finding.fault.kind
        self._short = short_timeout(judge.player, self._kind)
        self._tried: set[History] = set()
        self._best: History = (*finding.history, finding.scenario)
        self._smallest: Finding | None = None

    def run(self) -> None:
        remark = "shrunk across restarts"
        try:
            guessed = self._try(self._best[-1:]) or self._try_leavers()
            if not (guessed or self._fails(self._best, self._short, ROUNDS)):
                self.finding.remark = "it did not fail again on a fresh server"
                return
            while any(map(self._try, _smaller(self._best))):
                pass
        except _OutOfTime:
            remark = "--shrink-time ran out, so there may be a smaller one"
        # The shorter timeout may have taken a slow answer for a hang.
        if self._smallest and self._short and not self._fails(self._best, None, ROUNDS):
            self.finding.remark = "no smaller one could be confirmed"
        else:
            self.finding = replace(self._smallest or self.finding, remark=remark)

    def _try_leavers(self) -> bool:
        """Harm that builds up mostly comes from callers who leave, so try only the last of them."""
        leavers = [c for s in reversed(self._best) for c in s if c.behavior in LEAVING]
        sent = [caller for caller in leavers if caller.behavior is not Behavior.CUT_OFF]
        return bool(sent) and self._try(tuple((c,) for c in sent[:_LAST_LEAVERS][::-1]))

    def _try(self, history: History) -> bool:
        if not history or history in self._tried:
            return False
        if time.monotonic() > self._end:
            raise _OutOfTime
        self._tried.add(history)
        return self._fails(history, self._short, _ROUNDS)

    def _fails(self, history: History, timeout: float | None, rounds: int) -> bool:
        self._restart()
        played: list[Scenario] = []
        fault: Fault | None = None
        with self._judge.player.with_timeout(timeout):
            for scenario in chain.from_iterable(repeated(history, rounds)):
                if timeout == self._short and time.monotonic() > self._end:
                    raise _OutOfTime
                played.append(scenario)
                if fault := trio.run(self._judge.play, scenario, math.inf):
                    break
        if fault is None or fault.kind is not self._kind:
            return False
        self._best = history[: len(played)]
        self._smallest = Finding(played[-1], fault, history=tuple(played[:-1]))
        return True


def _smaller(history: History) -> Iterator[History]:
    """Yield the history without ever shorter runs of scenarios, and then without each caller."""
    size = len(history) // 2
    while size:
        for start in range(0, len(history), size):
            yield history[:start] + history[start + size :]
        size //= 2
    for at, scenario in enumerate(history):
        for index in range(len(scenario) if len(scenario) > 1 else 0):
            fewer = scenario[:index] + scenario[index + 1 :]
            yield (*history[:at], fewer, *history[at + 1 :])
