"""Which handler answers which path."""

from collections.abc import Callable
from functools import partial
from typing import Any

import trio
from tritonclient.grpc import service_pb2

from tercet.scheduler.engine import Engine
from tercet.server.grpc import health, inference, repository
from tercet.server.grpc.requests import parse_version
from tercet.server.grpc.rpc import Handler, Rpc
from tercet.server.grpc.status import RpcError, Status
from tercet.server.metadata import Metadata

_INFERENCE = "/inference.GRPCInferenceService/"
_HEALTH = "/grpc.health.v1.Health/"

Query = Callable[[Any], dict[str, Any]]  # From a request to the fields of its response.


def router(engine: Engine, metadata: Metadata, draining: trio.Event) -> Handler:
    handlers: dict[str, Handler] = {
        _INFERENCE + "ModelInfer": partial(inference.infer, engine),
        _INFERENCE + "ModelStreamInfer": partial(inference.infer_stream, engine),
        _INFERENCE + "RepositoryIndex": partial(repository.index, metadata),
        _INFERENCE + "RepositoryModelLoad": partial(repository.load, metadata),
        _INFERENCE + "RepositoryModelUnload": partial(repository.unload, metadata),
        _HEALTH + "Check": partial(health.check, metadata),
        _HEALTH + "Watch": partial(health.watch, metadata, draining),
    }
    for name, query in _queries(engine, metadata).items():
        handlers[_INFERENCE + name] = _unary(name, query)
    return lambda rpc: handlers.get(rpc.head.path, _unimplemented)(rpc)


def _queries(engine: Engine, metadata: Metadata) -> dict[str, Query]:
    def model(request: Any) -> tuple[str, int | None]:
        return request.name, parse_version(request.version)

    return {
        "ServerLive": lambda _: {"live": True},
        "ServerReady": lambda _: {"ready": metadata.is_ready()},
        "ServerMetadata": lambda _: metadata.server(),
        "ModelReady": lambda request: {"ready": metadata.is_model_ready(*model(request))},
        "ModelMetadata": lambda request: metadata.model(*model(request)),
        "ModelConfig": lambda request: {"config": engine.model(*model(request)).spec.config},
        "ModelStatistics": lambda request: metadata.statistics(
            request.name or None, parse_version(request.version)
        ),
    }


def _unary(name: str, query: Query) -> Handler:
    parse = getattr(service_pb2, f"{name}Request").FromString
    response_type = getattr(service_pb2, f"{name}Response")

    async def handler(rpc: Rpc) -> None:
        fields = query(await rpc.receive_one(parse))
        await rpc.send(response_type(**fields).SerializeToString())

    return handler


async def _unimplemented(rpc: Rpc) -> None:
    name = rpc.head.path.removeprefix(_INFERENCE)
    raise RpcError(Status.UNIMPLEMENTED, f"Tercet does not implement the method '{name}'")
