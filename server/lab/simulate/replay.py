"""A served log as a workload: its arrivals, service times and hang-ups.

Whatever the log shows is replayed as it was. The rest is drawn, keyed by its request, so that every
policy meets the same workload.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from statistics import fmean

from tercet.scheduler.statistics import Cause
from tercet.server.lab.simulate.distributions import stream
from tercet.server.lab.simulate.inferred import infer_specs
from tercet.server.lab.simulate.overhead import Overheads
from tercet.server.lab.simulate.profile import Profile, Run, gaps
from tercet.server.lab.simulate.recorded import Recorded, read_log
from tercet.server.lab.simulate.scenario import FORMAT, Callers, Model, Scenario
from tercet.server.lab.simulate.survival import Survival
from tercet.server.lab.simulate.workload import Arrival, Demand

_NEARLY_ALL = 0.9  # A caller who hangs up this late in its deadline was keeping to it.


class Replay:
    """What is learnt from one log. It stands in for a scenario's `Setup`."""

    def __init__(self, path: Path, repository: Path | None = None) -> None:
        """Raises `LoadError`."""
        self.recording = read_log(path)
        self.requests = requests = self.recording.requests
        calls: dict[str, list[Recorded]] = defaultdict(list)
        for call in (call for request in requests for call in request.tree()):
            calls[call.model].append(call)
        self.counts = {name: len(each) for name, each in calls.items()}
        self.specs = infer_specs(calls, repository)
        self.profiles = {n: Profile(s, calls[n]) for n, s in self.specs.items() if not s.steps}
        self.models = {name: Model(name, 0) for name in self.profiles}
        callees = [
            child for name in self.profiles for call in calls[name] for child in call.children
        ]
        self.callees = {call.model for callee in callees for call in callee.tree()}
        self.has_sequences = any(call.in_sequence for each in calls.values() for call in each)

        groups: dict[tuple[str, bool], list[Recorded]] = defaultdict(list)
        for request in requests:
            groups[_group(request)].append(request)
        self.patience = {key: _Patience(group) for key, group in groups.items()}
        self.overheads = Overheads(requests)
        self.scenario = Scenario(FORMAT, _duration(requests), (), tuple(self.models.values()))


class ReplayedWorkload:
    def __init__(self, replay: Replay, seed: int, load: float) -> None:
        self.duration = replay.scenario.duration_s / load
        self._replay = replay
        self._seed = seed
        self._load = load
        self._calls: Counter[tuple[str, str]] = Counter()
        self._trees: dict[str, dict[str, list[Recorded]]] = {}

    def arrivals(self) -> Iterator[Arrival]:
        return iter(sorted(self._unordered(), key=lambda arrival: arrival.time))

    def _unordered(self) -> Iterator[Arrival]:
        requests, random = self._replay.requests, stream(self._seed, "overhead")
        for index, request in enumerate(requests):
            before, later = self._replay.overheads.of(request, random)
            overhead = before + later
            yield Arrival(
                time=(request.admitted - requests[0].admitted) / self._load + before,
                id=str(index),
                timeout=max(0, self._patience(request, index) - overhead),
                callers=Callers(request.model, 1, input_bytes=request.size),
                deadline=max(0, request.deadline - request.admitted - overhead),
                cached=request.cached,
                overhead=overhead,
            )

    def service(self, model: Model, request_id: str) -> "ReplayedService":
        replay, number = self._replay, self._calls[model.name, request_id]
        self._calls[model.name, request_id] += 1
        request = replay.requests[int(request_id)]
        if request_id not in self._trees:
            self._trees[request_id] = defaultdict(list)
            for call in sorted(request.tree(), key=lambda call: call.line):
                self._trees[request_id][call.model].append(call)
        seen, decoupled = self._trees[request_id][model.name], replay.specs[model.name].decoupled
        is_missing = number >= len(seen)
        if is_missing and request.cause is Cause.DONE and model.name not in replay.callees:
            return ReplayedService(Run(0, [0]), decoupled)  # The request did not need this step.
        random = stream(self._seed, "service", model.name, request_id, number)
        run = replay.profiles[model.name].run(None if is_missing else seen[number], random)
        return ReplayedService(run, decoupled)

    def batch_seconds(self, model: Model, demands: Sequence[Demand]) -> float:
        """Each member's time is already that of a whole batch, so the slowest would be too slow."""
        extra = (len(demands) - 1) * self._replay.profiles[model.name].per_item
        return fmean(demand.seconds for demand in demands) + extra

    def _patience(self, request: Recorded, index: int) -> float:
        waited = _waited(request)
        if request.left is not None or request.cause is Cause.SHUTDOWN:
            return waited
        random = stream(self._seed, "patience", index)
        return self._replay.patience[_group(request)].draw(random, waited)


class ReplayedService:
    def __init__(self, run: Run, decoupled: bool) -> None:
        self.calls = run.calls
        self._run = run
        *times, self._last = gaps(run) if decoupled else [run.seconds]
        if decoupled and run.fails and times:  # The error is one of a log's responses.
            self._last += times.pop()
        self.responses = len(times)
        self._times = iter(times)

    def next(self, now: float) -> Demand:
        run, seconds = self._run, next(self._times, None)
        if seconds is None:
            return Demand(self._last, run.heeds, run.fails, run.size, run.lag or 0)
        return Demand(seconds, run.heeds, False, run.size, run.lag or 0)

    def end(self, now: float) -> Demand | None:
        return self.next(now)


def _group(request: Recorded) -> tuple[str, bool]:
    """Callers are taken to be alike if they call one model, and all or none send a deadline."""
    return request.model, request.deadline == math.inf


def _waited(request: Recorded) -> float:
    return (request.answered if request.left is None else request.left) - request.admitted


class _Patience:
    """How long a group of callers wait before they hang up."""

    def __init__(self, requests: Sequence[Recorded]) -> None:
        hung_up: list[float] = []
        stayed: list[float] = []
        for request in requests:
            waited, allowed = _waited(request), request.deadline - request.admitted
            is_hang_up = request.left is not None and waited < _NEARLY_ALL * allowed
            (hung_up if is_hang_up else stayed).append(waited)
        self._survival = Survival(zip(hung_up, hung_up, strict=True), stayed)
        # Past the longest wait, callers go on hanging up as they did in the longest quarter.
        waits = sorted(hung_up + stayed)
        since, self._longest = waits[3 * (len(waits) - 1) // 4], waits[-1]
        leavers = sum(waited > since for waited in hung_up)
        self._rate = leavers and leavers / sum(max(0, waited - since) for waited in waits)

    def draw(self, random: Random, waited: float) -> float:
        if (drawn := self._survival.draw(random, waited)) is not None:
            return drawn
        return self._longest + random.expovariate(self._rate) if self._rate else math.inf


def _duration(requests: Sequence[Recorded]) -> float:
    """Count from the first arrival to one mean gap after the last."""
    if span := requests[-1].admitted - requests[0].admitted:
        return max(0.001, span * len(requests) / (len(requests) - 1))
    return max(0.001, *map(_waited, requests))
