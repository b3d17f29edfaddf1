"""Parses the arguments of `tercet infer`. It imports little, so that `--help` answers at once."""

import argparse
import json
from collections.abc import Sequence

from tercet.server.net.addresses import parse_url
from tercet.server.settings.values import number, parsed
from tercet.server.system.exit_status import run_quietly

_EPILOG = """\
inputs:
  NAME=TEXT    text for a BYTES input; for any other, numbers such as 1,2,3 or [[1,2],[3,4]]
  NAME:=JSON   JSON for any input, such as '["one", "two"]'
  NAME@FILE    a .npy or .json file; for a BYTES input, any other file is one element.
               The file - is standard input.
  A name that is repeated gets a row for each value. Types come from the model, and dimensions of
  size 1 are added where it needs them.

example: tercet infer add_sub INPUT0=1,2,3,4 INPUT1@ones.npy
example: tercet infer embed text='A cat sits.' text='A kitten rests.' --json
"""


def main(arguments: Sequence[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    return run_quietly(lambda: _run(options))


def _run(options: argparse.Namespace) -> int:
    import trio

    from tercet.server.cli.infer.run import run

    return trio.run(run, options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tercet infer",
        description="Send one request to a running server, and print each response as it comes.\n"
        "With no inputs, say what the model takes. Ctrl-C cancels the request.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="the model's name")
    add("inputs", metavar="INPUT", nargs="*", default=[], help="NAME=TEXT, NAME:=JSON or NAME@FILE")
    text = "the server's HTTP port (default: %(default)s)"
    add("--url", type=parsed(parse_url), default="http://localhost:8000", help=text)
    text = "the version to call (default: the highest)"
    add("--model-version", type=number(int, 0), metavar="N", help=text)
    for name, kind, metavar, text in (
        ("--output", str, "NAME", "ask for this output, and not for all"),
        ("--parameter", _parameter, "KEY=VALUE", "a request parameter, such as deadline_ms=500"),
        ("--header", _header, "NAME:VALUE", "an HTTP header"),
    ):
        text += "; may be repeated"
        add(name, type=kind, metavar=metavar, help=text, action="append", default=[])
    add("--json", action="store_true", help="print each response in full, as a line of JSON")
    return parser


def _parameter(text: str) -> tuple[str, bool | int | float | str]:
    """Read the value as JSON if that gives a number, a boolean or a string, or else as text."""
    key, value = _pair(text, "=")
    try:
        given = json.loads(value)
    except (ValueError, RecursionError):
        return key, value
    return key, given if isinstance(given, bool | int | float | str) else value


def _header(text: str) -> tuple[str, str]:
    name, value = _pair(text, ":")
    return name, value.strip()


def _pair(text: str, separator: str) -> tuple[str, str]:
    key, found, value = text.partition(separator)
    if not key or not found:
        raise argparse.ArgumentTypeError(
            f"expected a name, {separator!r} and a value; got {text!r}"
        )
    return key, value
