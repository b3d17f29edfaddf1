"""What a worker and a front end say, beside the messages of `link` that a worker relays.

Each message has a channel. A worker numbers its models, instances and visits from one count, and
a channel is one of those numbers, or zero for the worker itself.
"""

from typing import Annotated

from msgspec import Meta, field

from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.link import Message
from tercet.scheduler.tensors import Tensor

_Slots = Annotated[int, Meta(le=2**63 - 1)]  # Python cannot slice by more.


class Heartbeat(Message):
    pass


class Hello(Message):
    name: str  # For logs.


class Leaving(Message):
    """The front end closes the link when this worker has nothing left to finish."""


class Offer(Message):
    config: bytes  # A `ModelConfig`.
    version: int
    concurrency: _Slots = 1
    any_shape: list[tuple[str, str]] = field(default_factory=list)
    endpoint: str | None = None  # Only a Python program has one.
    calls_models: bool = False
    # These come from the model's files: a sequence's first states, and each output's labels.
    states: dict[str, Tensor] = field(default_factory=dict)
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)


class Accepted(Message):
    pass


class Refused(Message):
    reason: str


class Outage(Message):
    """One of the model's processes could not be restarted."""

    reason: str


class Joined(Message):
    model: int
    concurrency: _Slots


class Occupied(Message):
    """Whether the instance is full of long work, which may be another front end's."""

    occupied: bool


class Terminate(Message):
    pass


class Recall(Message):
    """Another front end needs this instance of a sequence model, when its sequences have ended."""


class Returned(Message):
    pass


class Visiting(Message):
    """A process that is still loading makes its calls on this channel, until `Gone`."""

    model: str


class Gone(Message):
    died: bool


Signal = link.Cancel | link.Credit | link.Interrupt | Terminate
ToInstance = link.Submit | link.EndSequence | link.Reply | Signal
FromInstance = link.Progress | link.ChildCallMessage | Occupied
ToWorker = Accepted | Refused | Returned | ToInstance
FromWorker = Hello | Leaving | Offer | Outage | Joined | Recall | Visiting | Gone | FromInstance
