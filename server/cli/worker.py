"""`tercet worker`: offer a repository's models to front ends."""

import argparse
import logging
import signal
import sys
from pathlib import Path

import trio

from tercet.model_repo.config.options import LoadOptions
from tercet.model_repo.ipc.problems import Problem
from tercet.model_repo.repository.manager import LoadState
from tercet.server.cli.main import run_reporting, start_logging
from tercet.server.serve.report import print_states
from tercet.server.settings import parser as flags
from tercet.server.system.signals import MIN_FINALIZE, Stopper
from tercet.server.system.tuning import bound_malloc, settle, tidy
from tercet.server.workers.protocol.settings import TOKEN_VARIABLE, Address, Cluster, WorkerError
from tercet.server.workers.worker.catalog import Catalog
from tercet.server.workers.worker.dialer import Dialer
from tercet.server.workers.worker.loader import Loader

log = logging.getLogger("tercet")


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if not options.connect and options.discovery is None:
        parser.error("a worker needs a front end: give --connect or --discovery")
    start_logging({name: value for name, value in vars(options).items() if value is not None})
    try:
        dialer = Dialer(
            options.connect, options.discovery, None, options.tls_ca, options.exit_timeout_secs
        )
    except WorkerError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    bound_malloc()
    return run_reporting(lambda: trio.run(_run, options, dialer))


def add_repository_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model-repository",
        "--model-store",
        action="append",
        required=True,
        type=Path,
        metavar="DIR",
        help="a folder of models; may be repeated",
    )
    parser.add_argument(
        "--load-model",
        action="append",
        default=[],
        metavar="NAME",
        help="offer only this model; may be repeated (default: all)",
    )
    flags.flag(parser, "exit-on-error", flags.boolean, "BOOL", "exit if any model fails to load")
    flags.add_process_flags(parser)
    flags.add_load_flags(parser)
    parser.set_defaults(exit_on_error=True, exit_timeout_secs=30, log_verbose=0)


def chosen_models(options: argparse.Namespace) -> list[str]:
    """Empty for all."""
    return [] if "*" in options.load_model else list(options.load_model)


async def _run(options: argparse.Namespace, dialer: Dialer) -> int:
    """Load, serve, drain and finalize. Return the exit status."""
    status = 0
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as background:
            stopper, catalog = Stopper(signals), Catalog(background)
            background.start_soon(stopper.listen)
            background.start_soon(tidy)
            # To cancel this scope kills the models, whether they are loading or finalizing.
            with stopper.aim(trio.CancelScope()) as whole:
                async with trio.open_nursery() as instances:
                    loader = Loader(catalog, instances, LoadOptions.from_flags(options))
                    status = await _serve(options, dialer, catalog, loader, stopper)
                    whole.relative_deadline = max(options.exit_timeout_secs, MIN_FINALIZE)
                    stopper.aim(whole)
                    loader.stop()
            background.cancel_scope.cancel()
    return 1 if loader.killed else status


async def _serve(
    options: argparse.Namespace, dialer: Dialer, catalog: Catalog, loader: Loader, stopper: Stopper
) -> int:
    """It dials while it loads, so that a wrong token shows at once, and models can call out."""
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
        await loader.load(options.model_repository, chosen_models(options))
        if report_loads(loader.states, loader.notes, options):
            catalog.open(complete=True)
            settle()
            with stopper.aim(trio.CancelScope()):
                await trio.sleep_forever()
        else:
            status = 1
        if catalog.is_open:  # Even after a failed load, if a model has called out while loading.
            dialer.stop()
            stopper.aim(links.cancel_scope)
        else:
            links.cancel_scope.cancel()
    return status


def report_loads(
    states: list[LoadState], notes: list[Problem], options: argparse.Namespace
) -> bool:
    """Return whether to serve."""
    print_states(states, notes, stderr=True)
    if all(state.problem for state in states):
        log.error("there is no model to offer")
    elif options.exit_on_error and any(state.problem for state in states):
        log.error("failed to load all models; --exit-on-error=false offers the others")
    else:
        return True
    return False


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tercet worker",
        description="Run a repository's models for one or more `tercet serve --worker-port`. "
        f"Both ends need the same {TOKEN_VARIABLE} in their environment.",
        epilog="example: tercet worker --model-repository=models --connect=10.0.0.5:8003",
        allow_abbrev=False,
    )
    add_repository_flags(parser)
    parser.add_argument(
        "--connect",
        action="append",
        default=[],
        type=flags.parsed(Address.parse),
        metavar="HOST:PORT",
        help="a front end's worker port; may be repeated",
    )
    parser.add_argument(
        "--discovery",
        type=flags.parsed(Cluster.parse),
        metavar="URL",
        help="serve every front end that is listed at etcd[s]://HOST[:PORT][,...][/GROUP]",
    )
    parser.add_argument(
        "--tls-ca",
        type=Path,
        metavar="FILE",
        help="use TLS, and trust front ends whose certificates this PEM authority has signed",
    )
    return parser
