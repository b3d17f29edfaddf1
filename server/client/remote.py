"""The client of a server at a URL. A cancel closes the call's connection."""

import math
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any
from urllib.parse import SplitResult

import numpy as np
import trio

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.tensors import DATATYPES, ITEM_SIZES, Tensor, dtype_of, unpack_strings
from tercet.server.client import http_bodies
from tercet.server.client.answers import Answer, Broken, Malformed, Output, Refused
from tercet.server.client.base import Client, Read
from tercet.server.client.http_bodies import model_path
from tercet.server.client.http_pool import Exchange, Pool
from tercet.server.http import json_values
from tercet.server.net.addresses import parse_url

_CODES = {
    404: Code.NOT_FOUND,
    500: Code.INTERNAL,
    501: Code.UNSUPPORTED,
    502: Code.UNAVAILABLE,
    503: Code.UNAVAILABLE,
    504: Code.DEADLINE_EXCEEDED,
}


@asynccontextmanager
async def connect(
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    ssl_context: ssl.SSLContext | None = None,
) -> AsyncIterator["RemoteClient"]:
    """Open a client of the KServe v2 server at an http or https URL. Each call connects."""
    parsed = parse_url(url)
    async with Pool(parsed, headers or {}, ssl_context) as pool:
        yield RemoteClient(parsed, pool)


class RemoteClient(Client):
    def __init__(self, url: SplitResult, pool: Pool) -> None:
        self._url = url
        self._pool = pool

    async def metadata(self, model: str, *, version: int | None = None) -> dict[str, Any]:
        return await self._get(model_path(model, version))

    async def config(self, model: str, *, version: int | None = None) -> dict[str, Any]:
        return await self._get(f"{model_path(model, version)}/config")

    async def _get(self, path: str) -> dict[str, Any]:
        with _translate_errors(self._url):
            async with self._pool.exchange() as exchange:
                await exchange.send(path)
                return http_bodies.parse(await http_bodies.read_success(exchange))

    async def _infer(self, model: str, version: int | None, request: Request) -> Response:
        body, headers = http_bodies.encode(request, binary_inputs=True, binary_outputs=True)
        with _translate_errors(self._url):
            async with self._pool.exchange() as exchange:
                await exchange.send(f"{model_path(model, version)}/infer", body, *headers)
                return _response(await http_bodies.read_answer(exchange))

    @asynccontextmanager
    async def _open(self, model: str, version: int | None, request: Request) -> AsyncIterator[Read]:
        body, headers = http_bodies.encode(request, binary_inputs=True, binary_outputs=False)
        with _translate_errors(self._url):
            async with self._pool.exchange() as exchange:
                await exchange.send(f"{model_path(model, version)}/infer_stream", body, *headers)
                yield _Stream(self._url, exchange).read


class _Stream:
    """A stream of responses. It continues after an error event, and ends at any other error."""

    def __init__(self, url: SplitResult, exchange: Exchange) -> None:
        self._url = url
        self._exchange = exchange
        self._events = http_bodies.Events(exchange)
        self._has_begun = False
        self._has_failed = False

    async def read(self) -> Response:
        if self._has_failed:
            await trio.lowlevel.checkpoint()
            raise StopAsyncIteration
        with _translate_errors(self._url):
            try:
                return await self._read()
            except (Broken, Malformed):
                self._has_failed = True
                raise

    async def _read(self) -> Response:
        exchange = self._exchange
        await exchange.read_head()
        if not exchange.headers.get(b"content-type", b"").startswith(b"text/event-stream"):
            body = await exchange.read_all()
            self._has_failed = True
            raise http_bodies.refusal(exchange, body)
        try:
            event = await self._events.next()
        except Refused as error:
            # The first response decides the status, so only its error has a code.
            error.status = None if self._has_begun else exchange.status
            self._has_begun = True
            raise
        self._has_begun = True
        if event is None:
            raise StopAsyncIteration
        return _response(http_bodies.decode(event))


def _response(answer: Answer) -> Response:
    return Response([_tensor(output) for output in answer.outputs])


def _tensor(output: Output) -> Tensor:
    name, datatype, shape, data = output.name, output.datatype, output.shape, output.data
    if datatype not in DATATYPES or shape is None:
        raise Malformed(f"output {name!r} has the unknown data type {datatype!r}")
    try:
        if isinstance(data, list) and datatype == "BYTES":
            data = json_values.pack(data, datatype)
        elif isinstance(data, list):
            data = np.array(data, dtype_of(datatype)).tobytes()
        if datatype == "BYTES":
            fills = sum(1 for _ in unpack_strings(data)) == math.prod(shape)
        else:
            fills = len(data) == math.prod(shape) * ITEM_SIZES[datatype]
    except (OverflowError, TypeError, ValueError) as error:
        raise Malformed(f"output {name!r}: {error}") from None
    if not fills:
        raise Malformed(f"the data of output {name!r} is not of the shape {list(shape)}")
    return Tensor(name, datatype, shape, data)


@contextmanager
def _translate_errors(url: SplitResult) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        status = error.status or 0
        code = _CODES.get(status, Code.INVALID_ARG if 400 <= status < 500 else Code.UNKNOWN)
        raise InferenceError(error.message or str(error), code) from None
    except Broken as error:
        raise InferenceError(f"no answer from {url.geturl()}: {error}", Code.UNAVAILABLE) from None
    except Malformed as error:
        message = f"the answer from {url.geturl()} is not KServe v2 over HTTP: {error}"
        raise InferenceError(message, Code.UNKNOWN) from None
