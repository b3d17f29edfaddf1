"""The `tercet` command, which hands its arguments to the module of a subcommand."""

import argparse
import sys
from importlib import import_module
from typing import NoReturn

import tercet

# Each module, in this package, has `main(arguments) -> int` and is imported only when it is used.
COMMANDS = {
    "serve": ("serve", "serve model repositories, or the bundled examples"),
    "check": ("check", "report what is wrong with a repository, without serving it"),
    "init": ("init.command", "write a working model, with a test"),
    "infer": ("infer.command", "send a request to a running server, and print the answer"),
    "worker": ("worker", "offer a repository's models to one or more front ends"),
    "dynamo": ("dynamo", "offer a repository's models to an NVIDIA Dynamo front end"),
    "llm": ("llm", "serve a language model on OpenAI's routes"),
    "disaggregated": ("disaggregated", "serve one across context and generation servers"),
    "trace": ("trace", "check an event log against the cancellation contract"),
    "simulate": ("simulate", "run the scheduler on a scenario, under a mock clock"),
    "explore": ("explore", "check the contract in every ordering of a small scenario"),
    "stress": ("stress", "send generated requests and hang-ups to a running server"),
}


def main() -> NoReturn:
    module, _ = COMMANDS[_parser().parse_args(sys.argv[1:2]).command]
    try:
        sys.exit(import_module(f"tercet.server.cli.{module}").main(sys.argv[2:]))
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tercet",
        description="An inference server in which work stops when its caller leaves.",
        epilog="example: tercet init hello && tercet serve --model-repository=models",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"tercet {tercet.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, description) in COMMANDS.items():
        commands.add_parser(name, help=description)
    return parser
