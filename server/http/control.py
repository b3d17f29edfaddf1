"""The routes that manage the server: its repository, logs, traces and shared memory."""

from typing import Any, TypeVar

import msgspec
from quart import Response
from quart_trio import QuartTrio

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.tensors import Data, joined
from tercet.server.extensions.log_settings import update_logging
from tercet.server.http.middleware import Exchange
from tercet.server.http.replies import HttpError, Reply
from tercet.server.http.views import current_exchange, json_response, part_of, plain_response
from tercet.server.net.offload import convert, offload
from tercet.server.settings.restricted_apis import Api
from tercet.server.state import ServerState

T = TypeVar("T")

MAX_BODY = 256 << 10  # Parsing holds the GIL.
_MAX_LOAD = 8 << 20  # It has room for the longest config, with escapes.


class _Index(msgspec.Struct):
    ready: bool = False


class _Order(msgspec.Struct):
    parameters: dict[str, Any] = {}


class _Region(msgspec.Struct):
    key: str
    byte_size: int
    offset: int = 0


def _parse(body: Data, kind: type[T]) -> T:
    """The body may be empty."""
    try:
        return msgspec.json.decode(str(body, "utf-8-sig").strip() or "{}", type=kind)
    except (ValueError, RecursionError) as error:
        raise InferenceError(f"failed to parse the request JSON buffer: {error}") from None


def _parse_load(body: Data) -> tuple[dict[str, Any], dict[str, Data]]:
    """Its parameters, and the files among them. Only those and the config may be large."""
    parameters, files = _parse(body, _Order).parameters, dict[str, Data]()
    for name, value in parameters.items():
        if name.startswith("file:") and isinstance(value, str):
            try:
                files[name] = msgspec.convert("".join(value.split()), bytes)  # Base64.
            except ValueError as error:
                raise InferenceError(f"failed to parse the request JSON buffer: {error}") from None
            parameters[name] = ""
    config = parameters.get("config")
    others = parameters | {"config": ""} if isinstance(config, str) else parameters
    if len(msgspec.json.encode(others)) > MAX_BODY or len(str(config)) > _MAX_LOAD:
        raise _too_large(f"{MAX_BODY} bytes, apart from files and {_MAX_LOAD} for a config")
    return parameters, files


def _too_large(limit: str) -> HttpError:
    return HttpError(f"the request's JSON is over the limit of {limit}", 413)


def add_control_routes(app: QuartTrio, metadata: ServerState, max_upload: int) -> None:
    """`max_upload` bounds a load request that brings files. It is 0 where none may."""

    async def receive(limit: int, note: str = "") -> Exchange:
        sent = current_exchange()
        await sent.bodies.decompress(sent, limit)
        if len(sent.body) > limit:
            raise _too_large(f"{limit} bytes{note}")
        return sent

    async def read(kind: type[T]) -> T:
        body = (await receive(MAX_BODY)).body
        return await convert(len(body), _parse, body, kind)

    def done() -> Response:
        return plain_response(Reply(200))

    @app.post("/v2/repository/index")
    @part_of(Api.MODEL_REPOSITORY)
    async def index() -> Response:
        return json_response(await metadata.control.index(ready=(await read(_Index)).ready))

    @app.post("/v2/repository/models/<path:name>/load")
    @part_of(Api.MODEL_REPOSITORY)
    async def load(name: str) -> Response:
        flag = "--http-max-json-size" if max_upload else "files need --allow-model-upload"
        sent = await receive(max_upload or _MAX_LOAD, f" ({flag})")
        parameters, files = await sent.bodies.parse(sent, len(sent.body), _parse_load, sent.body)
        sent.body = b""
        for file in list(files):
            parameters[file] = await offload(len(files[file]), joined, [files.pop(file)])
        await metadata.control.load(name, parameters)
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
