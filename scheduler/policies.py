"""Two decisions that can be replaced: when a departed caller's work stops, and who goes next."""

from collections.abc import Iterable, Reversible
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol, TypeVar


class RequestView(Protocol):
    """What a policy may read of a request. Times are on the scheduler's clock, in seconds."""

    @property
    def admitted_at(self) -> float: ...

    @property
    def started_at(self) -> float | None: ...

    @property
    def deadline(self) -> float:
        """This is infinite if the request has no deadline."""

    @property
    def batch_size(self) -> int: ...


R = TypeVar("R", bound=RequestView)


class Moment(StrEnum):
    """When a policy is asked about a request whose caller has left."""

    LEFT = "left"
    BATCHING = "batching"  # It, or one of its steps, is about to be sent to an instance.
    NEXT_STEP = "next_step"  # One of its steps is about to be admitted.


class CancelPolicy(Protocol):
    def stops(self, moment: Moment, request: RequestView, now: float) -> bool:
        """Whether to cancel the request now. If not, it is asked again at the next moment."""


class QueueOrder(Protocol):
    def arrange(self, waiting: Reversible[R], now: float) -> Iterable[R]:
        """Put all of one priority level in the order to serve it. It comes oldest first."""


@dataclass(frozen=True, slots=True)
class AdaptiveOrder:
    """Serve the newest first while a queue persists, since the oldest callers may soon leave."""

    standing: float = 0.05

    def arrange(self, waiting: Reversible[R], now: float) -> Iterable[R]:
        stands = now - next(iter(waiting)).admitted_at > self.standing
        return reversed(waiting) if stands else waiting
