"""The messages between a worker and a front end, apart from those of `link` that a worker relays.

Each message is sent on a channel. A worker gives a channel number to each model, each instance and
each process that makes calls while it loads. Channel zero is for the worker itself.
"""

from typing import Annotated

from msgspec import Meta, field

from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.link import Message
from tercet.scheduler.tensors import Tensor

_Slots = Annotated[int, Meta(le=2**63 - 1)]  # Python cannot slice by more.


class Heartbeat(Message):
    """Each end sends this regularly, to show that it is alive."""


class Hello(Message):
    name: str  # The front end uses this only in its log.


class Draining(Message):
    """The worker is stopping. The front end closes the link when its work has finished."""


class Offer(Message):
    """The worker asks to serve a model. The front end answers `Accepted` or `Refused`."""

    config: bytes  # This is a serialized `ModelConfig`.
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


class InstanceAdded(Message):
    """The front end may use a new instance of the model that was offered on channel `model`."""

    model: int
    concurrency: _Slots


class Busy(Message):
    """Whether the instance is full of long work, which may be another front end's."""

    busy: bool


class Terminate(Message):
    """The front end asks for the instance's process to be killed."""


class RevokeInstance(Message):
    """The worker wants this instance for another front end, once its sequences have ended."""


class InstanceReturned(Message):
    """The front end has stopped using an instance that was revoked."""


class StartupChannel(Message):
    """A process that is still loading makes its calls on this channel, until `ChannelClosed`."""

    model: str


class ChannelClosed(Message):
    """The instance or the loading process on this channel is no longer available."""

    died: bool


Urgent = link.Cancel | link.Credit | link.Interrupt | Terminate
ToInstance = link.Submit | link.EndSequence | link.Reply | Urgent
FromInstance = link.Progress | link.ChildCallMessage | Busy
ToWorker = Accepted | Refused | InstanceReturned | ToInstance
_Membership = (
    Hello
    | Draining
    | Offer
    | Outage
    | InstanceAdded
    | RevokeInstance
    | StartupChannel
    | ChannelClosed
)
FromWorker = _Membership | FromInstance
