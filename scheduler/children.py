"""What becomes of a call's children when it ends: an ensemble's steps, and a model's own calls."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tercet.scheduler.events import Kind
from tercet.scheduler.statistics import Cause

if TYPE_CHECKING:
    from tercet.scheduler.call import Call

MAX_DEPTH = 64  # Models may call models to this depth.


def leave_children(call: Call, cause: Cause | None) -> None:
    """Cancel the children that nothing else needs. With no cause, they run to their end."""
    has_failed = call.cause in (Cause.ERROR, Cause.SIBLING_FAILED) and cause is not Cause.SHUTDOWN
    for child in list(call.children):
        if child.cleanup and cause is not Cause.SHUTDOWN:
            continue
        owners = [owner for owner in child.owners if owner.cause is None and owner.wants_work]
        if owners and child.cause is None:
            _adopt(child, call, owners)
        elif has_failed and child.in_sequence and child.cause is None:
            # The child runs to its end, because cancelling it would end its sequence.
            if not child.owners:  # It is a step, so nothing reads its responses any more.
                child.discard_responses()
        elif cause is not None:
            child.cancel(cause)


def _adopt(child: Call, old: Call, owners: list[Call]) -> None:
    """A call that a model made for a whole batch continues for the remaining requests."""
    del old.children[child]
    old.notify()
    child.owners = owners
    child.parent = max(owners, key=lambda owner: owner.deadline)
    child.parent.children[child] = None
    child.record(Kind.ADOPTED)
