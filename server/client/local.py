"""The client of an engine in this Trio run."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import trio

from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.spec import ModelSpec
from tercet.server.client.base import Client, Read
from tercet.server.state import ServerState


def refuse_if_decoupled(spec: ModelSpec) -> None:
    if spec.decoupled:
        message = f"model '{spec.name}' is decoupled: read it with `stream`"
        raise InferenceError(message, Code.UNSUPPORTED)


async def infer_once(engine: Engine, name: str, version: int | None, request: Request) -> Response:
    model = engine.model(name, version)
    refuse_if_decoupled(model.spec)
    with engine.infer(model, request, in_callers_task=True) as call:
        return await anext(call)


class LocalClient(Client):
    def __init__(self, engine: Engine, state: ServerState) -> None:
        self._engine = engine
        self._state = state
        self._closed = False

    async def metadata(self, model: str, *, version: int | None = None) -> dict[str, Any]:
        await self._checkpoint()
        return self._state.model(model, version)

    async def _infer(self, model: str, version: int | None, request: Request) -> Response:
        await self._checkpoint()
        return await infer_once(self._engine, model, version, request)

    @asynccontextmanager
    async def _open(self, model: str, version: int | None, request: Request) -> AsyncIterator[Read]:
        await self._checkpoint()
        with self._engine.infer(self._engine.model(model, version), request) as call:
            yield call.__anext__

    async def _checkpoint(self) -> None:
        await trio.lowlevel.checkpoint()
        if self._closed:
            raise trio.ClosedResourceError("the server has been closed")
