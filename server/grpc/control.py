"""The methods that manage the server: its repository, logs, traces and shared memory."""

from typing import Any

from tritonclient.grpc import service_pb2 as messages

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.tensors import Data
from tercet.server.extensions.log_settings import update_logging
from tercet.server.extensions.shared_memory import Regions
from tercet.server.grpc.transport.limits import MAX_DESCRIPTION, MAX_FIELDS
from tercet.server.grpc.transport.rpc import Rpc
from tercet.server.grpc.wire import Splitter
from tercet.server.state import ServerState

_FILE = messages.ModelRepositoryParameter.DESCRIPTOR.fields_by_name["bytes_param"]


async def index(state: ServerState, rpc: Rpc) -> None:
    request = _checked(await rpc.receive_one(messages.RepositoryIndexRequest.FromString))
    rows = await state.control.index(ready=request.ready)
    await rpc.send(messages.RepositoryIndexResponse(models=rows).SerializeToString())


async def load(state: ServerState, rpc: Rpc) -> None:
    name, parameters = await rpc.receive_one(lambda _: None, _parse_load)
    await state.control.load(name, parameters)
    await rpc.send(b"")


async def unload(state: ServerState, rpc: Rpc) -> None:
    request = _checked(await rpc.receive_one(messages.RepositoryModelUnloadRequest.FromString))
    state.control.unload(request.model_name, _values(request.parameters))
    await rpc.send(b"")


def log_settings(request: Any) -> dict[str, Any]:
    kinds = {bool: "bool_param", int: "uint32_param", str: "string_param"}
    settings = update_logging(_values(request.settings))
    return {"settings": {name: {kinds[type(value)]: value} for name, value in settings.items()}}


def trace_settings(state: ServerState, request: Any) -> dict[str, Any]:
    changes: dict[str, object] = {}
    for name, setting in request.settings.items():
        values = list(setting.value)
        changes[name] = values[0] if len(values) == 1 and name != "trace_level" else values or None
    settings = state.update_tracing(request.model_name, changes)
    lists = {name: [v] if isinstance(v, str) else v for name, v in settings.items()}
    return {"settings": {name: {"value": values} for name, values in lists.items()}}


def region_status(regions: Regions, request: Any) -> dict[str, Any]:
    return {"regions": {region["name"]: region for region in regions.status(request.name)}}


def _parse_load(payload: Data) -> tuple[str, dict[str, object]]:
    splitter = Splitter([_FILE], MAX_FIELDS, MAX_DESCRIPTION)
    request = _checked(splitter.parse(messages.RepositoryModelLoadRequest, payload))
    return request.model_name, {
        name: splitter.views[value] if isinstance(value, bytes) else value
        for name, value in _values(request.parameters).items()
    }


def _checked(request: Any) -> Any:
    if request.repository_name:
        raise InferenceError("'repository_name' specification is not supported", Code.UNSUPPORTED)
    return request


def _values(parameters: Any) -> dict[str, object]:
    return {
        name: getattr(parameter, parameter.WhichOneof("parameter_choice") or "string_param")
        for name, parameter in parameters.items()
    }
