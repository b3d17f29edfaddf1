"""The server that a user's tests call: NumPy in and out, from any Trio run."""

import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import trio
from numpy.typing import ArrayLike

from tercet.model_repo.config.source import to_json
from tercet.scheduler.call import Call
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.tensors import Tensor
from tercet.server.tools.testing.backstage import Backstage, open_backstage
from tercet.server.tools.testing.portal import run_in
from tercet.server.tools.testing.strategies import Arrays

Parameters = Mapping[str, bool | int | float | str]


class Server:
    """Loaded models, behind the real engine. Get one from `serve` or `server_fixture`."""

    def __init__(self, backstage: Backstage) -> None:
        self._backstage = backstage

    def config(self, model: str, *, version: int | None = None) -> dict[str, Any]:
        """The model's complete config, as `GET /v2/models/NAME/config` gives it."""
        # The models do not change once loaded, so this thread may read them.
        return to_json(self._backstage.engine.model(model, version).spec.config)

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, ArrayLike],
        *,
        version: int | None = None,
        parameters: Parameters | None = None,
    ) -> Arrays:
        """The model's outputs, or `InferenceError`. To cancel this call cancels the request."""
        request = _request(inputs, parameters)

        async def infer() -> Response:
            engine = await self._backstage.loaded()
            found = engine.model(model, version)
            if found.spec.decoupled:
                message = f"model '{model}' is decoupled: read it with `stream`"
                raise InferenceError(message, Code.UNSUPPORTED)
            with engine.infer(found, request) as call:
                return await anext(call)

        return _arrays(await run_in(self._backstage.token, infer))

    @asynccontextmanager
    async def stream(
        self,
        model: str,
        inputs: Mapping[str, ArrayLike],
        *,
        version: int | None = None,
        parameters: Parameters | None = None,
    ) -> AsyncIterator[AsyncIterator[Arrays]]:
        """Gives any model's responses to `async for`. Leaving the block cancels the request."""
        request, token = _request(inputs, parameters), self._backstage.token

        async def start() -> Call:
            engine = await self._backstage.loaded()
            return engine.infer(engine.model(model, version), request)

        async def leave() -> None:
            call.__exit__()

        call = await run_in(token, start)
        try:
            yield _Responses(token, call)
        finally:
            with trio.CancelScope(shield=True), suppress(trio.ClosedResourceError):
                await run_in(token, leave)

    async def check(self, *, within: float = 5) -> None:
        """Assert that every request is released `within` seconds, and no invariant has broken.

        If work is still alive then, the models are loaded afresh before this raises.
        """
        __tracebackhide__ = True
        _assert_none(await run_in(self._backstage.token, partial(self._backstage.check, within)))


class _Responses:
    def __init__(self, token: trio.lowlevel.TrioToken, call: Call) -> None:
        self._token = token
        self._call = call
        self._reading = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Arrays:
        if self._reading:
            raise trio.BusyResourceError("another task is reading this stream")
        self._reading = True
        try:
            while (response := await run_in(self._token, self._call.__anext__)).empty:
                pass
        finally:
            self._reading = False
        return _arrays(response)


@contextmanager
def serve(repository: str | os.PathLike[str], *others: str | os.PathLike[str]) -> Iterator[Server]:
    """Load repositories, each instance in its own process, and open no port.

    Entering and leaving block, so do both outside Trio. Raises `RuntimeError` if a model does not
    load, and on leaving `AssertionError` for a broken invariant that no `check` has reported.
    """
    with open_backstage([Path(root) for root in (repository, *others)]) as backstage:
        yield Server(backstage)
    _assert_none(backstage.problems)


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


def _request(inputs: Mapping[str, ArrayLike], parameters: Parameters | None) -> Request:
    for name, value in (parameters or {}).items():
        if type(name) is not str or type(value) not in (bool, int, float, str):
            raise TypeError(f"parameter {name!r} must be a bool, int, float or str; got {value!r}")
        if type(value) is int and not -(2**63) <= value < 2**64:
            raise InferenceError(f"parameter '{name}' does not fit in 64 bits")
        f"{name}{value}".encode()  # Half a surrogate pair fails here, not on the way to the host.
    tensors = [Tensor.from_numpy(name, np.asarray(array)) for name, array in inputs.items()]
    return Request(tensors, parameters=dict(parameters or {}))


def _arrays(response: Response) -> Arrays:
    response.raise_error()
    return {tensor.name: tensor.to_numpy() for tensor in response.outputs or ()}


def _assert_none(problems: list[str]) -> None:
    __tracebackhide__ = True
    if problems:
        raise AssertionError("\n".join(problems))
