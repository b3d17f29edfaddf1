"""What the engine counts. Metrics and tests read the same frozen snapshots."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import trio

from tercet.scheduler.custom_metrics import Series
from tercet.scheduler.histograms import Floats, Histogram
from tercet.scheduler.recent import Duration, Recent

if TYPE_CHECKING:
    from tercet.scheduler.call import Call

_CANCEL_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_TRITON_BUCKETS = (100, 500, 2000, 5000)
_MAX_UNFOLDED = 5 * 1024  # A success takes five values.


class Cause(StrEnum):
    """Why a request was answered. The first cause wins."""

    DONE = "done"
    ERROR = "error"
    CLIENT_LEFT = "client_left"
    DEADLINE = "deadline"
    SLOW_READER = "slow_reader"
    SIBLING_FAILED = "sibling_failed"
    STREAM_FAILED = "stream_failed"
    SEQUENCE_ENDED = "sequence_ended"
    SHUTDOWN = "shutdown"


_DONE = Cause.DONE  # Python finds a global faster than a member of an enum.


class Reason(StrEnum):
    """Triton's classes of failure, in its spelling."""

    REJECTED = "REJECTED"
    CANCELED = "CANCELED"
    BACKEND = "BACKEND"
    OTHER = "OTHER"


@dataclass(slots=True)
class Counters:
    """Running totals for one version of a model. Durations are in seconds.

    A success only appends its times to a list, which `fold` adds to the totals with NumPy. So read
    the totals from a copy, such as `Model.statistics` makes.
    """

    failures: Counter[Reason] = field(default_factory=Counter)
    failure_seconds: float = 0
    inferences: int = 0
    executions: int = 0
    restarts: int = 0
    last_answer: float | None = None  # On Trio's clock.
    # These three count requests that succeeded, as Triton's do.
    request: Histogram = field(default_factory=Histogram.empty)
    queue: Histogram = field(default_factory=Histogram.empty)
    compute: Histogram = field(default_factory=Histogram.empty)
    # These two count a stream at its first response, however it ends. The second is Triton's.
    first_response: Histogram = field(default_factory=Histogram.empty)
    first_response_ms: Histogram = field(default_factory=partial(Histogram.empty, _TRITON_BUCKETS))
    # This runs from a cancel to its release.
    cancel: Histogram = field(default_factory=partial(Histogram.empty, _CANCEL_BUCKETS))
    batches: dict[int, tuple[int, float]] = field(default_factory=dict)  # Count and time, by size.
    cache_hits: int = 0
    cache_hit_seconds: float = 0
    cache_misses: int = 0
    cache_miss_seconds: float = 0
    recent: Recent = field(default_factory=Recent)  # Copies share this with the original.
    _outcomes: Counter[Cause] = field(default_factory=Counter)
    # These lists are flat, since a tuple for each request would keep the garbage collector busy.
    _successes: list[float | None] = field(default_factory=list)
    _lookups: list[float] = field(default_factory=list)

    @property
    def outcomes(self) -> Counter[Cause]:
        self.fold()
        return self._outcomes

    def set_triton_buckets(self, bounds: tuple[float, ...]) -> None:
        """Begin `first_response_ms` anew if its bounds differ. With none, they are Triton's."""
        if (bounds := bounds or _TRITON_BUCKETS) != self.first_response_ms.bounds:
            self.fold()
            self.first_response_ms = Histogram.empty(bounds)

    def observe_answer(self, call: "Call", cause: Cause, reason: Reason, now: float) -> None:
        if cause is _DONE:
            rows = self._successes
            streamed = call.responses.has_streamed
            rows += now, call.admitted_at, call.started_at, call.batch_size, streamed
            if len(rows) >= _MAX_UNFOLDED:
                self.fold()
        else:
            self._outcomes[cause] += 1
            self.last_answer = now
            self.failure_seconds += now - call.admitted_at
            self.observe_failure(reason, now)

    def observe_failure(self, reason: Reason, now: float) -> None:
        """Count a request that failed, or that was refused before its admission."""
        self.failures[reason] += 1
        if reason is Reason.CANCELED:
            self.recent.at(now).cancelled += 1
        else:
            self.recent.at(now).failed += 1

    def observe_first_response(self, seconds: float) -> None:
        """Count a stream's first response. `observe_answer` counts a request's only response."""
        self.first_response.observe(seconds)
        self.first_response_ms.observe(seconds * 1000)

    def observe_lookup(self, seconds: float, *, hit: bool) -> None:
        self._lookups += trio.current_time(), seconds, hit
        if len(self._lookups) >= _MAX_UNFOLDED:
            self.fold()

    def observe_batch(self, size: int, seconds: float) -> None:
        count, total = self.batches.get(size, (0, 0))
        self.batches[size] = count + 1, total + seconds

    def observe_cancel(self, seconds: float) -> None:
        self.cancel.observe(seconds)

    def fold(self) -> None:
        if self._successes:
            self._fold_successes(*_take_columns(self._successes, 5))
        if self._lookups:
            self._fold_lookups(*_take_columns(self._lookups, 3))

    def _fold_successes(
        self, answered: Floats, admitted: Floats, started: Floats, sizes: Floats, streamed: Floats
    ) -> None:
        self._outcomes[Cause.DONE] += len(answered)
        self.inferences += int(sizes.sum())
        last = float(answered[-1])
        self.last_answer = last if self.last_answer is None else max(last, self.last_answer)
        # A request that the cache answered has no start, so its time to compute is NaN.
        request, compute = answered - admitted, answered - started
        queue = np.fmin(started, answered) - admitted
        self.request.observe_many(request)
        self.queue.observe_many(queue)
        self.compute.observe_many(compute[~np.isnan(compute)])
        self.first_response.observe_many(whole := request[streamed == 0])
        self.first_response_ms.observe_many(whole * 1000)
        self.recent.add(
            answered, {Duration.REQUEST: request, Duration.QUEUE: queue, Duration.COMPUTE: compute}
        )

    def _fold_lookups(self, times: Floats, seconds: Floats, hit: Floats) -> None:
        hits, misses = np.where(hit, seconds, np.nan), np.where(hit, np.nan, seconds)
        self.cache_hits += int(hit.sum())
        self.cache_misses += len(hit) - int(hit.sum())
        self.cache_hit_seconds += float(np.nansum(hits))
        self.cache_miss_seconds += float(np.nansum(misses))
        self.recent.add(times, {Duration.CACHE_HIT: hits, Duration.CACHE_MISS: misses})

    def __deepcopy__(self, memo: object) -> "Counters":
        self.fold()
        values = [getattr(self, name) for name in self.__slots__]
        return Counters(*[each.copy() if hasattr(each, "copy") else each for each in values])


def _take_columns(rows: list[Any], width: int) -> Floats:
    """Empty a flat list of rows, and return its columns. None becomes NaN."""
    columns = np.array(rows, np.float64).reshape(-1, width).T
    rows.clear()
    return columns


@dataclass(frozen=True, slots=True)
class ModelStatistics:
    name: str
    version: int
    live: int  # Admitted and not yet released.
    pending: int  # Not yet started, nor answered.
    tokens_held: int
    counters: Counters  # A copy.
    gauges: Mapping[tuple[str, str], float]  # By name and description.
    series: tuple[Series, ...] = ()  # Its own metrics, from each of its instances.

    def plus(self, other: "ModelStatistics") -> "ModelStatistics":
        """Add up two loads of one version, which share their counters."""
        return replace(
            self,
            live=self.live + other.live,
            pending=self.pending + other.pending,
            tokens_held=self.tokens_held + other.tokens_held,
            series=self.series + other.series,
            gauges={
                key: self.gauges.get(key, 0) + other.gauges.get(key, 0)
                for key in (*self.gauges, *other.gauges)
            },
        )


@dataclass(frozen=True, slots=True)
class EngineStatistics:
    models: tuple[ModelStatistics, ...]

    @property
    def live(self) -> int:
        return sum(model.live for model in self.models)


@dataclass(frozen=True, slots=True)
class LiveRequest:
    """A request that is not yet released, with its steps. Durations are in seconds."""

    request: int  # Its number in the event log.
    id: str
    model: str
    version: int
    state: str
    cause: Cause | None
    age: float
    deadline: float | None  # From now.
    tokens: int
    steps: tuple["LiveRequest", ...]


@dataclass(slots=True)
class RecentCancel:
    request: int
    id: str
    model: str
    cause: Cause
    at: float  # On Trio's clock.
    released_after: float | None = None
