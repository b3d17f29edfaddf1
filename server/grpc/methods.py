"""Routes each gRPC method to its handler, once its caller has passed the access rules."""

from collections.abc import Awaitable, Callable
from functools import partial
from time import perf_counter
from typing import Any

import trio
from tritonclient.grpc import service_pb2

from tercet.scheduler.engine import Engine
from tercet.server.extensions.headers import HeaderRules
from tercet.server.grpc import control, health
from tercet.server.grpc.inference import Inference
from tercet.server.grpc.requests import parse_version
from tercet.server.grpc.transport.rpc import Handler, Rpc
from tercet.server.grpc.transport.status import RpcError, Status
from tercet.server.settings.restricted_apis import Api
from tercet.server.state import ServerState

_INFERENCE = "/inference.GRPCInferenceService/"
_HEALTH = "/grpc.health.v1.Health/"

Query = Callable[[Any], dict[str, Any] | None]  # It maps a request to its response's fields.


def router(engine: Engine, state: ServerState, rules: HeaderRules, draining: trio.Event) -> Handler:
    inference = Inference(engine, state.regions, rules)
    methods: dict[str, tuple[Api, Handler]] = {
        "ModelInfer": (Api.INFERENCE, inference.infer),
        "ModelStreamInfer": (Api.INFERENCE, inference.infer_stream),
        "RepositoryIndex": (Api.MODEL_REPOSITORY, partial(control.index, state)),
        "RepositoryModelLoad": (Api.MODEL_REPOSITORY, partial(control.load, state)),
        "RepositoryModelUnload": (Api.MODEL_REPOSITORY, partial(control.unload, state)),
    }
    for api, queries in _queries(engine, state).items():
        methods |= {name: (api, _unary(name, query)) for name, query in queries.items()}
    paths = {_INFERENCE + name: method for name, method in methods.items()}
    paths[_HEALTH + "Check"] = Api.HEALTH, partial(health.check, state)
    paths[_HEALTH + "Watch"] = Api.HEALTH, health.Watchers(state, draining).watch

    def route(rpc: Rpc) -> Awaitable[None]:
        if rpc.head.path not in paths:
            name = rpc.head.path.removeprefix(_INFERENCE)
            raise RpcError(Status.UNIMPLEMENTED, f"Tercet does not implement the method '{name}'")
        api, handler = paths[rpc.head.path]
        if key := rules.access.missing(api, rpc.head.metadata):
            message = f"This protocol is restricted, expecting header '{key}'"
            raise RpcError(Status.UNAVAILABLE, message)
        return handler(rpc)

    return route


def _queries(engine: Engine, state: ServerState) -> dict[Api, dict[str, Query]]:
    def model(request: Any) -> tuple[str, int | None]:
        return request.name, parse_version(request.version)

    return {
        Api.HEALTH: {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: {"ready": state.is_ready()},
            "ModelReady": lambda request: {"ready": state.is_model_ready(*model(request))},
        },
        Api.METADATA: {
            "ServerMetadata": lambda _: state.server(),
            "ModelMetadata": lambda request: state.model(*model(request)),
        },
        Api.MODEL_CONFIG: {
            "ModelConfig": lambda request: {"config": engine.model(*model(request)).spec.config},
        },
        Api.STATISTICS: {
            "ModelStatistics": lambda request: state.statistics(
                request.name or None, parse_version(request.version)
            ),
        },
        Api.LOGGING: {"LogSettings": control.log_settings},
        Api.TRACE: {"TraceSetting": partial(control.trace_settings, state)},
        Api.SHARED_MEMORY: {
            "SystemSharedMemoryStatus": partial(control.region_status, state.regions),
            "SystemSharedMemoryRegister": lambda request: state.regions.register(
                request.name, request.key, request.offset, request.byte_size
            ),
            "SystemSharedMemoryUnregister": lambda request: state.regions.unregister(request.name),
            # Clients clear both kinds of region when they start, whichever they use.
            "CudaSharedMemoryStatus": lambda _: {},
            "CudaSharedMemoryUnregister": lambda _: {},
        },
    }


def _unary(name: str, query: Query) -> Handler:
    parse = getattr(service_pb2, f"{name}Request").FromString
    response_type = getattr(service_pb2, f"{name}Response")

    async def handler(rpc: Rpc) -> None:
        request, start = await rpc.receive_one(parse), perf_counter()
        try:
            response = response_type(**query(request) or {}).SerializeToString()
        finally:
            rpc.stream.quota.time.spend(perf_counter() - start)
        del request
        await rpc.send(response)

    return handler
