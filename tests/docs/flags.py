"""Writes docs/reference/flags.md from each command's own parser: `python -m tests.docs.flags`."""

import argparse
import inspect
import re
import textwrap
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest import mock

from tercet.server.cli.main import COMMANDS
from tercet.server.settings import triton
from tercet.server.settings.option import Group

PAGE = Path(__file__).parents[2] / "docs/reference/flags.md"
INTRODUCTION = """\
# Flags

<!-- `python -m tests.docs.flags` writes this page. Change the flag's declaration, and run that. -->

This page lists the flags of every command, as `tercet COMMAND --help` does. A `BOOL` is `true`,
`on`, `1`, `false`, `off` or `0`, and the flag alone means true. A number is from 0 to 2^40 unless
its row gives a range. "Memory" is the machine's, or the server's cgroup limit if that is lower.

## tercet serve

Each flag but `--api-key` and the `--log` ones is also a keyword of `tercet.open_server`, with `_`
for `-`. A `PATH` without a flag, as in `tercet serve model.py`, is a `--model-repository`."""


def parser_of(command):
    """Return the parser that prints the command's help."""
    module = import_module(f"tercet.server.cli.{COMMANDS[command][0]}")
    patch = mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True)
    with patch as print_help, suppress(SystemExit):
        module.main(["--help"])
    return print_help.call_args.args[0]


def shown(actions):
    return [a for a in actions if a.help != argparse.SUPPRESS and a.dest != "help"]


def large(number):
    is_power = number >= 2**32 and number.bit_count() == 1
    return f"2^{number.bit_length() - 1}" if is_power else number


def row(action):
    text, _, default = (action.help % vars(action)).partition(" (default: ")
    value = "{" + ",".join(action.choices) + "}" if action.choices else action.metavar
    value = value or ("" if action.nargs == 0 else action.dest.upper())
    names = [f"{name} {value}".strip() for name in action.option_strings] or [value]
    if getattr(action.type, "__name__", "") == "number":
        bounds = inspect.getclosurevars(action.type).nonlocals
        if bounds["most"] != 2**40:
            text += f"; from {bounds['least']} to {large(bounds['most'])}"
        elif bounds["least"]:
            text += f"; at least {bounds['least']}"
    default = "required" if action.required and action.nargs != "*" else default.removesuffix(")")
    text = re.sub(r"(?<![`\w-])--[\w-]+(=\S+)?|\S+://[^\s,]*(,\S+)?", r"`\g<0>`", text)
    flags = ", ".join(f"`{name}`" for name in names).replace(",", ", " if action.choices else ",")
    return f"| {flags} | {default} | {text} |"


def table(actions):
    return "\n".join(["| Flag | Default | Meaning |", "|---|---|---|", *map(row, actions)])


def paragraph(text):
    return textwrap.fill(text, 110, break_on_hyphens=False, break_long_words=False)


def listed(flags):
    return ", ".join(f"`--{flag.removeprefix('--')}`" for flag in flags)


def render():
    serve = parser_of("serve")
    groups = {group.title: shown(group._group_actions) for group in serve._action_groups}
    parts = [INTRODUCTION, table(a for a in groups["options"] if a.dest == "api_key")]
    for title in Group:
        heading = title.partition(",")[0]
        parts += [f"### {heading[0].upper()}{heading[1:]}", table(groups[title])]
    refused = "; ".join(f"`--{name}`, since {why}" for name, why in triton.REFUSED.items())
    parts += [
        "### Triton's other flags",
        paragraph(
            "`--cache-config local,size=BYTES` is `--response-cache-byte-size`, and "
            f"{listed(f'trace-{name}' for name in triton.OLD_TRACE)} are older spellings of "
            f"`--trace-config`. These are refused unless they are false: {refused}."
        ),
        paragraph(f"These have no effect, and the log says so: {listed(triton.WITHOUT_EFFECT)}."),
    ]
    settings = {row(action) for action in shown(serve._actions)}
    for command in list(COMMANDS)[1:]:
        parser = parser_of(command)
        actions = shown(parser._actions)
        text = parser.description
        if shared := [a.option_strings[0] for a in actions if row(a) in settings]:
            text += f" It shares these flags with `serve`: {listed(shared)}."
        own = [action for action in actions if row(action) not in settings]
        parts += [f"## tercet {command}", paragraph(text), table(own)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
