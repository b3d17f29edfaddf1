"""The `tercet` command."""

import argparse
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import tercet
from tercet.server.settings import parser as flags
from tercet.server.settings.fields import Settings

# Each module, in this package, has `main(arguments) -> int` and is imported only when used.
_COMMANDS = {
    "init": ("init.command", "write a working model, with a test"),
    "infer": ("infer.command", "send a request to a running server, and print the answer"),
    "worker": ("worker", "offer a repository's models to one or more front ends"),
    "dynamo": ("dynamo", "offer a repository's models to an NVIDIA Dynamo front end"),
    "llm": ("llm", "serve a language model on OpenAI's routes"),
    "disaggregated": ("disaggregated", "serve one across context and generation servers"),
    "trace": ("trace", "check an event log against the cancellation contract"),
    "simulate": ("simulate", "run the scheduler on a scenario, under a mock clock"),
    "stress": ("stress", "send generated requests and hang-ups to a running server"),
}


def main() -> NoReturn:
    if sys.argv[1:] and sys.argv[1] in _COMMANDS:
        sys.exit(import_module(f"tercet.server.cli.{_COMMANDS[sys.argv[1]][0]}").main(sys.argv[2:]))
    parser = _parser()
    options = vars(parser.parse_args())
    flags.check_flags(parser, options)
    if sys.platform != "linux":
        sys.exit("error: Tercet runs on Linux only; elsewhere use WSL or a container")
    try:
        sys.exit(run_reporting(lambda: _run(options.pop("command"), options)))
    except KeyboardInterrupt:
        sys.exit(130)


def run_reporting(function: Callable[[], int]) -> int:
    """Return its exit status. An error that a user can mend is printed with no traceback."""
    # Imported here, so that `--help` and a mistyped flag answer at once.
    from tercet.model_repo.ipc.problems import LoadError
    from tercet.server.net.port import PortError
    from tercet.server.telemetry.event_log import EventLogError

    status = 1
    try:
        status = function()
    except* (EventLogError, LoadError, PortError) as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        print(f"error: {error}", file=sys.stderr)
    except* KeyboardInterrupt:
        status = 130
    return status


def start_logging(options: Mapping[str, Any]) -> None:
    """Follow the `--log` flags among the options."""
    from tercet.model_repo.logging.logs import LogSettings, configure_logging
    from tercet.model_repo.logging.output import relay_own_output

    given = {name: options[name] for name in LogSettings.__struct_fields__ if name in options}
    given["log_file"] = str(Path(options["log_file"]).absolute()) if "log_file" in given else ""
    level = min(options.get("log_verbose", 0), 2**32 - 1)
    try:
        configure_logging(LogSettings(**given, log_verbose_level=level))
    except OSError as error:
        sys.exit(f"error: cannot open the --log-file: {error}")
    relay_own_output()


def _run(command: str, options: dict[str, Any]) -> int:
    import trio

    start_logging(options)
    if command == "check":
        from tercet.model_repo.config.options import LoadOptions
        from tercet.server.cli.check import check

        load_options = LoadOptions.from_flags(argparse.Namespace(**options))
        return trio.run(check, options["repository"], load_options)
    return _serve(Settings(**options))


def _serve(settings: Settings) -> int:
    import trio

    from tercet.model_repo.repository.embedding import embedding_repository
    from tercet.server.serve.lifecycle import repositories_of, serve

    roots = repositories_of(settings)
    with ExitStack() as stack:
        if settings.with_embeddings:
            roots.append(stack.enter_context(embedding_repository()))
        return trio.run(serve, settings, roots)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tercet",
        description="An inference server in which work stops when its caller leaves.",
        epilog="example: tercet init hello && tercet serve --model-repository=models",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"tercet {tercet.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser(
        "serve",
        help="serve model repositories, or the bundled examples",
        epilog="example: tercet serve --model-repository=models --http-port=9000",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    flags.add_serve_flags(serve)
    check = commands.add_parser(
        "check",
        help="report what is wrong with a repository, without serving it",
        description="Load every model as `serve` would, running its code, and report any problem.",
        epilog="example: tercet check models",
    )
    check.add_argument("repository", metavar="REPO", nargs="+", type=Path)
    flags.add_load_flags(check)
    for name, (_, description) in _COMMANDS.items():
        commands.add_parser(name, help=description)
    return parser
