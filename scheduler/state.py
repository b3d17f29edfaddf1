"""The states of a call, and the moves between them. The specification draws the same table.

A call's state says where its work is. Whether the call has been answered is kept apart, in its
`cause`, because an instance's report of a start can cross a cancel on its way.
"""

from enum import StrEnum


class State(StrEnum):
    """Each move is recorded as the event of the same name."""

    ADMITTED = "admitted"
    QUEUED = "queued"
    SUBMITTED = "submitted"
    STARTED = "started"
    REQUEUED = "requeued"
    HELD = "held"
    CACHED = "cached"
    RELEASED = "released"


NEXT = {
    # An ensemble has no instance, so it starts without being submitted.
    State.ADMITTED: {State.QUEUED, State.STARTED, State.CACHED, State.RELEASED},
    State.QUEUED: {State.SUBMITTED, State.STARTED, State.RELEASED},
    # A submitted call is queued again if its instance dies before starting it.
    State.SUBMITTED: {State.STARTED, State.QUEUED, State.RELEASED},
    State.STARTED: {State.HELD, State.REQUEUED, State.RELEASED},
    State.REQUEUED: {State.SUBMITTED, State.RELEASED},
    State.HELD: {State.RELEASED},
    State.CACHED: {State.RELEASED},
    State.RELEASED: set(),
}
WAITING = frozenset({State.ADMITTED, State.QUEUED, State.SUBMITTED, State.REQUEUED})
