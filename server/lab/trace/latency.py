"""Measures a history's latency for each model, and keeps its slowest requests."""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime

from tercet.scheduler.events import Event, Kind
from tercet.scheduler.statistics import Cause
from tercet.server.lab.trace.measures import Latencies

_KINDS = frozenset({Kind.STARTED, Kind.RESPONSE, Kind.ANSWERED, Kind.RELEASED})


@dataclass(slots=True)
class ModelLatency:
    """As in the metrics, these count the requests and steps that succeeded."""

    request: Latencies = field(default_factory=Latencies)
    queue: Latencies = field(default_factory=Latencies)
    compute: Latencies = field(default_factory=Latencies)
    first_response: Latencies = field(default_factory=Latencies)
    streams: bool = False  # Some request had more than one response.


@dataclass(slots=True)
class Timing:
    """One request or step. Durations are in seconds from its admission."""

    admitted: Event
    queue: float | None = None
    first_response: float | None = None
    responses: int = 0
    total: float = 0
    cause: Cause | None = None
    slowest_step: "Timing | None" = None  # At any depth, among those that are no ensemble.


class LatencyMeasures:
    def __init__(self, slowest: int) -> None:
        self.models: defaultdict[str, ModelLatency] = defaultdict(ModelLatency)
        self.first_admission: datetime | None = None
        self.last_admission: datetime | None = None
        self._most = slowest
        self._slowest: list[tuple[float, int, Timing]] = []  # A heap.
        self._answered = 0
        self._live: dict[int, Timing] = {}

    @property
    def slowest(self) -> list[Timing]:
        """The clients' requests that waited longest for their answers, whatever those were."""
        return [timing for *_, timing in sorted(self._slowest, reverse=True)]

    def feed(self, event: Event) -> None:
        kind = event.event
        if kind is Kind.ADMITTED:
            self._live[event.request] = Timing(event)
            self.first_admission = self.first_admission or event.wall_time
            self.last_admission = event.wall_time or self.last_admission
        elif kind in _KINDS and (timing := self._live.get(event.request)) is not None:
            seconds = max(0, event.time - timing.admitted.time)
            if kind is Kind.RELEASED:
                del self._live[event.request]
            elif timing.cause is not None:
                pass  # A start may cross a cancel, and so come after the answer.
            elif kind is Kind.STARTED:
                timing.queue = seconds
            elif kind is Kind.RESPONSE:
                timing.responses += 1
                if timing.first_response is None:
                    timing.first_response = seconds
            elif event.cause is not None:
                timing.total, timing.cause = seconds, event.cause
                self._answer(timing, event.parent)

    def skip_gap(self) -> None:
        self._live.clear()

    def _answer(self, timing: Timing, parent: int | None) -> None:
        if timing.cause is Cause.DONE:
            self._count(timing)
        if parent is None:
            self._answered += 1
            keep = heapq.heappush if len(self._slowest) < self._most else heapq.heappushpop
            keep(self._slowest, (timing.total, -self._answered, timing))
        elif not timing.admitted.ensemble:
            ancestors: set[int | None] = {None}  # An edited log may make a request its own parent.
            while parent not in ancestors and (above := self._live.get(parent or 0)) is not None:
                ancestors.add(parent)
                if above.slowest_step is None or above.slowest_step.total < timing.total:
                    above.slowest_step = timing
                parent = above.admitted.parent

    def _count(self, timing: Timing) -> None:
        model = self.models[timing.admitted.model]
        model.request.add(timing.total)
        model.queue.add(timing.total if timing.queue is None else timing.queue)
        if timing.queue is not None:
            model.compute.add(max(0, timing.total - timing.queue))
        if timing.first_response is not None:
            model.first_response.add(timing.first_response)
        model.streams |= timing.responses > 1
