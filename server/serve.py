"""The server's life: bind, load, serve, drain, stop."""

import gc
import logging
import resource
import signal
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

import trio

from tercet.model_repo.repository import open_repository
from tercet.scheduler.engine import Engine, open_engine
from tercet.scheduler.policies import AdaptiveOrder
from tercet.scheduler.runtime import Limits
from tercet.server.eventlog import open_event_log
from tercet.server.grpc.limits import Limits as GrpcLimits
from tercet.server.grpc.service import GrpcService
from tercet.server.http.service import inference_service, metrics_service
from tercet.server.metadata import Metadata
from tercet.server.net.port import Port, Service
from tercet.server.net.tls import load_context
from tercet.server.report import print_report
from tercet.server.settings import Settings

log = logging.getLogger("tercet")

_LAST_WORDS = 1  # Seconds in which to tell cancelled callers why.
_MIN_FINALIZE = 5


@dataclass(frozen=True, slots=True)
class _Endpoint:
    title: str
    flag: str
    scheme: str
    port: Port
    service: Service


async def serve(settings: Settings, roots: Sequence[Path]) -> int:
    """Return the exit status. Raises the errors that `cli` reports, perhaps in a group."""
    _allow_many_files()
    limits = Limits(
        settings.max_requests, settings.max_request_bytes, settings.slow_reader_timeout_secs
    )
    order = AdaptiveOrder() if settings.queue_order == "adaptive" else None
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals, ExitStack() as ports:
        async with (
            open_event_log(settings.event_log) if settings.event_log else nullcontext() as record,
            open_engine(limits, record=record, queue_order=order) as engine,
            trio.open_nursery() as nursery,
        ):
            metadata = Metadata(engine, strict_readiness=settings.strict_readiness)
            endpoints = _bind(settings, engine, metadata, ports)
            stopper = _Stopper(signals)
            nursery.start_soon(stopper.listen)
            status = await _run(settings, roots, engine, metadata, endpoints, stopper)
            nursery.cancel_scope.cancel()
    return status


class _Stopper:
    """A signal cancels the phase that the server is in, and so moves it to the next."""

    def __init__(self, signals: AsyncIterator[int]) -> None:
        self._signals = signals
        self._phase = trio.CancelScope()
        self._unspent = 0

    def aim(self, phase: trio.CancelScope) -> trio.CancelScope:
        self._phase = phase
        if self._unspent:
            self._unspent -= 1
            phase.cancel()
        return phase

    async def listen(self) -> None:
        async for _ in self._signals:
            self._unspent += self._phase.cancel_called
            self._phase.cancel()


async def _run(
    settings: Settings,
    roots: Sequence[Path],
    engine: Engine,
    metadata: Metadata,
    endpoints: list[_Endpoint],
    stopper: _Stopper,
) -> int:
    status = 0
    # To cancel this scope kills the models, whether they are loading or finalizing.
    with stopper.aim(trio.CancelScope()) as whole:
        async with open_repository(engine, verbose=settings.log_verbose > 0) as repository:
            await repository.load(roots)
            print_report(repository, stderr=True)
            if settings.exit_on_error and any(state.problem for state in repository.states):
                log.error("failed to load all models; --exit-on-error=false serves the others")
                status = 1
            else:
                await _listen(settings, engine, metadata, endpoints, stopper)
            whole.relative_deadline = max(settings.exit_timeout_secs, _MIN_FINALIZE)
            stopper.aim(whole)
    return status


async def _listen(
    settings: Settings,
    engine: Engine,
    metadata: Metadata,
    endpoints: list[_Endpoint],
    stopper: _Stopper,
) -> None:
    for endpoint in endpoints:
        endpoint.port.listen()
    _announce(endpoints)
    # What exists now lives for good, and requests leave few cycles: spare them the collector.
    gc.freeze()
    gc.set_threshold(20_000)
    drained = {endpoint.flag: trio.Event() for endpoint in endpoints}

    async def serve_port(endpoint: _Endpoint) -> None:
        await endpoint.port.serve(endpoint.service)
        drained[endpoint.flag].set()

    # Metrics stay up until the end.
    draining = [endpoint for endpoint in endpoints if endpoint.flag != "metrics"]

    async def wait_until_drained() -> None:
        for endpoint in draining:
            await drained[endpoint.flag].wait()

    async with trio.open_nursery() as nursery:
        for endpoint in endpoints:
            nursery.start_soon(serve_port, endpoint, name=endpoint.title)
        with stopper.aim(trio.CancelScope()):
            await trio.sleep_forever()
        log.info("stopping: finishing accepted requests; a second signal cancels them")
        metadata.draining = True
        for endpoint in draining:
            endpoint.port.drain()
        with stopper.aim(trio.move_on_after(settings.exit_timeout_secs)) as patience:
            await wait_until_drained()
        if patience.cancelled_caught:
            log.warning("stopping: cancelling %d requests", engine.statistics().live)
            engine.shut_down()
            with trio.move_on_after(_LAST_WORDS):
                await wait_until_drained()
        nursery.cancel_scope.cancel()


def _bind(
    settings: Settings, engine: Engine, metadata: Metadata, ports: ExitStack
) -> list[_Endpoint]:
    def port(flag: str, address: str, number: int) -> Port:
        # A stream's own limit comes first, so that its reader is told, and counted, as slow.
        send_timeout = 2 * settings.slow_reader_timeout_secs
        limit = settings.max_connections
        return ports.enter_context(
            Port(flag, address, number, max_connections=limit, send_timeout=send_timeout)
        )

    def tls(protocol: str) -> ssl.SSLContext | None:
        if settings.tls_cert is None or settings.tls_key is None:
            return None
        return load_context(settings.tls_cert, settings.tls_key, protocol)

    endpoints = []
    if settings.allow_http:
        http = inference_service(
            engine,
            metadata,
            max_input_size=settings.http_max_input_size,
            max_json_size=settings.http_max_json_size,
            fast_lane=settings.http_fast_lane,
            tls=tls("http/1.1"),
        )
        scheme = "https://" if settings.tls_cert else "http://"
        bound = port("http", settings.http_address, settings.http_port)
        endpoints.append(_Endpoint("HTTP", "http", scheme, bound, http))
    if settings.allow_grpc:
        limits = GrpcLimits(settings.grpc_max_message_size, settings.slow_reader_timeout_secs)
        grpc = GrpcService(engine, metadata, limits, tls("h2"))
        bound = port("grpc", settings.grpc_address, settings.grpc_port)
        endpoints.append(_Endpoint("gRPC", "grpc", "", bound, grpc))
    if settings.allow_metrics:
        bound = port("metrics", settings.metrics_address, settings.metrics_port)
        endpoints.append(_Endpoint("metrics", "metrics", "http://", bound, metrics_service(engine)))
    return endpoints


def _announce(endpoints: list[_Endpoint]) -> None:
    for endpoint in endpoints:
        reach = "open to the network"
        if endpoint.port.is_loopback:
            reach = f"loopback only; --{endpoint.flag}-address=0.0.0.0 opens it to the network"
        log.info("%s on %s%s (%s)", endpoint.title, endpoint.scheme, endpoint.port.address, reach)
    log.info("ready")


def _allow_many_files() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
