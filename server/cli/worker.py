"""`tercet worker` offers a repository's models to front ends."""

import argparse
import logging
import signal
import sys
from pathlib import Path
from typing import Any

import trio

from tercet.model_repo.config.options import LoadOptions
from tercet.model_repo.instances.terminal import release_debuggers
from tercet.model_repo.ipc.malloc import tune_malloc
from tercet.model_repo.ipc.problems import Problem
from tercet.model_repo.repository.manager import LoadState
from tercet.server.cli.common import new_parser, run_server
from tercet.server.net.addresses import Address
from tercet.server.net.etcd_url import Cluster
from tercet.server.serve.report import print_states
from tercet.server.settings.fields import CONFIGS, Settings
from tercet.server.settings.parser import add_settings, take_settings
from tercet.server.settings.values import parsed
from tercet.server.system.signals import MIN_FINALIZE, StopSignals
from tercet.server.system.tuning import collect_garbage, tune_gc
from tercet.server.workers.protocol.settings import TOKEN_VARIABLE, WorkerError
from tercet.server.workers.worker.catalog import Catalog
from tercet.server.workers.worker.dialer import Dialer
from tercet.server.workers.worker.loader import Loader

log = logging.getLogger("tercet")


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    if not options["connect"] and options["cluster"] is None:
        parser.error("a worker needs a front end: give --connect or --discovery")
    settings, models = take_repository_flags(parser, options)

    def run() -> int:
        connect, cluster, tls_ca = options["connect"], options["cluster"], options["tls_ca"]
        try:
            dialer = Dialer(connect, cluster, None, tls_ca, settings.exit_timeout_secs)
        except WorkerError as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
        tune_malloc()
        return trio.run(_run, settings, models, dialer)

    return run_server(settings, run)


def add_repository_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `tercet worker` and `tercet dynamo` share."""
    flags = add_settings(
        parser,
        *("model_repository", "load_model", "exit_on_error", CONFIGS),
        *("exit_timeout_secs", "log_verbose", "log_format", "log_file"),
    )
    flags["model_repository"].required = True
    flags["model_repository"].help = "a folder of models; may be repeated"
    flags["load_model"].help = "offer only this model; may be repeated (default: all)"


def take_repository_flags(
    parser: argparse.ArgumentParser, options: dict[str, Any]
) -> tuple[Settings, list[str]]:
    """Return the settings and the models to offer. An empty list means every model."""
    models = options.pop("load_model", [])
    return take_settings(parser, options), [] if "*" in models else models


async def _run(settings: Settings, models: list[str], dialer: Dialer) -> int:
    """Load, serve, drain and finalize. Return the exit status."""
    status = 0
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as background:
            stop, catalog = StopSignals(signals), Catalog(background)
            background.start_soon(stop.run)
            background.start_soon(collect_garbage)
            # Cancelling this scope kills the models, whether they are loading or finalizing.
            with stop.cancels(trio.CancelScope()) as whole:
                async with trio.open_nursery() as instances:
                    loader = Loader(catalog, instances, LoadOptions.from_flags(settings))
                    status = await _serve(settings, models, dialer, catalog, loader, stop)
                    whole.relative_deadline = max(settings.exit_timeout_secs, MIN_FINALIZE)
                    stop.cancels(whole)
                    loader.stop()
            background.cancel_scope.cancel()
    return 1 if loader.killed else status


async def _serve(
    settings: Settings,
    models: list[str],
    dialer: Dialer,
    catalog: Catalog,
    loader: Loader,
    stop: StopSignals,
) -> int:
    """Connect while models load, so that a wrong token shows at once and models can call out."""
    status = 0

    async def dial() -> None:
        nonlocal status
        try:
            await dialer.run(catalog)
        except WorkerError as error:
            print(f"error: {error}", file=sys.stderr)
            status = 1
            links.cancel_scope.cancel()

    async with trio.open_nursery() as links:
        links.start_soon(dial)
        await loader.load(settings.model_repository, models)
        if report_loads(loader.states, loader.notes, settings):
            catalog.open(complete=True)
            tune_gc()
            with stop.cancels(trio.CancelScope()):
                await trio.sleep_forever()
            release_debuggers()
        else:
            status = 1
        if catalog.is_open:  # A model that calls out opens it, even if a load then fails.
            dialer.stop()
            stop.cancels(links.cancel_scope)
        else:
            links.cancel_scope.cancel()
    return status


def report_loads(states: list[LoadState], notes: list[Problem], settings: Settings) -> bool:
    """Print how each model loaded, and return whether to serve them."""
    print_states(states, notes, stderr=True)
    if all(state.problem for state in states):
        log.error("there is no model to offer")
    elif settings.exit_on_error and any(state.problem for state in states):
        log.error("failed to load all models; --exit-on-error=false offers the others")
    else:
        return True
    return False


def _parser() -> argparse.ArgumentParser:
    parser = new_parser(
        "worker",
        "Run a repository's models for one or more `tercet serve --worker-port`. "
        f"Both ends need the same {TOKEN_VARIABLE} in their environment.",
        "--model-repository=models --connect=10.0.0.5:8003",
    )
    add_repository_flags(parser)
    add, address = parser.add_argument, parsed(Address.parse)
    text = "a front end's worker port; may be repeated"
    add("--connect", action="append", default=[], type=address, metavar="HOST:PORT", help=text)
    text = "serve every front end that is listed at etcd[s]://HOST[:PORT][,...][/GROUP]"
    add("--discovery", dest="cluster", type=parsed(Cluster.parse), metavar="URL", help=text)
    text = "use TLS, and trust front ends whose certificates this PEM authority has signed"
    add("--tls-ca", type=Path, metavar="FILE", help=text)
    return parser
