"""What all the models of one engine share."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Protocol

import trio

from tercet.scheduler.cache import ResponseCache
from tercet.scheduler.events import Event
from tercet.scheduler.policies import CallOrder, CancelPolicy
from tercet.scheduler.rate_limiter import RateLimiter
from tercet.scheduler.routing import Routing
from tercet.scheduler.spec import Resource
from tercet.scheduler.stalls import Stalls
from tercet.scheduler.statistics import RecentCancel

if TYPE_CHECKING:
    from tercet.scheduler.call import Call
    from tercet.scheduler.model import Model

_RECENT_CANCELS = 50


@dataclass(frozen=True, slots=True)
class Limits:
    # These two apply to each version of each model.
    max_requests: int = 16384
    max_request_bytes: int = 2 << 30
    slow_reader_timeout: float = 30
    cache_bytes: int = 0
    spill_bytes: int = 256 << 20  # For all the streams that run ahead of stalled readers.
    # The counts that the operator set for the rate limiter. None turns the rate limiter off.
    resources: Mapping[Resource, int] | None = None
    cancel_grace: float | None = None  # This is for local models that set none of their own.


class Tracer(Protocol):
    """A tracer may set a request's `trace`, which its model then sees."""

    def admitted(self, call: "Call") -> None: ...

    def released(self, call: "Call") -> None: ...


@dataclass(eq=False)
class Runtime:
    nursery: trio.Nursery  # This is the engine's nursery.
    limits: Limits
    record: Callable[[Event], object] | None
    cancel_policy: CancelPolicy | None
    queue_order: CallOrder | None
    routing: Routing
    tracer: Tracer | None

    def __post_init__(self) -> None:
        limits = self.limits
        self.cache = ResponseCache(limits.cache_bytes)
        self.loads = count(1)
        # Models that have been replaced or unloaded, and that something may still need.
        self.retired: dict[Model, None] = {}
        self.now = trio.lowlevel.current_clock().current_time  # `trio.current_time`, but quicker.
        self.opened_at = self.now()
        self.admitted = 0
        self.stalls = Stalls(limits.slow_reader_timeout, limits.spill_bytes)
        self.rate_limiter = None if limits.resources is None else RateLimiter(limits.resources)
        self.recent_cancels: deque[RecentCancel] = deque(maxlen=_RECENT_CANCELS)
