"""Two decisions that can be replaced: when a departed caller's work stops, and who goes next.

A user's policy never gets a `Call`. It gets a view, whose times count from the engine's start, as
those of the event log do. So one policy runs unchanged in the simulator and on a server.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Reversible
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Protocol, TypeVar
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from tercet.scheduler.call import Call


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class RequestView:
    """What a policy may read of a request. Times are in seconds since the engine started."""

    model: str
    size: int  # This is the bytes of its inputs.
    batch_size: int
    priority: int  # This is what its caller asked for, or zero.
    admitted_at: float
    deadline: float = math.inf
    started_at: float | None = None
    left_at: float | None = None


R = TypeVar("R", bound=RequestView)


class Moment(StrEnum):
    """When a policy is asked about a request whose caller has left."""

    LEFT = "left"
    BATCHING = "batching"  # It, or one of its steps, is about to be sent to an instance.
    NEXT_STEP = "next_step"  # One of its steps is about to be admitted.
    TIMER = "timer"  # The time that the policy named with `AskAgain` has come.


@dataclass(frozen=True, slots=True)
class AskAgain:
    """A policy's answer: let the work go on, and ask again at this time."""

    at: float

    def __post_init__(self) -> None:
        if math.isnan(self.at):
            raise ValueError("`AskAgain` needs a time; got nan")


class CancelPolicy(Protocol):
    def stops(self, moment: Moment, request: RequestView, now: float) -> bool | AskAgain:
        """Whether to cancel the request now. If not, it is asked again at the next moment."""


class QueueOrder(Protocol):
    def arrange(self, waiting: Reversible[R], now: float) -> Iterable[R]:
        """Put all of one priority level in the order to serve it. It comes oldest first."""


class CallOrder(Protocol):
    """A `QueueOrder` as the engine uses it: on calls, and on Trio's clock. It must not raise."""

    def arrange(self, waiting: Reversible[Call], now: float) -> Iterable[Call]: ...


@dataclass(frozen=True, slots=True)
class AdaptiveOrder:
    """Serve the newest first while a queue persists, since the oldest callers may soon leave."""

    standing: float = 0.05

    def arrange(self, waiting: Reversible[Call], now: float) -> Iterable[Call]:
        stands = now - next(iter(waiting)).admitted_at > self.standing
        return reversed(waiting) if stands else waiting


# A policy may keep a view, or use it as a key. That keeps neither the call nor its tensors alive.
_views: WeakKeyDictionary[Call, RequestView] = WeakKeyDictionary()


def view_of(call: Call) -> RequestView:
    """Return the call's one view, brought up to date."""
    origin = call.runtime.opened_at
    if (view := _views.get(call)) is None:
        request = call.request
        view = _views[call] = RequestView(
            model=call.model.spec.name,
            size=request.size,
            batch_size=call.batch_size,
            priority=int(request.parameters.get("priority", 0)),
            admitted_at=call.admitted_at - origin,
            deadline=call.deadline - origin,
        )
    for name, time in (("started_at", call.started_at), ("left_at", call.root.left_at)):
        object.__setattr__(view, name, None if time is None else time - origin)
    return view
