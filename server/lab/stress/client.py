"""What the HTTP and the gRPC client have in common."""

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
    # On Tercet, the model and its steps whose restart means a crash: those with no cancel grace.
    lasting: frozenset[str] = frozenset()

    @property
    def is_tercet(self) -> bool:
        return self.server == "tercet"


@dataclass(frozen=True, slots=True)
class Ask:
    caller: Caller
    id: str
    # Called with each response as it comes. What it raises ends the call.
    on_answer: Callable[[Answer], None]
    before_read: Callable[[], Awaitable[None]]
    parameters: dict[str, bool | int] = field(default_factory=dict)


class Client(Protocol):
    """Each method raises `Broken`, `Malformed` or `Refused`. To cancel one hangs up."""

    metrics_offset: int  # From this protocol's conventional port to that of the metrics.

    async def server_metadata(self) -> dict[str, Any]: ...

    async def model_metadata(self, model: str) -> dict[str, Any]: ...

    async def model_config(self, model: str) -> dict[str, Any]: ...

    async def infer(self, target: Target, ask: Ask) -> None: ...

    def close(self) -> None: ...
