"""What happens to each request, as the event log stores it. No event holds tensor data."""

from datetime import datetime
from enum import StrEnum

import msgspec

from tercet.scheduler.statistics import Cause


class Kind(StrEnum):
    ADMITTED = "admitted"
    QUEUED = "queued"  # In a model's queue, or at an ensemble's gate. Again, if its instance dies.
    SUBMITTED = "submitted"  # Sent to an instance.
    STARTED = "started"  # Its instance has reported the start, or it has passed the gate.
    CACHED = "cached"  # The response cache answers it, so it never starts.
    RESPONSE = "response"  # The model's response was accepted for the caller.
    REQUEUED = "requeued"  # It had started, and is queued again: rescheduled, or to be retried.
    ADOPTED = "adopted"  # Its parent has left, and another request of the batch still wants it.
    HELD = "held"  # Its model has answered, but `preserve_ordering` makes the response wait.
    DESERTED = "deserted"  # Its caller left, and the cancel policy let the work go on.
    CANCELLED = "cancelled"  # Its work is to stop. With the cause `error`, because it has failed.
    ANSWERED = "answered"
    TOLD = "told"  # The cancel was sent to its instance.
    INTERRUPTED = "interrupted"
    KILLED = "killed"
    RELEASED = "released"


class Event(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    time: float  # Seconds since the engine opened.
    event: Kind
    request: int  # Numbered in order of admission, steps included.
    parent: int | None
    model: str
    # On `admitted`:
    version: int | None = None
    id: str | None = None  # The client's.
    deadline: float | None = None
    ensemble: bool = False
    sequence: int | str | None = None
    cleanup: bool = False  # A model's clean-up call, which its parent's cancel does not reach.
    # On `admitted`, the inputs' size. On `response`, the outputs'.
    bytes: int | None = None
    # On `submitted`: which of the model's processes, and the batch's number there.
    instance: int | None = None
    batch: int | None = None
    # On `cancelled` and `answered`:
    cause: Cause | None = None
    # On `admitted`, in a server's log. The log's writer sets it, so a simulated run has none.
    wall_time: datetime | None = None
