"""What the HTTP and the gRPC client have in common: one shape for answers, and for errors."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from tercet.server.tools.stress.scenario import Caller
from tercet.server.tools.testing.interface import Interface

MAX_RESPONSE = 1 << 30


class StressError(Exception):
    """The run cannot be made. That says nothing for or against the model."""


class Broken(Exception):
    """There was no connection, or it ended before the answer did."""


class Malformed(Exception):
    """The answer is not what the protocol says."""


class Refused(Exception):
    """The server answered with an error."""

    def __init__(self, status: int | None, title: str, message: str, *, retry: bool = False):
        super().__init__(f"{title}: {message}" if message else title)
        self.status = status  # HTTP's, or the nearest to gRPC's. An error in a stream has none.
        self.message = message
        self.retry = retry  # It has a Retry-After header.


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
    # On Tercet: the model, or its steps, but for any whose process may be replaced by design.
    lasting: frozenset[str] = frozenset()

    @property
    def is_tercet(self) -> bool:
        return self.server == "tercet"


@dataclass(frozen=True, slots=True)
class Output:
    name: str
    datatype: str | None  # `/generate_stream` states neither this nor the shape.
    shape: tuple[int, ...] | None
    data: bytes | list[Any]


@dataclass(frozen=True, slots=True)
class Answer:
    id: str
    model: str
    outputs: list[Output]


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
