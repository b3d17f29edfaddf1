"""The routes that manage the server: its repository, logs, traces and shared memory."""

from functools import partial
from typing import Annotated, Any, TypeVar

import msgspec

from tercet.model_repo.logging.logs import LogSettings
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.tensors import Data, joined
from tercet.server.extensions.log_settings import update_logging
from tercet.server.http.middleware import Exchange
from tercet.server.http.replies import HttpError
from tercet.server.http.routes import App, Routes
from tercet.server.http.schemas import LOAD_PARAMETERS, UNLOAD_PARAMETERS, array, ref
from tercet.server.http.views import current_exchange
from tercet.server.net.offload import convert, offload
from tercet.server.settings.restricted_apis import Api
from tercet.server.state import ServerState

T = TypeVar("T")

MAX_BODY = 256 << 10  # A body is small, since parsing it holds the GIL.
_MAX_LOAD = 8 << 20  # This fits the longest config, with escapes.


class Index(msgspec.Struct):
    ready: Annotated[bool, msgspec.Meta(description="List only those that are ready")] = False


class Load(msgspec.Struct):
    parameters: Annotated[dict[str, Any], msgspec.Meta(extra_json_schema=LOAD_PARAMETERS)] = {}


class Unload(msgspec.Struct):
    parameters: Annotated[dict[str, Any], msgspec.Meta(extra_json_schema=UNLOAD_PARAMETERS)] = {}


class Register(msgspec.Struct):
    key: Annotated[str, msgspec.Meta(description="A name in /dev/shm")]
    byte_size: int
    offset: int = 0


async def _receive(limit: int, note: str = "") -> Exchange:
    sent = current_exchange()
    await sent.bodies.decompress(sent, limit)
    if len(sent.body) > limit:
        raise _too_large(f"{limit} bytes{note}")
    return sent


async def _read(kind: type[T]) -> T:
    body = (await _receive(MAX_BODY)).body
    return await convert(len(body), _parse, body, kind)


def _parse(body: Data, kind: type[T]) -> T:
    """Parse a body. An empty one counts as an empty object."""
    try:
        return msgspec.json.decode(str(body, "utf-8-sig").strip() or "{}", type=kind)
    except (ValueError, RecursionError) as error:
        raise InferenceError(f"failed to parse the request JSON buffer: {error}") from None


def _parse_load(body: Data) -> tuple[dict[str, Any], dict[str, Data]]:
    """Return the parameters, and the files among them. Only files and the config may be large."""
    parameters, files = _parse(body, Load).parameters, dict[str, Data]()
    for name, value in parameters.items():
        if name.startswith("file:") and isinstance(value, str):
            try:
                files[name] = msgspec.convert("".join(value.split()), bytes)  # This decodes base64.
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


def add_control_routes(app: App, state: ServerState, max_upload: int) -> None:
    """`max_upload` bounds a load request that brings files. It is 0 where none may."""
    _add_repository_routes(app, state, max_upload)
    _add_settings_routes(app, state)
    _add_shared_memory_routes(app, state)


def _add_repository_routes(app: App, state: ServerState, max_upload: int) -> None:
    post = partial(Routes(app, "Repository", Api.MODEL_REPOSITORY).post, body_is_optional=True)

    @post("/v2/repository/index", "Each model's state", body=Index, reply=array(ref("ModelState")))
    async def index() -> object:
        return await state.control.index(ready=(await _read(Index)).ready)

    @post("/v2/repository/models/<path:name>/load", "Load or reload, in explicit mode", body=Load)
    async def load(name: str) -> None:
        flag = "--http-max-json-size" if max_upload else "files need --allow-model-upload"
        sent = await _receive(max_upload or _MAX_LOAD, f" ({flag})")
        parameters, files = await sent.bodies.parse(sent, len(sent.body), _parse_load, sent.body)
        sent.body = b""
        for file in list(files):
            parameters[file] = await offload(len(files[file]), joined, [files.pop(file)])
        await state.control.load(name, parameters)

    @post("/v2/repository/models/<path:name>/unload", "Unload, in explicit mode", body=Unload)
    async def unload(name: str) -> None:
        state.control.unload(name, (await _read(Unload)).parameters)


def _add_settings_routes(app: App, state: ServerState) -> None:
    logs, traces = Routes(app, "Settings", Api.LOGGING), Routes(app, "Settings", Api.TRACE)
    post_logs = partial(logs.post, body=LogSettings, body_is_optional=True)
    get_traces = partial(traces.get, reply=ref("TraceSettings"))
    post_traces = partial(
        traces.post, body=ref("TraceChanges"), body_is_optional=True, reply=ref("TraceSettings")
    )

    @logs.get("/v2/logging", "What is logged", reply=LogSettings)
    async def log_settings() -> object:
        return update_logging({})

    @post_logs("/v2/logging", "Change any log setting but log_file", reply=LogSettings)
    async def set_logging() -> object:
        return update_logging(await _read(dict[str, Any]))

    @get_traces("/v2/trace/setting", "Which requests are traced")
    @get_traces("/v2/models/<name>/trace/setting", "For one model", name="model_trace_settings")
    async def trace_settings(name: str = "") -> object:
        return state.update_tracing(name, {})

    @post_traces("/v2/trace/setting", "Change which requests are traced")
    @post_traces("/v2/models/<name>/trace/setting", "For one model", name="set_model_tracing")
    async def set_tracing(name: str = "") -> object:
        return state.update_tracing(name, await _read(dict[str, Any]))


def _add_shared_memory_routes(app: App, state: ServerState) -> None:
    routes = Routes(app, "Shared memory", Api.SHARED_MEMORY)
    get, post, listed = routes.get, routes.post, array(ref("Region"))
    system, cuda, one = "/v2/systemsharedmemory", "/v2/cudasharedmemory", "/region/<region>"

    @get(f"{system}/status", "The registered regions", reply=listed)
    @get(f"{system}{one}/status", "One registered region", reply=listed, name="region")
    async def regions(region: str = "") -> object:
        return state.regions.status(region)

    @post(f"{system}{one}/register", "Needs --allow-client-shm", body=Register)
    async def register_region(region: str) -> None:
        given = await _read(Register)
        state.regions.register(region, given.key, given.offset, given.byte_size)

    @post(f"{system}/unregister", "Forget every region", name="unregister_regions")
    @post(f"{system}{one}/unregister", "Forget one region")
    async def unregister_region(region: str = "") -> None:
        state.regions.unregister(region)

    # Clients clear both kinds of region when they start, whichever they use.
    @get(f"{cuda}/status", "Always empty", reply=listed)
    async def cuda_regions() -> object:
        return []

    @post(f"{cuda}/unregister", "Does nothing", name="unregister_cuda_regions")
    @post(f"{cuda}{one}/unregister", "Does nothing")
    async def unregister_cuda_region(region: str = "") -> None:
        pass

    @get(f"{cuda}{one}/status", "Answers 501", always_fails=True)
    @post(f"{cuda}{one}/register", "Answers 501", always_fails=True, name="register_cuda_region")
    async def cuda_region(region: str) -> None:
        raise InferenceError("CUDA shared memory is not supported", Code.UNSUPPORTED)
