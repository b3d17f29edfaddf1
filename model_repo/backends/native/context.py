"""What a native model can learn about the call that it is serving, and how it calls others."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.typing import NDArray

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Request
from tercet.scheduler.tensors import Tensor

_Outputs = dict[str, NDArray[Any]]
_Parameters = Mapping[str, bool | int | float | str]


class Caller(Protocol):
    async def checkpoint(self) -> None: ...

    def call(
        self, model: str, version: int | None, request: Request, *, stream: bool
    ) -> AbstractContextManager[AsyncIterator[_Outputs]]: ...


@dataclass(frozen=True, slots=True)
class Context:
    """Passed to a parameter of `infer` that is annotated with this class."""

    parameters: _Parameters
    """The request's parameters. Requests share a call only if theirs are equal."""

    request_ids: tuple[str, ...]
    """One for each request in the call; empty text where the client gave none."""

    config: Mapping[str, Any]
    """The model's config, as `/v2/models/NAME/config` gives it."""

    _caller: Caller | None = field(default=None, repr=False, compare=False)

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] = (),
        version: int | None = None,
        parameters: _Parameters | None = None,
    ) -> _Outputs:
        """Call another model. Its failure is raised as an `InferenceError`, with its code."""
        async with self._call(model, inputs, outputs, version, parameters, False) as responses:
            return await anext(responses, {})

    def stream(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] = (),
        version: int | None = None,
        parameters: _Parameters | None = None,
    ) -> AbstractAsyncContextManager[AsyncIterator[_Outputs]]:
        """Like `infer`, for any number of responses. Leaving the block cancels the call."""
        return self._call(model, inputs, outputs, version, parameters, True)

    @asynccontextmanager
    async def _call(
        self,
        model: str,
        inputs: Mapping[str, Any],
        outputs: Sequence[str],
        version: int | None,
        parameters: _Parameters | None,
        stream: bool,
    ) -> AsyncIterator[AsyncIterator[_Outputs]]:
        if self._caller is None:
            raise InferenceError("a model can call another only while it is served", Code.INTERNAL)
        await self._caller.checkpoint()
        tensors = [Tensor.from_values(n, value) for n, value in inputs.items() if value is not None]
        request_id = self.request_ids[0] if len(self.request_ids) == 1 else ""
        request = Request(tensors, tuple(outputs), request_id, dict(parameters or {}))
        with self._caller.call(model, version, request, stream=stream) as responses:
            yield responses
