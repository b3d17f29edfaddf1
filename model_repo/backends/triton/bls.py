"""Triton's business logic scripting: requests that a model makes, and its model control calls."""

import threading
from collections.abc import Awaitable, Iterator, Mapping
from typing import Any, Literal

from tercet.model_repo.backends.triton.binding import TritonModelException, as_text
from tercet.model_repo.backends.triton.response import InferenceResponse, TritonError
from tercet.model_repo.backends.triton.tensor import Tensor
from tercet.model_repo.host.calls import current_origin
from tercet.model_repo.host.child_calls import ChildCall, ChildCallClient
from tercet.model_repo.ipc import link
from tercet.scheduler.messages import Request, Response


class ResponseIterator(Iterator[InferenceResponse]):
    def __init__(self, child: ChildCall) -> None:
        self._child = child

    def __next__(self) -> InferenceResponse:
        if self._child.ended:
            raise StopIteration
        return _received(self._child.take())

    def cancel(self) -> None:
        self._child.cancel()


Outcome = InferenceResponse | ResponseIterator


def call(model: str, version: int | None, request: Request, *, decoupled: bool) -> Outcome:
    """Call a model. As in Triton, even a stream's call returns only with its first response."""
    on_main = threading.current_thread() is threading.main_thread()
    child = _invoke(model, version, request, stream=decoupled, blocking=on_main)
    child.peek().result()
    return ResponseIterator(child) if decoupled else _received(child.take())


def call_soon(
    model: str, version: int | None, request: Request, *, decoupled: bool
) -> Awaitable[Outcome]:
    """Start a call now, whether or not it is awaited. Cancelling the wait cancels the call."""
    import asyncio  # Most hosts never need it.

    outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
    child = _invoke(model, version, request, stream=decoupled, blocking=False)

    def arrived(_: object) -> None:
        if not outcome.cancelled():
            outcome.set_result(ResponseIterator(child) if decoupled else _received(child.take()))

    asyncio.wrap_future(child.peek()).add_done_callback(arrived)
    outcome.add_done_callback(lambda done: child.cancel() if done.cancelled() else None)
    return outcome


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    _check(_manage("load", model_name, config=as_text(config, "config"), files=dict(files or {})))


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    _check(_manage("unload", model_name, dependents=unload_dependents))


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    version = int(model_version) if model_version else None
    return _manage("ready", model_name, version=version).error is None


def _invoke(
    model: str, version: int | None, request: Request, *, stream: bool, blocking: bool
) -> ChildCall:
    job_ids, cleanup = current_origin()
    return _client().invoke(
        job_ids, model, version, request, stream=stream, cleanup=cleanup, blocking=blocking
    )


def _manage(action: Literal["load", "unload", "ready"], model: str, **fields: Any) -> Response:
    job_ids, model = list(current_origin().job_ids), as_text(model, "model_name")
    return _client().manage(link.Manage(0, job_ids, action, model, **fields))


def _client() -> ChildCallClient:
    if ChildCallClient.current is None:
        raise TritonModelException("a model can call another only while it is served")
    return ChildCallClient.current


def _check(response: Response) -> None:
    if response.error is not None:
        raise TritonModelException(response.error)


def _received(response: Response) -> InferenceResponse:
    if response.error is not None:
        return InferenceResponse(error=TritonError(response.error, response.code))
    tensors = [Tensor._received(tensor) for tensor in response.outputs or ()]
    return InferenceResponse(tensors, parameters=response.parameters)
