"""Runs a server from start to end: it binds, loads, serves, drains and stops."""

import logging
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack, nullcontext

import trio

from tercet.model_repo.config.options import LoadOptions
from tercet.model_repo.instances.terminal import release_debuggers
from tercet.model_repo.ipc.malloc import tune_malloc
from tercet.model_repo.repository.control import Mode
from tercet.model_repo.repository.manager import EXAMPLES, Repository, open_repository
from tercet.model_repo.repository.polling import poll
from tercet.model_repo.repository.urls import Root
from tercet.scheduler.engine import Engine, open_engine
from tercet.scheduler.routing import Routing
from tercet.scheduler.runtime import Limits
from tercet.scheduler.spec import Resource
from tercet.server.extensions.shared_memory import Regions
from tercet.server.extensions.trace_settings import TraceSettings
from tercet.server.serve.endpoints import (
    AddRoutes,
    Endpoint,
    announce,
    bind_endpoints,
    memory_budgets,
)
from tercet.server.serve.report import print_report
from tercet.server.settings.fields import Settings
from tercet.server.settings.policies import ENFORCED_GRACE, FailureLog
from tercet.server.settings.trace_config import TraceConfig
from tercet.server.state import ServerState
from tercet.server.system.signals import MIN_FINALIZE, StopSignals
from tercet.server.system.tuning import allow_many_files, collect_garbage, tune_gc
from tercet.server.telemetry.event_log import open_event_log
from tercet.server.telemetry.trace_files import TraceExporter, open_trace_files
from tercet.server.workers.frontend.listener import WorkerListener

log = logging.getLogger("tercet")

_CANCEL_GRACE = 1  # The seconds in which cancelled callers can be told why.
_RELOAD_PERIOD, _RELOAD_QUIET = 0.2, 0.1  # An editor saves a file at once, unlike a slow copy.


class ProcessHooks:
    """All that the server does to its own process. `embedded` overrides it in a user's program."""

    def set_up(self) -> AbstractContextManager[AsyncIterator[int]]:
        """Prepare the process, and return the signals that ask the server to stop."""
        allow_many_files()
        tune_malloc()
        return trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM)

    def loaded(self, repository: Repository) -> None:
        print_report(repository, stderr=True)

    def listening(self, engine: Engine, state: ServerState, endpoints: list[Endpoint]) -> None:
        tune_gc()

    def stopping(self) -> None:
        release_debuggers()  # A request that waits at a prompt would hold up the stop.

    async def housekeeping(self) -> None:
        """Run beside the server until it ends."""
        await collect_garbage()


_COMMAND_HOOKS = ProcessHooks()


def repositories_of(settings: Settings) -> list[Root]:
    """Return the repositories to load. With none, and no worker port, they are the examples."""
    return list(settings.model_repository or ([EXAMPLES] if settings.worker_port is None else []))


async def serve(
    settings: Settings,
    roots: Sequence[Root],
    *,
    add_routes: AddRoutes | None = None,
    hooks: ProcessHooks = _COMMAND_HOOKS,
) -> int:
    """Run a server, and return its exit status. `cli.common.run_server` reports its errors."""
    resources = {Resource(name, device): n for name, n, device in settings.rate_limit_resource}
    memory = memory_budgets(settings)
    limits = Limits(
        settings.max_requests,
        settings.max_request_bytes,
        settings.slow_reader_timeout_secs,
        settings.response_cache_byte_size,
        spill_bytes=min(Limits().spill_bytes, memory.responses.limit),
        resources=None if settings.rate_limit == "off" else resources,
        cancel_grace=ENFORCED_GRACE if settings.cancel_policy.enforces else None,
    )
    for note in settings.notes:
        log.warning("%s", note)
    regions = Regions(allowed=settings.allow_client_shm, max_input=settings.max_request_bytes)
    tracing = TraceSettings(traces := TraceConfig.parse(settings.trace_config))
    policy = settings.cancel_policy.start(FailureLog("the request is cancelled"))
    order = settings.queue_order.start(FailureLog("the queue is served first in, first out"))
    routing = Routing(settings.routing)
    with hooks.set_up() as signals, ExitStack() as ports:
        async with (
            open_event_log(settings.event_log) if settings.event_log else nullcontext() as record,
            _open_tracer(traces, tracing) as tracer,
            open_engine(
                limits, record=record, cancel_policy=policy, queue_order=order, routing=routing
            ) as engine,
            trio.open_nursery() as nursery,
        ):
            tracer.attach(engine)
            state = ServerState(
                engine,
                strict_readiness=settings.strict_readiness,
                name=settings.id,
                regions=regions,
                tracing=tracing,
                memory=memory,
            )
            endpoints = bind_endpoints(settings, engine, state, ports, add_routes)
            stop = StopSignals(signals)
            nursery.start_soon(stop.run)
            nursery.start_soon(hooks.housekeeping)
            status = await _run(settings, roots, engine, state, endpoints, stop, hooks)
            nursery.cancel_scope.cancel()
    return status


def _open_tracer(
    config: TraceConfig, settings: TraceSettings
) -> AbstractAsyncContextManager[TraceExporter]:
    if not config.opentelemetry:
        return open_trace_files(settings)
    from tercet.server.telemetry.spans import open_spans  # It needs the `otel` extra.

    return open_spans(config, settings)


async def _run(
    settings: Settings,
    roots: Sequence[Root],
    engine: Engine,
    state: ServerState,
    endpoints: list[Endpoint],
    stop: StopSignals,
    hooks: ProcessHooks,
) -> int:
    status, mode = 0, Mode(settings.model_control_mode)
    names = (
        settings.load_model if mode is Mode.EXPLICIT and "*" not in settings.load_model else None
    )
    # Cancelling this scope kills the models, whether they are loading or finalizing.
    with stop.cancels(trio.CancelScope()) as whole:
        async with open_repository(
            engine,
            options=LoadOptions.from_flags(settings),
            remote=settings.worker_port is not None,
            mode=mode,
            allow_upload=settings.allow_model_upload,
        ) as repository:
            state.control = repository.control
            await repository.load(roots, names)
            if roots or settings.worker_port is None:
                hooks.loaded(repository)
            if settings.exit_on_error and any(load.problem for load in repository.states):
                log.error("failed to load all models; --exit-on-error=false serves the others")
                status = 1
            else:
                async with trio.open_nursery() as background:
                    if settings.reload:
                        background.start_soon(poll, repository, _RELOAD_PERIOD, _RELOAD_QUIET)
                    elif mode is Mode.POLL and settings.repository_poll_secs:
                        background.start_soon(poll, repository, settings.repository_poll_secs)
                    for endpoint in endpoints:
                        if isinstance(endpoint.service, WorkerListener):
                            await background.start(endpoint.service.run, repository, endpoint.port)
                    for endpoint in endpoints:
                        endpoint.port.listen()
                    announce(endpoints)
                    hooks.listening(engine, state, endpoints)
                    await _serve_ports(settings, engine, state, endpoints, stop, hooks)
                    background.cancel_scope.cancel()
            whole.relative_deadline = max(settings.exit_timeout_secs, MIN_FINALIZE)
            stop.cancels(whole)
    return 1 if repository.killed else status


async def _serve_ports(
    settings: Settings,
    engine: Engine,
    state: ServerState,
    endpoints: list[Endpoint],
    stop: StopSignals,
    hooks: ProcessHooks,
) -> None:
    drained = {endpoint.flag: trio.Event() for endpoint in endpoints}

    async def serve_port(endpoint: Endpoint) -> None:
        await endpoint.port.serve(endpoint.service)
        drained[endpoint.flag].set()

    # The ports for metrics and workers stay open until the end.
    draining = [endpoint for endpoint in endpoints if endpoint.flag not in ("metrics", "worker")]

    async def wait_until_drained() -> None:
        for endpoint in draining:
            await drained[endpoint.flag].wait()

    async with trio.open_nursery() as nursery:
        for endpoint in endpoints:
            nursery.start_soon(serve_port, endpoint, name=endpoint.title)
        with stop.cancels(trio.CancelScope()):
            await trio.sleep_forever()
        log.info("stopping: finishing accepted requests; a second signal cancels them")
        state.draining = True
        engine.end_cancel_policy()
        hooks.stopping()
        for endpoint in draining:
            endpoint.port.drain()
        with stop.cancels(trio.move_on_after(settings.exit_timeout_secs)) as timeout:
            await wait_until_drained()
        if timeout.cancelled_caught:
            log.warning("stopping: cancelling %d requests", engine.statistics().live)
            engine.shut_down()
            with trio.move_on_after(_CANCEL_GRACE):
                await wait_until_drained()
        nursery.cancel_scope.cancel()
