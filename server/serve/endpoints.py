"""Which ports the settings ask for, and what is spoken on each."""

import logging
import ssl
from contextlib import ExitStack
from dataclasses import dataclass

from tercet.scheduler.engine import Engine
from tercet.server.extensions.access import Access
from tercet.server.extensions.headers import HeaderRules
from tercet.server.grpc.service import GrpcService
from tercet.server.grpc.transport.limits import Limits as GrpcLimits
from tercet.server.http.apps import metrics_app
from tercet.server.http.bodies import Bodies
from tercet.server.http.browsers import BrowserPolicy
from tercet.server.http.parser_pool import JsonParserPool
from tercet.server.http.service import AddRoutes, HttpService, inference_service
from tercet.server.net.descriptors import Descriptors
from tercet.server.net.port import Port, Service
from tercet.server.net.tls import load_context
from tercet.server.settings.fields import Settings
from tercet.server.state import ServerState
from tercet.server.workers.frontend.listener import WorkerListener

log = logging.getLogger("tercet")

_MAX_METRICS_BODY = 64 << 10


@dataclass(frozen=True, slots=True)
class Endpoint:
    title: str
    flag: str
    scheme: str
    port: Port
    service: Service


def bind_endpoints(
    settings: Settings,
    engine: Engine,
    metadata: ServerState,
    ports: ExitStack,
    add_routes: AddRoutes | None = None,
) -> list[Endpoint]:
    descriptors = Descriptors(settings.max_connections)

    def port(flag: str, address: str, number: int, *, reuse: bool = False) -> Port:
        # A stream's own limit comes first, so that its reader is told, and counted, as slow.
        send_timeout = 2 * settings.slow_reader_timeout_secs
        limit = settings.max_connections
        return ports.enter_context(
            Port(
                flag,
                address,
                number,
                descriptors,
                max_connections=limit,
                send_timeout=send_timeout,
                patience=metadata.memory.responses.patience,
                reuse=reuse,
            )
        )

    def tls(protocol: str) -> ssl.SSLContext | None:
        if settings.tls_cert is None or settings.tls_key is None:
            return None
        return load_context(settings.tls_cert, settings.tls_key, protocol)

    endpoints, traced = [], metadata.tracing.enabled
    access = Access(settings.http_restricted_api)
    restricted = Access(settings.grpc_restricted_protocol, "triton-grpc-protocol-")
    origins, memory = settings.cors_origin, metadata.memory
    converters = ports.enter_context(JsonParserPool())
    if settings.allow_http:
        secure = tls("http/1.1")
        bound = port(
            "http", settings.http_address, settings.http_port, reuse=settings.reuse_http_port
        )
        http = inference_service(
            engine,
            metadata,
            HeaderRules(access, settings.http_header_forward_pattern, traced=traced),
            Bodies(settings.http_max_input_size, settings.http_max_json_size, memory, converters),
            BrowserPolicy(origins, settings.http_address, is_loopback=bound.is_loopback),
            allow_upload=settings.allow_model_upload,
            fast_lane=settings.http_fast_lane,
            tls=secure,
            add_routes=add_routes,
        )
        scheme = "https://" if secure else "http://"
        endpoints.append(Endpoint("HTTP", "http", scheme, bound, http))
    if settings.allow_grpc:
        limits = GrpcLimits(settings.grpc_max_message_size, settings.slow_reader_timeout_secs)
        rules = HeaderRules(restricted, settings.grpc_header_forward_pattern, traced=traced)
        grpc = GrpcService(engine, metadata, rules, limits, _grpc_tls(settings) or tls("h2"))
        bound = port(
            "grpc", settings.grpc_address, settings.grpc_port, reuse=settings.reuse_grpc_port
        )
        endpoints.append(Endpoint("gRPC", "grpc", "", bound, grpc))
    if settings.allow_metrics:
        bound = port("metrics", settings.metrics_address, settings.metrics_port)
        pages = HttpService(
            metrics_app(engine, access | restricted, cpu=settings.allow_cpu_metrics),
            Bodies(_MAX_METRICS_BODY, 0, memory, converters),
            BrowserPolicy(origins, settings.metrics_address, is_loopback=bound.is_loopback),
        )
        endpoints.append(Endpoint("metrics", "metrics", "http://", bound, pages))
    if settings.worker_port is not None:
        listener = WorkerListener(settings)
        bound = port("worker", settings.worker_address, settings.worker_port)
        endpoints.append(Endpoint("workers", "worker", "", bound, listener))
    return endpoints


def _grpc_tls(settings: Settings) -> ssl.SSLContext | None:
    if not (settings.grpc_use_ssl or settings.grpc_use_ssl_mutual):
        return None
    assert settings.grpc_server_cert is not None
    assert settings.grpc_server_key is not None
    authority = settings.grpc_root_cert if settings.grpc_use_ssl_mutual else None
    return load_context(settings.grpc_server_cert, settings.grpc_server_key, "h2", authority)


def announce(endpoints: list[Endpoint]) -> None:
    for endpoint in endpoints:
        reach = "open to the network"
        if endpoint.port.is_loopback:
            reach = f"loopback only; --{endpoint.flag}-address=0.0.0.0 opens it to the network"
        log.info("%s on %s%s (%s)", endpoint.title, endpoint.scheme, endpoint.port.address, reach)
    log.info("ready")
