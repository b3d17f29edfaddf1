"""Triton's business logic scripting: requests that a model makes, and its model control calls."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Mapping
from typing import TYPE_CHECKING, Self

from tercet.model_repo.backends.triton import pb_utils
from tercet.model_repo.backends.triton.origin import current_origin
from tercet.model_repo.host.child_calls import Child, ChildCalls
from tercet.model_repo.ipc import link
from tercet.scheduler.messages import Request, Response

if TYPE_CHECKING:
    from asyncio import Future


class ResponseIterator:
    def __init__(self, child: Child) -> None:
        self._child = child

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb_utils.InferenceResponse:
        if self._child.ended:
            raise StopIteration
        return _received(self._child.take())

    def cancel(self) -> None:
        self._child.cancel()


Outcome = pb_utils.InferenceResponse | ResponseIterator


def call(model: str, version: int | None, request: Request, *, decoupled: bool) -> Outcome:
    """As in Triton, even a stream's call returns only with its first response."""
    on_main = threading.current_thread() is threading.main_thread()
    child = _invoke(model, version, request, stream=decoupled, blocking=on_main)
    child.peek().result()
    return ResponseIterator(child) if decoupled else _received(child.take())


def call_soon(
    model: str, version: int | None, request: Request, *, decoupled: bool
) -> Awaitable[Outcome]:
    """The call starts now, whether or not it is awaited. To cancel the wait cancels it."""
    import asyncio  # Most hosts never need it.

    outcome: Future[Outcome] = asyncio.get_running_loop().create_future()
    child = _invoke(model, version, request, stream=decoupled, blocking=False)

    def arrived(_: object) -> None:
        if not outcome.cancelled():
            outcome.set_result(ResponseIterator(child) if decoupled else _received(child.take()))

    asyncio.wrap_future(child.peek()).add_done_callback(arrived)
    outcome.add_done_callback(lambda done: child.cancel() if done.cancelled() else None)
    return outcome


def load_model(model: str, config: str, files: Mapping[str, bytes]) -> None:
    _check(_manage(link.Manage(0, [], "load", model, config=config, files=dict(files))))


def unload_model(model: str, *, dependents: bool) -> None:
    _check(_manage(link.Manage(0, [], "unload", model, dependents=dependents)))


def is_model_ready(model: str, version: int | None) -> bool:
    return _manage(link.Manage(0, [], "ready", model, version)).error is None


def _invoke(
    model: str, version: int | None, request: Request, *, stream: bool, blocking: bool
) -> Child:
    job_ids, cleanup = current_origin()
    return _child_calls().invoke(
        job_ids, model, version, request, stream=stream, cleanup=cleanup, blocking=blocking
    )


def _manage(order: link.Manage) -> Response:
    return _child_calls().manage(current_origin().job_ids, order)


def _child_calls() -> ChildCalls:
    if ChildCalls.current is None:
        raise pb_utils.TritonModelException("a model can call another only while it is served")
    return ChildCalls.current


def _check(response: Response) -> None:
    if response.error is not None:
        raise pb_utils.TritonModelException(response.error)


def _received(response: Response) -> pb_utils.InferenceResponse:
    if response.error is not None:
        return pb_utils.InferenceResponse(error=pb_utils.TritonError(response.error, response.code))
    tensors = [pb_utils.Tensor._received(tensor) for tensor in response.outputs or ()]
    return pb_utils.InferenceResponse(tensors, parameters=response.parameters)
