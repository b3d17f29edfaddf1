"""What all the models of one engine share."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import trio

from tercet.scheduler.events import Event
from tercet.scheduler.policies import CancelPolicy, QueueOrder
from tercet.scheduler.routing import Routing
from tercet.scheduler.stalls import Stalls
from tercet.scheduler.statistics import RecentCancel

if TYPE_CHECKING:
    from tercet.scheduler.model import Model

_RECENT_CANCELS = 50


@dataclass(frozen=True, slots=True)
class Limits:
    # These two are for each version of each model.
    max_requests: int = 16384
    max_request_bytes: int = 2 << 30
    slow_reader_timeout: float = 30


class Runtime:
    def __init__(
        self,
        limits: Limits,
        record: Callable[[Event], object] | None,
        cancel_policy: CancelPolicy | None,
        queue_order: QueueOrder | None,
        routing: Routing,
    ) -> None:
        self.limits = limits
        self.record = record
        self.cancel_policy = cancel_policy
        self.queue_order = queue_order
        self.routing = routing
        # Models that have been replaced or unloaded, and that something may still need.
        self.retired: dict[Model, None] = {}
        self.opened_at = trio.current_time()
        self.admitted = 0
        self.stalls = Stalls(limits.slow_reader_timeout)
        self.recent_cancels: deque[RecentCancel] = deque(maxlen=_RECENT_CANCELS)
