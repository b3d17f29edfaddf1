"""Each way to reach the server, behind two methods: `infer` gives y, and `stream` each y."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import aiohttp
import numpy as np
import tritonclient.grpc.aio as grpc
import tritonclient.http.aio as http
from grpc.aio import AioRpcError
from tritonclient.utils import InferenceServerException

from tests.soak.ledger import Refusal, Wrong
from tests.support.grpc import probe
from tests.support.http import given

_CODES = {
    "400": "INVALID_ARGUMENT",
    "404": "NOT_FOUND",
    "500": "INTERNAL",
    "503": "UNAVAILABLE",
    "504": "DEADLINE_EXCEEDED",
}
_SEQUENCE_KEYS = ("sequence_id", "sequence_start", "sequence_end")
_NO_TIMEOUT = 1e6  # Each action has its own.


def _refusal(status, message):
    return Refusal(f"{_CODES.get(status, status).removeprefix('StatusCode.')}: {message}")


@contextmanager
def _refusals():
    try:
        yield
    except InferenceServerException as error:
        raise _refusal(error.status(), error.message()) from None
    except AioRpcError as error:  # Which Triton's client lets out of a stream.
        raise _refusal(str(error.code()), error.details()) from None


def _keywords(name, parameters):
    """Triton's clients take a sequence's parameters as keywords."""
    sequence = {key: value for key, value in parameters.items() if key in _SEQUENCE_KEYS}
    others = {key: value for key, value in parameters.items() if key not in _SEQUENCE_KEYS}
    return sequence | {"request_id": name, "parameters": others}


def _y(result, name, answered_id):
    if answered_id != name:
        raise Wrong(f"the answer has the id {answered_id!r}")
    return result.as_numpy("y")


class Http:
    def __init__(self, client, *, binary, **options):
        self._client, self._binary, self._options = client, binary, options

    async def infer(self, model, name, x, parameters):
        tensor = http.InferInput("x", list(x.shape), "FP32")
        tensor.set_data_from_numpy(x, binary_data=self._binary)
        outputs = [http.InferRequestedOutput("y", binary_data=self._binary)]
        with _refusals():
            result = await self._client.infer(
                model, [tensor], outputs=outputs, **_keywords(name, parameters), **self._options
            )
        return _y(result, name, result.get_response().get("id"))


class Events:
    """Server-sent events, which Triton's client does not read."""

    def __init__(self, session):
        self._session = session

    async def stream(self, model, name, x, parameters):
        tensor = given("x", x.ravel().tolist(), shape=x.shape)
        body = {"id": name, "inputs": [tensor], "parameters": parameters}
        async with self._session.post(f"/v2/models/{model}/infer_stream", json=body) as response:
            async for line in response.content:
                if not line.strip():
                    continue
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    status = "IN_STREAM" if response.ok else str(response.status)
                    raise _refusal(status, event["error"])
                [y] = event["outputs"]
                yield np.reshape(y["data"], y["shape"])


class Grpc:
    def __init__(self, client):
        self._client = client

    async def infer(self, model, name, x, parameters):
        request = probe(model, x=x) | _keywords(name, parameters)
        if "deadline_ms" in parameters:
            request["client_timeout"] = request["parameters"].pop("deadline_ms") / 1000
        with _refusals():
            result = await self._client.infer(**request)
        return _y(result, name, result.get_response().id)

    async def stream(self, model, name, x, parameters):
        async def requests():
            yield probe(model, x=x) | _keywords(name, parameters)

        responses = self._client.stream_infer(requests())
        try:
            with _refusals():
                async for result, error in responses:
                    if error:
                        raise _refusal("IN_STREAM", error.message())
                    yield _y(result, name, result.get_response().id)
        finally:
            responses.cancel()


class OneStream:
    """One gRPC stream for the whole run. Its requests, for one model, are answered in order."""

    def __init__(self, client):
        self._requests, self._answers = asyncio.Queue(), asyncio.Queue()
        self._responses = client.stream_infer(self._send())

    async def infer(self, model, name, x, parameters):
        self._answers.put_nowait(answer := asyncio.Future())
        self._requests.put_nowait(probe(model, x=x) | _keywords(name, parameters))
        result, error = await asyncio.shield(answer)
        if error:
            raise _refusal("IN_STREAM", error.message())
        return _y(result, name, result.get_response().id)

    async def _send(self):
        while True:
            yield await self._requests.get()

    async def receive(self):
        async for answer in self._responses:
            self._answers.get_nowait().set_result(answer)
        raise Wrong("the long-lived gRPC stream has ended")


class Clients:
    """The gRPC channel, one stream and one HTTP connection last, so what they leak adds up."""

    def __init__(self, ports, channel, lasting):
        self._address = f"127.0.0.1:{ports['http']}"
        self._tree = f"http://127.0.0.1:{ports['metrics']}/debug/tree"
        self.grpc = Grpc(channel)
        self.one_stream = OneStream(channel)
        self.one_connection = Http(lasting, binary=False)

    @asynccontextmanager
    async def pools(self):
        """The other HTTP connections last one round, so that the counts at rest are comparable."""
        async with AsyncExitStack() as stack:
            fast, slow = [await stack.enter_async_context(_pool(self._address)) for _ in range(2)]
            self._session = await stack.enter_async_context(
                aiohttp.ClientSession(
                    f"http://{self._address}", timeout=aiohttp.ClientTimeout(_NO_TIMEOUT)
                )
            )
            slow_path = {"query_params": {"path": "hypercorn"}}
            zipped = {f"{side}_compression_algorithm": "gzip" for side in ("request", "response")}
            self.unary = {
                "JSON": Http(fast, binary=False),
                "binary": Http(fast, binary=True),
                "gzip": Http(fast, binary=False, **zipped),
                "Hypercorn JSON": Http(slow, binary=False, **slow_path),
                "Hypercorn binary": Http(slow, binary=True, **slow_path),
                "gRPC": self.grpc,
            }
            self.streaming = {"events": Events(self._session), "gRPC": self.grpc}
            yield

    async def is_live(self, name):
        async with self._session.get(self._tree) as response:
            return any(request["id"] == name for request in (await response.json())["requests"])


def _pool(address, size=256):
    return http.InferenceServerClient(address, conn_limit=size, conn_timeout=_NO_TIMEOUT)


@asynccontextmanager
async def open_clients(ports):
    async with (
        grpc.InferenceServerClient(f"127.0.0.1:{ports['grpc']}") as channel,
        _pool(f"127.0.0.1:{ports['http']}", 1) as lasting,
        asyncio.TaskGroup() as group,
    ):
        clients = Clients(ports, channel, lasting)
        receiver = group.create_task(clients.one_stream.receive())
        yield clients
        receiver.cancel()
