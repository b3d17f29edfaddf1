"""`tercet dynamo` offers a repository's models to an NVIDIA Dynamo front end.

The engine runs here, on Trio. Dynamo's runtime needs asyncio, which gets a thread.
"""

import argparse
import logging
import os
import signal
import sys
from importlib.util import find_spec

import trio

from tercet.model_repo.config.options import LoadOptions
from tercet.model_repo.repository.manager import open_repository
from tercet.scheduler.engine import Engine, open_engine
from tercet.server.cli.common import new_parser, run_server
from tercet.server.cli.worker import add_repository_flags, report_loads, take_repository_flags
from tercet.server.settings.fields import Settings
from tercet.server.settings.values import number
from tercet.server.system.signals import MIN_FINALIZE, StopSignals

log = logging.getLogger("tercet")


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    settings, models = take_repository_flags(parser, vars(options))
    if find_spec("dynamo") is None or find_spec("dynamo.runtime") is None:
        print("error: this needs Dynamo's runtime: pip install 'tercet[dynamo]'", file=sys.stderr)
        return 1
    return run_server(settings, lambda: trio.run(_run, settings, models, options))


async def _run(settings: Settings, models: list[str], options: argparse.Namespace) -> int:
    status = 1
    with trio.CancelScope() as whole:
        async with (
            open_engine() as engine,
            open_repository(engine, options=LoadOptions.from_flags(settings)) as repository,
        ):
            await repository.load(settings.model_repository, models or None)
            if report_loads(repository.states, repository.notes, settings):
                status = await _serve(engine, settings, options)
            whole.relative_deadline = max(settings.exit_timeout_secs, MIN_FINALIZE)
    return 1 if repository.killed else status


async def _serve(engine: Engine, settings: Settings, options: argparse.Namespace) -> int:
    from tercet.server.dynamo.bridge import Bridge

    async def stop_when_asked(stop: StopSignals) -> None:
        with stop.cancels(trio.CancelScope()):
            await trio.sleep_forever()
        log.info("stopping: finishing accepted requests; a second signal cancels them")
        bridge.leave(options.grace_secs)
        with stop.cancels(trio.move_on_after(options.grace_secs + settings.exit_timeout_secs)):
            await trio.sleep_forever()
        engine.shut_down()
        bridge.leave(0)

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            bridge = Bridge(engine, options.namespace, nursery)
            stop = StopSignals(signals)
            nursery.start_soon(stop.run)
            nursery.start_soon(stop_when_asked, stop)
            problem = await trio.to_thread.run_sync(bridge.run)
            nursery.cancel_scope.cancel()
    if problem:
        log.error("Dynamo's runtime failed: %s", problem)
    return int(bool(problem))


def _parser() -> argparse.ArgumentParser:
    parser = new_parser(
        "dynamo",
        "Register a repository's models with NVIDIA Dynamo, as tensor workers. "
        "Dynamo's own variables, such as ETCD_ENDPOINTS, say how to find it.",
        "--model-repository=models",
    )
    add_repository_flags(parser)
    parser.add_argument(
        "--namespace",
        default=os.environ.get("DYN_NAMESPACE") or "dynamo",
        help="Dynamo's namespace (default: DYN_NAMESPACE, or dynamo)",
    )
    parser.add_argument(
        "--grace-secs",
        type=number(float, 0),
        default=5,
        metavar="N",
        help="how long to take requests after unregistering, until front ends know (default: 5)",
    )
    return parser
