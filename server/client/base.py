"""The client interface: it takes and returns NumPy arrays, and passes a cancel on."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self, TypeAlias

import trio
from numpy.typing import NDArray

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.tensors import Tensor

Arrays: TypeAlias = dict[str, NDArray[Any]]
Parameters: TypeAlias = Mapping[str, bool | int | float | str]
Read: TypeAlias = Callable[[], Awaitable[Response]]  # Raises `StopAsyncIteration` at the end.


class Client(ABC):
    """Get one from `open_engine`, `open_server` or `connect`. Any number of tasks may share it."""

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] = (),
        version: int | None = None,
        parameters: Parameters | None = None,
    ) -> Arrays:
        """Return the model's outputs, or raise `InferenceError`. A cancel stops the request."""
        return arrays_of(await self._infer(model, version, request_of(inputs, outputs, parameters)))

    @asynccontextmanager
    async def stream(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] = (),
        version: int | None = None,
        parameters: Parameters | None = None,
    ) -> AsyncIterator[AsyncIterator[Arrays]]:
        """Open any model's responses for `async for`. Leaving the block cancels the request."""
        async with self._open(model, version, request_of(inputs, outputs, parameters)) as read:
            responses = _Responses(read)
            try:
                yield responses
            finally:
                responses.closed = True

    @abstractmethod
    async def metadata(self, model: str, *, version: int | None = None) -> dict[str, Any]:
        """Return the model's versions, inputs and outputs, as `GET /v2/models/NAME` does."""

    @abstractmethod
    async def _infer(self, model: str, version: int | None, request: Request) -> Response: ...

    @abstractmethod
    def _open(
        self, model: str, version: int | None, request: Request
    ) -> AbstractAsyncContextManager[Read]: ...


class _Responses:
    def __init__(self, read: Read) -> None:
        self.closed = False
        self._read = read
        self._reading = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Arrays:
        if self.closed:
            raise trio.ClosedResourceError("read a stream inside its `async with` block")
        if self._reading:
            raise trio.BusyResourceError("another task is reading this stream")
        self._reading = True
        try:
            while (response := await self._read()).empty:
                pass
        finally:
            self._reading = False
        return arrays_of(response)


def request_of(
    inputs: Mapping[str, Any], outputs: Sequence[str], parameters: Parameters | None
) -> Request:
    if isinstance(outputs, str):
        raise TypeError(f"outputs must be a list of names, such as [{outputs!r}]")
    for name, value in (parameters or {}).items():
        if type(name) is not str or type(value) not in (bool, int, float, str):
            raise TypeError(f"parameter {name!r} must be a bool, int, float or str; got {value!r}")
        if type(value) is int and not -(2**63) <= value < 2**64:
            raise InferenceError(f"parameter '{name}' does not fit in 64 bits")
        f"{name}{value}".encode()  # Half a surrogate pair fails here, not on the way to the host.
    tensors = [
        Tensor.from_values(name, given) for name, given in inputs.items() if given is not None
    ]
    return Request(tensors, tuple(dict.fromkeys(outputs)), parameters=dict(parameters or {}))


def arrays_of(response: Response) -> Arrays:
    response.raise_error()
    return {tensor.name: tensor.to_numpy() for tensor in response.outputs or ()}
