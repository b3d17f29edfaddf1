"""Binds the ports that the settings ask for, and builds the service that each one speaks."""

import logging
import re
import ssl
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from tercet.scheduler.engine import Engine
from tercet.server.extensions.access import Access
from tercet.server.extensions.headers import HeaderRules
from tercet.server.grpc.service import GrpcService
from tercet.server.grpc.transport.limits import Limits as GrpcLimits
from tercet.server.http.apps import inference_app
from tercet.server.http.bodies import Bodies
from tercet.server.http.browsers import BrowserPolicy
from tercet.server.http.fast_path import FastPath
from tercet.server.http.inference import Inference
from tercet.server.http.monitoring import add_console, metrics_app
from tercet.server.http.parser_pool import JsonParserPool
from tercet.server.http.routes import App
from tercet.server.http.service import HttpService
from tercet.server.net.descriptors import Descriptors
from tercet.server.net.memory import LEAST_BUDGET, Memory, http_share
from tercet.server.net.port import Port, Service
from tercet.server.net.tls import load_context
from tercet.server.openai.completion_routes import add_completion_routes
from tercet.server.openai.completions import LocalCompleter
from tercet.server.openai.embeddings import add_embedding_route
from tercet.server.settings.fields import Settings
from tercet.server.settings.metrics_config import MetricsConfig
from tercet.server.state import ServerState
from tercet.server.workers.frontend.listener import WorkerListener

log = logging.getLogger("tercet")

AddRoutes = Callable[[App, Engine, ServerState], None]

_MAX_METRICS_BODY = 64 << 10


@dataclass(frozen=True, slots=True)
class Endpoint:
    title: str
    flag: str
    scheme: str
    port: Port
    service: Service
    has_console: bool = False


def memory_budgets(settings: Settings) -> Memory:
    limit = max(settings.max_request_bytes, LEAST_BUDGET)
    response_limit = min(limit, http_share(settings.http_max_input_size))
    return Memory(limit, response_limit, settings.slow_reader_timeout_secs)


def bind_endpoints(
    settings: Settings,
    engine: Engine,
    state: ServerState,
    ports: ExitStack,
    add_routes: AddRoutes | None = None,
) -> list[Endpoint]:
    """`add_routes` gives the HTTP port the `/v1` of `tercet llm`, in place of the usual one."""
    descriptors = Descriptors(settings.max_connections)

    def port(flag: str, address: str, number: int, reuse: bool = False) -> Port:
        bound = Port(
            flag,
            address,
            number,
            descriptors,
            max_connections=settings.max_connections,
            # A stream's own limit comes first, so that its reader is told, and counted, as slow.
            send_timeout=2 * settings.slow_reader_timeout_secs,
            timer=state.memory.responses.wait_for_reader,
            reuse=reuse,
        )
        return ports.enter_context(bound)

    def tls(protocol: str) -> ssl.SSLContext | None:
        if settings.tls_cert is None or settings.tls_key is None:
            return None
        return load_context(settings.tls_cert, settings.tls_key, protocol)

    endpoints, traced = [], state.tracing.opentelemetry
    http_access = Access(settings.http_restricted_api)
    grpc_access = Access(settings.grpc_restricted_protocol, "triton-grpc-protocol-")
    origins, memory = settings.cors_origin, state.memory
    parsers = ports.enter_context(JsonParserPool())
    if settings.allow_http:
        secure = tls("http/1.1")
        bound = port("http", settings.http_address, settings.http_port, settings.reuse_http_port)
        rules = HeaderRules(http_access, settings.http_header_forward_pattern, traced=traced)
        bodies = Bodies(settings.http_max_input_size, settings.http_max_json_size, memory, parsers)
        inference = Inference(engine, bodies, state.regions, rules)
        max_upload = bodies.max_json_size if settings.allow_model_upload else 0
        app = inference_app(engine, inference, state, http_access, max_upload)
        if add_routes is None:
            add_embedding_route(app, engine, bodies, rules)
            add_completion_routes(app, LocalCompleter(engine, parsers, rules), settings)
        else:
            add_routes(app, engine, state)
        fast_path = None
        if settings.http_fast_lane:
            fast_path = FastPath(inference, state, bodies, http_access)
        browsers = BrowserPolicy(origins, settings.http_address, is_loopback=bound.is_loopback)
        http = HttpService(app, bodies, browsers, fast_path, secure)
        scheme = "https://" if secure else "http://"
        endpoints.append(Endpoint("HTTP", "http", scheme, bound, http, has_console=True))
    if settings.allow_grpc:
        limits = GrpcLimits(settings.grpc_max_message_size, settings.slow_reader_timeout_secs)
        rules = HeaderRules(grpc_access, settings.grpc_header_forward_pattern, traced=traced)
        grpc = GrpcService(engine, state, rules, limits, _grpc_tls(settings) or tls("h2"))
        bound = port("grpc", settings.grpc_address, settings.grpc_port, settings.reuse_grpc_port)
        endpoints.append(Endpoint("gRPC", "grpc", "", bound, grpc))
    metrics_port = None
    if settings.allow_metrics:
        bound = metrics_port = port("metrics", settings.metrics_address, settings.metrics_port)
        access, config = http_access | grpc_access, MetricsConfig.parse(settings.metrics_config)
        pages = HttpService(
            metrics_app(engine, state, access, config, cpu=settings.allow_cpu_metrics),
            Bodies(_MAX_METRICS_BODY, 0, memory, parsers),
            BrowserPolicy(origins, settings.metrics_address, is_loopback=bound.is_loopback),
        )
        endpoints.append(Endpoint("metrics", "metrics", "http://", bound, pages, has_console=True))
    if settings.allow_http:
        add_console(app, engine, state, endpoints[0].port, metrics_port)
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
    if consoles := [endpoint for endpoint in endpoints if endpoint.has_console]:
        address = re.sub(r"^(0\.0\.0\.0|\[::\]):", "localhost:", consoles[-1].port.address)
        log.info("the console is at %s%s/", consoles[-1].scheme, address)
    log.info("ready")
