"""The `tercet` command. Flags that Triton also has are spelt as it spells them."""

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import tercet
from tercet.server.settings import Settings

_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


# Each has `main(arguments) -> int` in `tercet.server.tools.NAME.command`, imported only when used.
_TOOLS = {
    "trace": "check an event log against the cancellation contract",
    "simulate": "run the scheduler on a scenario, under a mock clock",
    "stress": "send generated requests, hang-ups and deadlines to a running server",
}


def main() -> NoReturn:
    if sys.argv[1:] and sys.argv[1] in _TOOLS:
        sys.exit(import_module(f"tercet.server.tools.{sys.argv[1]}.command").main(sys.argv[2:]))
    parser = _parser()
    options = vars(parser.parse_args())
    if (options.get("tls_cert") is None) != (options.get("tls_key") is None):
        parser.error("--tls-cert and --tls-key go together")
    if sys.platform != "linux":
        sys.exit("error: Tercet runs on Linux only; elsewhere use WSL or a container")
    try:
        sys.exit(_run(options.pop("command"), options))
    except KeyboardInterrupt:
        sys.exit(130)


def _run(command: str, options: dict[str, Any]) -> int:
    # Imported here, so that `--help` and a mistyped flag answer at once.
    import trio

    from tercet.model_repo.logs import configure_logging
    from tercet.model_repo.problems import LoadError
    from tercet.server.eventlog import EventLogError
    from tercet.server.net.port import PortError

    configure_logging(verbose=options.get("log_verbose", 0) > 0)
    status = 1
    try:
        if command == "check":
            from tercet.server.check import check

            status = trio.run(check, options["repository"])
        else:
            status = _serve(Settings(**options))
    except* (EventLogError, LoadError, PortError) as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        print(f"error: {error}", file=sys.stderr)
    except* KeyboardInterrupt:
        status = 130
    return status


def _serve(settings: Settings) -> int:
    import trio

    from tercet.model_repo.pipeline import embedding_repository
    from tercet.model_repo.repository import EXAMPLES
    from tercet.server.serve import serve

    roots = list(settings.model_repository or [EXAMPLES])
    with ExitStack() as stack:
        if settings.with_embeddings:
            roots.append(stack.enter_context(embedding_repository()))
        return trio.run(serve, settings, roots)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tercet",
        description="An inference server in which work stops when its caller leaves.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"tercet {tercet.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_serve_flags(
        commands.add_parser(
            "serve",
            help="serve model repositories, or the bundled examples",
            epilog="example: tercet serve --model-repository=models --http-port=9000",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
    )
    check = commands.add_parser(
        "check",
        help="report what is wrong with a repository, without serving it",
        description="Load every model as `serve` would, running its code, and report any problem.",
        epilog="example: tercet check models",
    )
    check.add_argument("repository", metavar="REPO", nargs="+", type=Path)
    for name, description in _TOOLS.items():
        commands.add_parser(name, help=description)
    return parser


def _add_serve_flags(parser: argparse.ArgumentParser) -> None:
    defaults = Settings()

    def flag(group: Any, name: str, kind: Callable[[str], object], metavar: str, text: str) -> None:
        default = getattr(defaults, name.replace("-", "_"))
        if default is not None:
            text += f" (default: {str(default).lower()})"
        bare = {"nargs": "?", "const": True} if kind is _boolean else {}
        group.add_argument(f"--{name}", type=kind, metavar=metavar, help=text, **bare)

    models = parser.add_argument_group("models")
    models.add_argument(
        "--model-repository",
        "--model-store",
        action="append",
        type=Path,
        metavar="DIR",
        help="a folder of models; may be repeated (default: the bundled examples)",
    )
    models.add_argument(
        "--with-embeddings",
        action="store_true",
        help="also serve `embed`, a sentence embedding pipeline; downloads 90 MB once",
    )
    flag(models, "exit-on-error", _boolean, "BOOL", "exit if any model fails to load")
    flag(models, "strict-readiness", _boolean, "BOOL", "be ready only while every model is")
    flag(models, "exit-timeout-secs", _number(float, 0), "N", "how long a stop waits for requests")
    flag(models, "log-verbose", _number(int, 0), "N", "above 0, log each request")

    flag(
        models, "event-log", Path, "FILE", "write what happens to each request, for `tercet trace`"
    )
    models.add_argument(
        "--queue-order",
        choices=("fifo", "adaptive"),
        help="adaptive serves the newest request first while a queue stands (default: fifo)",
    )

    ports = parser.add_argument_group("ports")
    for name, title in (("http", "HTTP"), ("grpc", "gRPC"), ("metrics", "metrics")):
        flag(ports, f"allow-{name}", _boolean, "BOOL", f"serve {title}")
        flag(ports, f"{name}-address", str, "HOST", f"the address for {title}")
        flag(ports, f"{name}-port", _number(int, 0, 65535), "PORT", "0 takes any free port")
    flag(ports, "tls-cert", Path, "FILE", "serve inference over TLS, with this PEM certificate")
    flag(ports, "tls-key", Path, "FILE", "the certificate's PEM key")
    flag(ports, "http-fast-lane", _boolean, "BOOL", "answer plain inferences without Hypercorn")

    limits = parser.add_argument_group("limits")
    count = _number(int, 1)
    flag(limits, "http-max-input-size", count, "BYTES", "a body, also after decompression")
    flag(limits, "grpc-max-message-size", count, "BYTES", "a request, also after decompression")
    flag(limits, "http-max-json-size", count, "BYTES", "the JSON in a body")
    flag(limits, "max-connections", count, "N", "open connections on each port")
    flag(limits, "max-requests", count, "N", "requests waiting or running, for each model")
    flag(limits, "max-request-bytes", count, "BYTES", "the inputs of those requests")
    flag(limits, "slow-reader-timeout-secs", _number(float, 0.01), "N", "a response left unread")


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}")
    return _BOOLEANS[text.lower()]


def _number(
    kind: type[int] | type[float], least: float, most: float = 2**40
) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(
                f"expected a number from {least} to {most}, got {text}"
            )
        return value

    return number
