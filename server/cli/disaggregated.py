"""`tercet disaggregated` runs the proxy in front of context and generation servers."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from tercet.server.cli.common import new_parser, run_server
from tercet.server.openai.api_key import add_api_key_flag, requiring_key, take_api_key
from tercet.server.settings.fields import Settings
from tercet.server.settings.parser import add_settings, take_settings

_ADDRESS = ("http_address", "http_port")


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    overrides = {name: options[name] for name in _ADDRESS if name in options}
    key = take_api_key(parser, options)
    settings = requiring_key(take_settings(parser, options), key)
    return run_server(settings, lambda: _run(settings, overrides, key, **options))


def _run(
    settings: Settings,
    overrides: dict[str, Any],
    key: str | None,
    config: Path,
    start_servers: bool,
) -> int:
    from tercet.model_repo.backends.llm import require

    require()
    import trio

    from tercet.model_repo.backends.llm.checkpoint import Checkpoint
    from tercet.server.llm.proxy.config import read_config
    from tercet.server.llm.proxy.launch import commands
    from tercet.server.llm.proxy.lifecycle import serve_proxy

    yaml = read_config(config, key)
    servers = commands(yaml) if start_servers else {}
    address: dict[str, Any] = {"http_address": yaml.hostname, "http_port": yaml.port}
    settings = replace(settings, **address | overrides)
    yaml.check_apart(settings.http_address, settings.http_port)
    for model in {command[-1] for command in servers.values()}:
        Checkpoint(model)  # The model is downloaded here, where its progress can be seen.
    return trio.run(serve_proxy, yaml, settings, servers)


def _parser() -> argparse.ArgumentParser:
    parser = new_parser(
        "disaggregated",
        "Serve OpenAI's routes in front of context and generation servers.",
        "-c docs/examples/disaggregated.yaml --start-servers",
    )
    add = parser.add_argument
    add("-c", "--config", required=True, type=Path, metavar="FILE", help="TensorRT-LLM's YAML")
    add("--start-servers", action="store_true", help="also run each server that the YAML lists")
    add_api_key_flag(parser)
    flags = add_settings(
        parser,
        *(*_ADDRESS, "tls_cert", "tls_key", "cors_origin", "exit_timeout_secs"),
        *("http_max_input_size", "http_max_json_size", "slow_reader_timeout_secs"),
        *("max_connections", "max_requests", "max_request_bytes"),
    )
    flags["http_address"].help = "the address to serve on (default: the YAML's hostname)"
    flags["http_port"].help = "the port to serve on; 0 takes any (default: the YAML's port)"
    flags["max_requests"].help = str(flags["max_requests"].help).replace(", for each model", "")
    return parser
