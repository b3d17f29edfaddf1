"""The routes that manage the server: its repository, logs, traces and shared memory."""

from typing import Any, TypeVar

import msgspec
from quart import Response
from quart_trio import QuartTrio

from tercet.scheduler.errors import Code, InferenceError
from tercet.server.extensions.access import Api
from tercet.server.extensions.log_settings import update_logging
from tercet.server.http.bodies import LONG_JSON, Bodies
from tercet.server.http.replies import Reply
from tercet.server.http.views import current_exchange, json_response, part_of, plain_response
from tercet.server.metadata import Metadata
from tercet.server.offload import offload

T = TypeVar("T")


class _Index(msgspec.Struct):
    ready: bool = False


class _Order(msgspec.Struct):
    parameters: dict[str, Any] = {}

    def __post_init__(self) -> None:
        for name, value in self.parameters.items():
            if name.startswith("file:") and isinstance(value, str):
                self.parameters[name] = msgspec.convert("".join(value.split()), bytes)  # Base64.


class _Region(msgspec.Struct):
    key: str
    byte_size: int
    offset: int = 0


def add_control_routes(app: QuartTrio, metadata: Metadata, bodies: Bodies) -> None:
    async def read(kind: type[T]) -> T:
        """The body may be empty."""
        sent = current_exchange()
        encoding = sent.headers.get(b"content-encoding")

        def parse() -> T:
            text = bodies.decoded(sent.body, encoding) if encoding else sent.body
            if len(text) > bodies.max_json_size:
                limit = f"{bodies.max_json_size} bytes (--http-max-json-size)"
                raise InferenceError(f"the request's JSON is over the limit of {limit}")
            try:
                return msgspec.json.decode(text.decode("utf-8-sig").strip() or "{}", type=kind)
            except (ValueError, RecursionError) as error:
                raise InferenceError(f"failed to parse the request JSON buffer: {error}") from None

        return await offload(bool(encoding) or len(sent.body) > LONG_JSON, parse)

    def done() -> Response:
        return plain_response(Reply(200))

    @app.post("/v2/repository/index")
    @part_of(Api.MODEL_REPOSITORY)
    async def index() -> Response:
        return json_response(await metadata.control.index(ready=(await read(_Index)).ready))

    @app.post("/v2/repository/models/<path:name>/load")
    @part_of(Api.MODEL_REPOSITORY)
    async def load(name: str) -> Response:
        await metadata.control.load(name, (await read(_Order)).parameters)
        return done()

    @app.post("/v2/repository/models/<path:name>/unload")
    @part_of(Api.MODEL_REPOSITORY)
    async def unload(name: str) -> Response:
        metadata.control.unload(name, (await read(_Order)).parameters)
        return done()

    @app.get("/v2/logging")
    @part_of(Api.LOGGING)
    async def log_settings() -> Response:
        return json_response(update_logging({}))

    @app.post("/v2/logging")
    @part_of(Api.LOGGING)
    async def change_log_settings() -> Response:
        return json_response(update_logging(await read(dict[str, Any])))

    @app.get("/v2/trace/setting")
    @app.get("/v2/models/<name>/trace/setting")
    @part_of(Api.TRACE)
    async def trace_settings(name: str = "") -> Response:
        return json_response(metadata.update_tracing(name, {}))

    @app.post("/v2/trace/setting")
    @app.post("/v2/models/<name>/trace/setting")
    @part_of(Api.TRACE)
    async def change_trace_settings(name: str = "") -> Response:
        return json_response(metadata.update_tracing(name, await read(dict[str, Any])))

    @app.get("/v2/systemsharedmemory/status")
    @app.get("/v2/systemsharedmemory/region/<region>/status")
    @part_of(Api.SHARED_MEMORY)
    async def region_status(region: str = "") -> Response:
        return json_response(metadata.regions.status(region))

    @app.post("/v2/systemsharedmemory/region/<region>/register")
    @part_of(Api.SHARED_MEMORY)
    async def register_region(region: str) -> Response:
        asked = await read(_Region)
        metadata.regions.register(region, asked.key, asked.offset, asked.byte_size)
        return done()

    @app.post("/v2/systemsharedmemory/unregister")
    @app.post("/v2/systemsharedmemory/region/<region>/unregister")
    @part_of(Api.SHARED_MEMORY)
    async def unregister_region(region: str = "") -> Response:
        metadata.regions.unregister(region)
        return done()

    # Clients clear both kinds of region when they start, whichever they use.
    @app.get("/v2/cudasharedmemory/status")
    @part_of(Api.SHARED_MEMORY)
    async def no_cuda_regions() -> Response:
        return json_response([])

    @app.post("/v2/cudasharedmemory/unregister")
    @app.post("/v2/cudasharedmemory/region/<region>/unregister")
    @part_of(Api.SHARED_MEMORY)
    async def unregister_cuda_region(region: str = "") -> Response:
        return done()

    @app.get("/v2/cudasharedmemory/region/<region>/status")
    @app.post("/v2/cudasharedmemory/region/<region>/register")
    @part_of(Api.SHARED_MEMORY)
    async def cuda_region(region: str) -> Response:
        raise InferenceError("CUDA shared memory is not supported", Code.UNSUPPORTED)
