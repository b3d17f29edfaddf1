"""Derives command-line flags from the fields of `Settings`, and `Settings` from those flags."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from tercet.server.settings import triton, values
from tercet.server.settings.checks import check_flags, flag_name
from tercet.server.settings.fields import Settings
from tercet.server.settings.option import Group, Option

_FIELDS = {field.name: field for field in dataclasses.fields(Settings) if field.metadata}
_METAVARS = {bool: "BOOL", int: "N", float: "N", Path: "FILE", str: "NAME"}


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, *Group)
    triton.add_triton_flags(parser)


def add_settings(parser: argparse.ArgumentParser, *wanted: str) -> dict[str, argparse.Action]:
    """Add the flag of each field or `Group` that is named. Return them by their fields' names.

    A flag that is not given stays out of the parser's result, so that its field's default holds.
    """
    headings = {group: parser.add_argument_group(group) for group in Group}
    flags = {}
    for name, field in _FIELDS.items():
        option: Option = field.metadata["option"]
        if name in wanted or option.group in wanted:
            flags[name] = headings[option.group].add_argument(
                flag_name(name), *option.aliases, **_keywords(field, option)
            )
    return flags


def parse_with_paths(parser: argparse.ArgumentParser, arguments: list[str]) -> dict[str, Any]:
    """Parse flags among paths. A switch, as in `--reload model.py`, takes no path as its value."""
    switches = {flag_name(name) for name, field in _FIELDS.items() if field.type is bool}
    words = [
        f"{word}=true" if word in switches and values.is_path(following) else word
        for word, following in zip_longest(arguments, arguments[1:], fillvalue="")
    ]
    return vars(parser.parse_intermixed_args(words))


def take_settings(parser: argparse.ArgumentParser, options: dict[str, Any]) -> Settings:
    """Move the settings out of a parser's result. Flags that conflict are a usage error."""
    notes = triton.translate(parser, options)
    given = {name: options.pop(name) for name in _FIELDS if name in options}
    if given.get("reload"):
        given = {"model_control_mode": "poll", "exit_on_error": False} | given
    check_flags(parser, given)
    return Settings(**given, notes=notes)


def _keywords(field: dataclasses.Field[Any], option: Option) -> dict[str, Any]:
    """Return the keywords of `add_argument` for a field."""
    kind: Any = field.type
    keywords: dict[str, Any] = {"default": argparse.SUPPRESS, "help": option.help}
    if get_origin(kind) is Sequence:
        keywords |= {"action": "append", "help": f"{option.help}; may be repeated"}
    if get_origin(kind) in (Sequence, UnionType):
        kind = get_args(kind)[0]
    if option.default_text or field.default not in (None, ()):
        keywords["help"] += f" (default: {option.default_text or str(field.default).lower()})"
    if get_origin(kind) is Literal:
        return keywords | {"type": values.choice(get_args(kind)), "choices": get_args(kind)}
    parse: Callable[[str], object] = kind
    if option.parse is not None:
        parse = values.parsed(option.parse)
    elif kind is bool:
        parse = values.boolean
        keywords |= {"nargs": "?", "const": True}
    elif kind in (int, float):
        parse = values.number(kind, option.min, option.max)
    return keywords | {"type": parse, "metavar": option.metavar or _METAVARS[kind]}
