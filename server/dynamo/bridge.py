"""Dynamo's endpoints, which run on asyncio and call the engine. A stop signal cancels a call."""

import asyncio
import hashlib
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import trio
from dynamo.llm import ModelInput, ModelType, WorkerType, register_model
from dynamo.llm.exceptions import InvalidArgument
from dynamo.runtime import dynamo_worker

from tercet.scheduler.call import Call
from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Request
from tercet.scheduler.statistics import Cause
from tercet.server.dynamo.tensors import decode, encode

log = logging.getLogger("tercet")

T = TypeVar("T")


class Bridge:
    def __init__(self, engine: Engine, namespace: str, nursery: trio.Nursery) -> None:
        self._engine = engine
        self._namespace = namespace
        self._nursery = nursery
        self._token = trio.lowlevel.current_trio_token()
        self._configs: dict[str, Any] = {n: engine.model(n).spec.config for n in engine.names}
        self._grace: Future[float] = Future()
        self._skip_grace: Future[None] = Future()

    def run(self) -> str:
        """Serve until the bridge has stopped. Return what went wrong, or an empty string."""
        try:
            asyncio.run(dynamo_worker()(self._serve)())  # type: ignore[no-untyped-call, unused-ignore]
        except Exception as error:  # Dynamo raises nothing narrower.
            return str(error) or repr(error)
        return ""

    def leave(self, grace: float) -> None:
        """Unregister, serve for `grace` more, and drain. A second call cuts the grace short."""
        if self._grace.done():
            self._skip_grace.set_result(None)
        else:
            self._grace.set_result(grace)

    async def _serve(self, runtime: Any) -> None:
        endpoints, serving = [], []
        for name, config in self._configs.items():
            endpoint = runtime.endpoint(f"{self._namespace}.tercet.{_slug(name)}")
            endpoints.append(endpoint)
            card = {"name": name, "inputs": [], "outputs": []}
            await register_model(
                *(ModelInput.Tensor, ModelType.TensorBased, endpoint, name),
                worker_type=WorkerType.Aggregated,
                tensor_model_config=card | {"triton_model_config": config.SerializeToString()},
            )
            serving.append(asyncio.ensure_future(endpoint.serve_endpoint(self._handler(name))))
            log.info("registered model '%s' with Dynamo", name)
        served, leaving = asyncio.gather(*serving), asyncio.wrap_future(self._grace)
        either: list[asyncio.Future[Any]] = [served, leaving]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not served.done():
            unregistered = (endpoint.unregister_endpoint_instance() for endpoint in endpoints)
            # If this fails, the lease expires instead.
            await asyncio.gather(*unregistered, return_exceptions=True)
            await asyncio.wait([asyncio.wrap_future(self._skip_grace)], timeout=leaving.result())
        runtime.shutdown()
        await served
        if not leaving.done():
            raise RuntimeError("it stopped by itself, as it does when it loses its lease")

    def _handler(self, model: str) -> Callable[..., AsyncIterator[dict[str, Any]]]:
        async def generate(request: dict[str, Any], context: Any) -> AsyncIterator[dict[str, Any]]:
            def cancel(_: object = None) -> None:
                with suppress(trio.RunFinishedError):
                    self._token.run_sync_soon(call.cancel, Cause.CLIENT_LEFT)

            try:
                call = await self._on_trio(partial(self._admit, model, decode(request)))
            except InferenceError as error:
                raise _dynamo_error(error.message, error.code) from None
            stopped = context.async_killed_or_stopped()
            stopped.add_done_callback(cancel)
            try:
                while True:
                    response = await self._on_trio(call.__anext__)
                    if stopped.done():
                        return
                    if response.error is not None:
                        raise _dynamo_error(response.error, response.code)
                    if not response.empty:
                        yield encode(model, call.request.id, response)
                    if response.final:
                        return
            finally:
                stopped.cancel()  # Its callback cancels whatever is left of the call.

        return generate

    async def _admit(self, model: str, request: Request) -> Call:
        return self._engine.infer(self._engine.model(model), request)

    async def _on_trio(self, function: Callable[[], Awaitable[T]]) -> T:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        async def run() -> None:
            try:
                future.set_result(await function())
            except InferenceError as error:
                future.set_exception(error)

        self._token.run_sync_soon(self._nursery.start_soon, run)
        return await asyncio.wrap_future(future)


def _dynamo_error(message: str, code: Code) -> Exception:
    error: Exception = (InvalidArgument if code is Code.INVALID_ARG else RuntimeError)(message)
    return error


def _slug(model: str) -> str:
    """Name an endpoint. Dynamo allows few characters, and confuses a name with its prefix."""
    digest = hashlib.sha256(model.encode()).hexdigest()[:10]
    return f"{digest}-{re.sub('[^a-z0-9]+', '-', model.lower())}"
