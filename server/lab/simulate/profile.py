"""What each call of one model cost it in a log, and what it would have cost if it had run whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from random import Random
from statistics import linear_regression, median

from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.statistics import Cause
from tercet.server.lab.simulate.inferred import batches_of
from tercet.server.lab.simulate.recorded import Batch, Recorded
from tercet.server.lab.simulate.survival import Survival

_MAX_TURNAROUND = 0.02  # At most this much of the gap between two batches counts as service.
_UNSEEN = 2  # Work that outlasts all that finished takes this many times the longest that was seen.
_HEEDED = 0.5  # A model heeds cancels if it stops within this share of the time that was left.
_HUNG, _LEAST_HUNG = 10, 0.1  # A call that takes this many times as long to stop was hung.
_MAX_ADDED = 100_000  # At most this many responses are added to a stream.


@dataclass(frozen=True, slots=True)
class Run:
    """A call's own work, without its child calls, and as if it had been alone in its batch."""

    seconds: float
    responses: Sequence[float] = ()  # These are times from its start.
    size: int = 0  # This is the size of one response.
    calls: Sequence[Sequence[str]] = ()  # The models of an inner list were called side by side.
    fails: bool = False
    heeds: str = "cancel"
    lag: float | None = None  # It took this long to stop, if it was told to.
    whole: bool = True


class Profile:
    def __init__(self, spec: ModelSpec, calls: Sequence[Recorded]) -> None:
        batches = batches_of(calls)
        self._runs = _runs(spec, batches)
        self.per_item = 0.0 if spec.decoupled else self._fit_per_item(batches)
        self.heeds = self._judge_cancels()
        runs = self._runs.values()
        self._lags = [run.lag for run in runs if run.lag is not None] or [0.0]
        self._survival = Survival(
            ((run.seconds, run) for run in runs if run.whole),
            (run.seconds for run in runs if not run.whole),
        )
        waited = max(min(call.answered - call.admitted, 3600) for call in calls)
        self._longest = max(runs, key=lambda run: run.seconds, default=Run(waited))
        self.was_told = any(call.told is not None for call in self._runs)
        self.guessed = sum(not (call.cached or self._is_whole(call)) for call in calls)

    def run(self, call: Recorded | None, random: Random) -> Run:
        """Return a call's whole run. What the log lacks of it is drawn from the other calls."""
        if call is not None and call.cached:
            return Run(0, size=call.response_size)
        run = None if call is None else self._runs.get(call)
        if run is None or not run.whole:
            like = self._survival.draw(random, -1 if run is None else run.seconds) or self._unseen()
            run = like if run is None else _continued(run, like)
        return run if run.lag is not None else replace(run, lag=random.choice(self._lags))

    def _is_whole(self, call: Recorded) -> bool:
        return call in self._runs and self._runs[call].whole

    def _unseen(self) -> Run:
        run = self._longest
        again = [run.seconds + time for time in run.responses[:_MAX_ADDED]]
        return replace(run, seconds=_UNSEEN * run.seconds, responses=[*run.responses, *again])

    def _fit_per_item(self, batches: Sequence[Batch]) -> float:
        """Find what one more member adds to a batch, and take that off each member's run."""
        points = [
            (len(batch.members) - 1, run.seconds)
            for batch in batches
            if (run := self._runs[batch.members[0]]).whole
        ]
        if len({others for others, _ in points}) < 2:
            return 0
        slope = linear_regression(*zip(*points, strict=True)).slope
        slope = max(0.0, min(slope, median(seconds / (others + 1) for others, seconds in points)))
        for batch in batches:
            for call in batch.members:
                seconds = self._runs[call].seconds - slope * (len(batch.members) - 1)
                self._runs[call] = replace(self._runs[call], seconds=max(0, seconds))
        return slope

    def _judge_cancels(self) -> bool:
        """Decide whether the model heeds cancels. A run that did not heed one was seen whole."""
        told = {call: run for call, run in self._runs.items() if run.lag is not None}
        finished = Survival(((r.seconds, r) for r in self._runs.values() if r.whole), ())
        shares = []
        for call, run in told.items():
            ran = run.seconds - (lag := run.lag or 0)
            like = finished.draw(Random(call.line), ran)
            left = ran if like is None else like.seconds - ran
            shares.append(math.inf if call.interrupted else lag / max(left, 1e-6))
        heeds = median(shares or [0]) < _HEEDED
        usual = median([run.lag or 0 for run in told.values()] or [0])
        for call, run in self._runs.items():
            if run.heeds != "cancel":  # It was stopped by force.
                self._runs[call] = replace(run, lag=None)
            elif not heeds or (run.lag or 0) > max(_HUNG * usual, _LEAST_HUNG):
                self._runs[call] = replace(run, heeds="interrupt", lag=None, whole=True)
        return heeds


def _continued(run: Run, like: Run) -> Run:
    """Continue a run that was cut short, as another went on from the same point."""
    return replace(
        like,
        responses=[*run.responses, *(time for time in like.responses if time > run.seconds)],
        calls=[*run.calls, *like.calls[len(run.calls) :]],
        heeds=run.heeds,
        lag=run.lag,
    )


def _runs(spec: ModelSpec, batches: Sequence[Batch]) -> dict[Recorded, Run]:
    runs = {}
    free_at: dict[int | None, float] = {}
    has_delay = spec.batching is not None and spec.batching.delay > 0
    for batch in batches:
        began = batch.submitted
        # The time that an instance takes to be given its next batch is part of that batch's cost.
        if spec.concurrency == 1 and batch.instance in free_at:
            ready = began if has_delay else min(call.admitted for call in batch.members)
            began = min(batch.started, max(free_at[batch.instance], ready, began - _MAX_TURNAROUND))
        free_at[batch.instance] = max(call.ended for call in batch.members)
        children = [child for call in batch.members for child in call.children]
        # The members of a batch end together, but its streams end one by one.
        for group in [[call] for call in batch.members] if spec.decoupled else [batch.members]:
            shared = _run(group, began, children)
            for call in group:
                share = shared.seconds / max(call.ended - began, 1e-9)
                runs[call] = replace(
                    shared,
                    responses=[max(0, time - began) * share for time in call.responses],
                    size=call.response_size or shared.size,
                    fails=call.cause is Cause.ERROR and call.told is None,
                )
    return runs


def _run(group: Sequence[Recorded], began: float, children: Sequence[Recorded]) -> Run:
    """Work is cut short only once all the calls that share it have been told to stop."""
    wanted = [call for call in group if call.told is None]
    ended = max(call.ended for call in wanted or group)
    stages: list[list[str]] = []
    waited, busy_until = 0.0, began
    for child in sorted(children, key=lambda child: child.line):
        if child.admitted < (group[0].told or math.inf) or wanted:  # The rest are clean-up calls.
            if not stages or child.admitted >= busy_until:
                stages.append([])
            stages[-1].append(child.model)
            until = max(busy_until, min(child.answered, ended))
            waited += max(0, until - max(busy_until, child.admitted))
            busy_until = until
    size = max(call.response_size for call in group)
    run = Run(max(0, ended - began - waited), size=size, calls=stages)
    if wanted:
        return run
    heeds = "interrupt" if any(call.interrupted for call in group) else "cancel"
    heeds = "nothing" if any(call.killed for call in group) else heeds
    lag = max(0, ended - max(call.told or 0 for call in group))
    return replace(run, heeds=heeds, lag=lag, whole=False)


def gaps(run: Run) -> list[float]:
    """Return the time before each response of a stream, and then the time until its end."""
    return [max(0, b - a) for a, b in pairwise([0, *run.responses, run.seconds])]
