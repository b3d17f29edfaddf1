"""What the engine counts. Metrics and tests read the same frozen snapshots."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING

from tercet.scheduler.custom_metrics import Series

if TYPE_CHECKING:
    from tercet.scheduler.call import Call

CANCEL_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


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


class Reason(StrEnum):
    """Triton's classes of failure, in its spelling."""

    REJECTED = "REJECTED"
    CANCELED = "CANCELED"
    BACKEND = "BACKEND"
    OTHER = "OTHER"


@dataclass(slots=True)
class Counters:
    """Running totals for one version of a model. Durations are sums of seconds."""

    outcomes: Counter[Cause] = field(default_factory=Counter)
    failures: Counter[Reason] = field(default_factory=Counter)
    failure_seconds: float = 0
    inferences: int = 0
    executions: int = 0
    restarts: int = 0
    last_answer: float | None = None  # On Trio's clock.
    # These three count requests that succeeded, as Triton's do.
    request_seconds: float = 0
    queue_seconds: float = 0
    compute_seconds: float = 0
    batches: dict[int, tuple[int, float]] = field(default_factory=dict)  # Count and time, by size.
    cache_hits: int = 0
    cache_hit_seconds: float = 0
    cache_misses: int = 0
    cache_miss_seconds: float = 0
    # From cancel to release: a count for each of CANCEL_BUCKETS, then one for the rest.
    cancel_counts: list[int] = field(default_factory=lambda: [0] * (len(CANCEL_BUCKETS) + 1))
    cancel_seconds: float = 0

    def observe_answer(self, call: "Call", cause: Cause, reason: Reason, now: float) -> None:
        self.outcomes[cause] += 1
        self.last_answer = now
        if cause is Cause.DONE:
            started_at = now if call.started_at is None else call.started_at
            self.inferences += call.batch_size
            self.request_seconds += now - call.admitted_at
            self.queue_seconds += started_at - call.admitted_at
            self.compute_seconds += now - started_at
        else:
            self.failures[reason] += 1
            self.failure_seconds += now - call.admitted_at

    def observe_lookup(self, seconds: float, *, hit: bool) -> None:
        if hit:
            self.cache_hits += 1
            self.cache_hit_seconds += seconds
        else:
            self.cache_misses += 1
            self.cache_miss_seconds += seconds

    def observe_batch(self, size: int, seconds: float) -> None:
        count, total = self.batches.get(size, (0, 0))
        self.batches[size] = count + 1, total + seconds

    def observe_cancel(self, seconds: float) -> None:
        self.cancel_counts[bisect_left(CANCEL_BUCKETS, seconds)] += 1
        self.cancel_seconds += seconds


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
