"""The interface that the HTTP and gRPC clients implement."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from tercet.server.client.answers import Answer
from tercet.server.client.interface import Interface
from tercet.server.lab.stress.scenario import Caller


class StressError(Exception):
    """The run cannot be made. That says nothing for or against the model."""


@dataclass(frozen=True, slots=True)
class Target:
    """What the server has said about itself and the model."""

    server: str
    version: str
    extensions: tuple[str, ...]
    model: str
    interface: Interface
    decoupled: bool
    sequences: bool
    # A restart of one of these models means a crash, since they have no cancel grace period.
    never_killed: frozenset[str] = frozenset()

    @property
    def is_tercet(self) -> bool:
        return self.server == "tercet"


@dataclass(frozen=True, slots=True)
class Attempt:
    caller: Caller
    id: str
    # The client calls this with each response as it comes. An error from it ends the call.
    on_answer: Callable[[Answer], None]
    before_read: Callable[[], Awaitable[None]]
    parameters: dict[str, bool | int] = field(default_factory=dict)


class Client(Protocol):
    """Each method raises `Broken`, `Malformed` or `Refused`. A cancel hangs up."""

    metrics_offset: int  # By convention, the metrics port is this protocol's port plus this.

    async def server_metadata(self) -> dict[str, Any]: ...

    async def model_metadata(self, model: str) -> dict[str, Any]: ...

    async def model_config(self, model: str) -> dict[str, Any]: ...

    async def is_ready(self, model: str) -> bool: ...

    async def infer(self, target: Target, attempt: Attempt) -> None: ...

    def close(self) -> None: ...
