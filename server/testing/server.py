"""The server that a user's tests call: NumPy in and out, from any Trio run."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import trio

from tercet.model_repo.config.source import to_json
from tercet.scheduler.call import Call
from tercet.scheduler.messages import Request, Response
from tercet.server.client.base import Client, Read
from tercet.server.client.local import infer_once
from tercet.server.testing.engine_thread import EngineThread, open_engine_thread
from tercet.server.testing.portal import run_in


class Server(Client):
    """Loaded models, behind the real engine. Get one from `serve` or `server_fixture`."""

    def __init__(self, engine_thread: EngineThread) -> None:
        self._engine_thread = engine_thread

    def config(self, model: str, *, version: int | None = None) -> dict[str, Any]:
        """The model's complete config, as `GET /v2/models/NAME/config` gives it."""
        # The models do not change once loaded, so this thread may read them.
        return to_json(self._engine_thread.engine.model(model, version).spec.config)

    async def metadata(self, model: str, *, version: int | None = None) -> dict[str, Any]:
        async def describe() -> dict[str, Any]:
            await self._engine_thread.loaded()
            return self._engine_thread.metadata.model(model, version)

        return await run_in(self._engine_thread.token, describe)

    async def check(self, *, within: float = 5) -> None:
        """Assert that every request is released `within` seconds, and no invariant has broken.

        If work is still alive then, the models are loaded afresh before this raises.
        """
        __tracebackhide__ = True
        _assert_none(
            await run_in(self._engine_thread.token, partial(self._engine_thread.check, within))
        )

    async def _infer(self, model: str, version: int | None, request: Request) -> Response:
        async def infer() -> Response:
            return await infer_once(await self._engine_thread.loaded(), model, version, request)

        return await run_in(self._engine_thread.token, infer)

    @asynccontextmanager
    async def _open(self, model: str, version: int | None, request: Request) -> AsyncIterator[Read]:
        token = self._engine_thread.token

        async def start() -> Call:
            engine = await self._engine_thread.loaded()
            return engine.infer(engine.model(model, version), request)

        async def leave() -> None:
            call.__exit__()

        call = await run_in(token, start)
        try:
            yield partial(run_in, token, call.__anext__)
        finally:
            with trio.CancelScope(shield=True), suppress(trio.ClosedResourceError):
                await run_in(token, leave)


@contextmanager
def serve(repository: str | os.PathLike[str], *others: str | os.PathLike[str]) -> Iterator[Server]:
    """Load repositories, each instance in its own process, and open no port.

    Entering and leaving block, so do both outside Trio. Raises `RuntimeError` if a model does not
    load, and on leaving `AssertionError` for a broken invariant that no `check` has reported.
    """
    with open_engine_thread([Path(root) for root in (repository, *others)]) as engine_thread:
        yield Server(engine_thread)
    _assert_none(engine_thread.problems)


def server_fixture(
    repository: str | os.PathLike[str],
    *others: str | os.PathLike[str],
    scope: Literal["session", "package", "module", "class", "function"] = "session",
) -> Any:
    """A pytest fixture that gives a `Server`, under whatever name it is assigned to.

    A relative path starts at pytest's root directory.
    """
    import pytest  # Only this function needs it.

    @pytest.fixture(scope=scope)
    def fixture(pytestconfig: pytest.Config) -> Iterator[Server]:
        with serve(*(pytestconfig.rootpath / root for root in (repository, *others))) as server:
            yield server

    return fixture


def _assert_none(problems: list[str]) -> None:
    __tracebackhide__ = True
    if problems:
        raise AssertionError("\n".join(problems))
