"""The model repository's methods."""

from typing import Any

from tritonclient.grpc import service_pb2 as messages

from tercet.scheduler.errors import Code, InferenceError
from tercet.server.grpc.rpc import Rpc
from tercet.server.metadata import Metadata


async def index(metadata: Metadata, rpc: Rpc) -> None:
    request = await _receive(rpc, messages.RepositoryIndexRequest)
    rows = await metadata.control.index(ready=request.ready)
    await rpc.send(messages.RepositoryIndexResponse(models=rows).SerializeToString())


async def load(metadata: Metadata, rpc: Rpc) -> None:
    request = await _receive(rpc, messages.RepositoryModelLoadRequest)
    await metadata.control.load(request.model_name, _parameters(request))
    await rpc.send(b"")


async def unload(metadata: Metadata, rpc: Rpc) -> None:
    request = await _receive(rpc, messages.RepositoryModelUnloadRequest)
    metadata.control.unload(request.model_name, _parameters(request))
    await rpc.send(b"")


async def _receive(rpc: Rpc, kind: Any) -> Any:
    request = await rpc.receive_one(kind.FromString)
    if request.repository_name:
        raise InferenceError("'repository_name' specification is not supported", Code.UNSUPPORTED)
    return request


def _parameters(request: Any) -> dict[str, object]:
    return {
        name: getattr(parameter, parameter.WhichOneof("parameter_choice") or "string_param")
        for name, parameter in request.parameters.items()
    }
