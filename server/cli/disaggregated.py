"""`tercet disaggregated`: the proxy's command line."""

import argparse
from pathlib import Path
from typing import Any

from tercet.server.cli.main import run_reporting, start_logging
from tercet.server.settings import parser as flags
from tercet.server.settings.fields import Settings


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    flags.check_flags(parser, options)
    return run_reporting(lambda: _run(options))


def _run(options: dict[str, Any]) -> int:
    from tercet.model_repo.backends.llm import require

    require()
    import trio

    from tercet.model_repo.backends.llm.checkpoint import Checkpoint
    from tercet.server.llm.proxy.config import read_config
    from tercet.server.llm.proxy.launch import commands
    from tercet.server.llm.proxy.lifecycle import serve_proxy

    start_logging(options)
    config = read_config(options.pop("config"))
    servers = commands(config) if options.pop("start_servers", False) else {}
    options.setdefault("http_address", config.hostname)
    options.setdefault("http_port", config.port)
    config.check_apart(options["http_address"], options["http_port"])
    for model in {command[-1] for command in servers.values()}:
        Checkpoint(model)  # It downloads here, where its progress can be seen.
    return trio.run(serve_proxy, config, Settings(**options), servers)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tercet disaggregated",
        description="Serve OpenAI's routes in front of context and generation servers.",
        epilog="example: tercet disaggregated -c docs/examples/disaggregated.yaml --start-servers",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add, count, seconds = parser.add_argument, flags.number(int, 1), flags.number(float, 0.01)
    add("-c", "--config", required=True, type=Path, metavar="FILE", help="TensorRT-LLM's YAML")
    add("--start-servers", action="store_true", help="also run each server that the YAML lists")
    add("--http-address", metavar="HOST", help="in place of the YAML's hostname")
    port = flags.number(int, 0, 65535)
    add("--http-port", type=port, metavar="PORT", help="in place of its port; 0 takes any")
    for name, kind, metavar, text in (
        ("tls-cert", Path, "FILE", "serve over TLS, with this PEM certificate"),
        ("tls-key", Path, "FILE", "the certificate's PEM key"),
        ("exit-timeout-secs", flags.number(float, 0), "N", "how long a stop waits for requests"),
        ("http-max-input-size", count, "BYTES", "a body, beyond which it is not read"),
        ("http-max-json-size", count, "BYTES", "a body, beyond which it is not decoded"),
        ("max-connections", count, "N", "open connections"),
        ("max-requests", count, "N", "requests waiting or running"),
        ("max-request-bytes", count, "BYTES", "the bodies of those requests"),
        ("slow-reader-timeout-secs", seconds, "N", "a response left unread"),
    ):
        flags.flag(parser, name, kind, metavar, text)
    flags.add_origin_flag(parser)
    return parser
