"""The proxy's life: bind, start its servers, serve, drain, stop."""

import logging
import signal

import trio

from tercet.model_repo.ipc.malloc import tune_malloc
from tercet.server.extensions.access import Access
from tercet.server.http.bodies import Bodies
from tercet.server.http.browsers import BrowserPolicy
from tercet.server.http.parser_pool import JsonParserPool
from tercet.server.http.routes import App
from tercet.server.http.service import HttpService
from tercet.server.llm.client import new_client
from tercet.server.llm.proxy.config import Config
from tercet.server.llm.proxy.launch import run_servers
from tercet.server.llm.proxy.routes import Proxy
from tercet.server.llm.routes import add_openai_routes
from tercet.server.net.descriptors import Descriptors
from tercet.server.net.port import Port
from tercet.server.net.tls import load_context
from tercet.server.serve.endpoints import Endpoint, announce, memory_budgets
from tercet.server.settings.fields import Settings
from tercet.server.system.signals import StopSignals
from tercet.server.system.terminal import printable
from tercet.server.system.tuning import allow_many_files, collect_garbage, tune_gc

log = logging.getLogger("tercet")


async def serve_proxy(config: Config, settings: Settings, servers: dict[str, list[str]]) -> int:
    """Run the proxy, and the `servers` that it is to start. Return the exit status."""
    allow_many_files()
    tune_malloc()
    if config.unused:
        log.warning("these keys have no effect here: %s", printable(", ".join(config.unused)))
    cert, key = settings.tls_cert, settings.tls_key
    tls = load_context(cert, key, "http/1.1") if cert and key else None
    with (
        trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals,
        Port(
            "http",
            settings.http_address,
            settings.http_port,
            Descriptors(settings.max_connections),
            max_connections=settings.max_connections,
            send_timeout=settings.slow_reader_timeout_secs,
        ) as port,
        JsonParserPool() as parsers,
    ):
        async with new_client() as client, trio.open_nursery() as nursery:
            stop = StopSignals(signals)
            nursery.start_soon(stop.run)
            with stop.cancels(trio.CancelScope()) as starting:
                await nursery.start(run_servers, servers, config.server_keys())
            if not starting.cancelled_caught:
                proxy = Proxy(config, settings, client, nursery)
                app = App(Access(settings.http_restricted_api))
                add_openai_routes(app, proxy, settings)
                # The routes refuse a long body themselves, in OpenAI's shape.
                bodies = Bodies(settings.http_max_input_size, 0, memory_budgets(settings), parsers)
                browsers = BrowserPolicy(
                    settings.cors_origin, settings.http_address, is_loopback=port.is_loopback
                )
                service = HttpService(app, bodies, browsers, tls=tls)
                endpoint = Endpoint("HTTP", "http", "https://" if tls else "http://", port, service)
                proxy.watch()
                tune_gc()
                nursery.start_soon(collect_garbage)
                await _listen(endpoint, stop, settings.exit_timeout_secs)
            nursery.cancel_scope.cancel()
    return 0


async def _listen(endpoint: Endpoint, stop: StopSignals, grace: float) -> None:
    endpoint.port.listen()
    announce([endpoint])
    async with trio.open_nursery() as serving:
        serving.start_soon(endpoint.port.serve, endpoint.service)
        with stop.cancels(trio.CancelScope()):
            await trio.sleep_forever()
        log.info("stopping: finishing accepted requests; a second signal cancels them")
        endpoint.port.drain()
        stop.cancels(serving.cancel_scope).relative_deadline = grace
