"""One flag, and the kinds of value that it can take."""

import argparse
import re
from collections.abc import Callable
from typing import Any

from tercet.server.settings.fields import Settings

_ORIGIN = re.compile(r"([a-z][\w+.-]*)://([\w.-]+|\[[\da-f:.]+])(?::(\d+))?/?", re.ASCII)
_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def flag(group: Any, name: str, kind: Callable[[str], object], metavar: str, text: str) -> None:
    default = getattr(Settings(), name.replace("-", "_"))
    if default is not None:
        text += f" (default: {str(default).lower()})"
    bare = {"nargs": "?", "const": True} if kind is boolean else {}
    group.add_argument(f"--{name}", type=kind, metavar=metavar, help=text, **bare)


def repeated(group: Any, name: str, kind: Callable[[str], object], metavar: str, text: str) -> None:
    text += "; may be repeated"
    group.add_argument(f"--{name}", action="append", type=kind, metavar=metavar, help=text)


def parsed(parse: Callable[[str], object]) -> Callable[[str], object]:
    """Show the message of a `ValueError`, which argparse would hide."""

    def parsed(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parsed


def resource(text: str) -> tuple[str, int, int | None]:
    if not (found := re.fullmatch(r"([^:]+):([0-9]{1,10})(?::([0-9]{1,10}))?", text)):
        raise argparse.ArgumentTypeError(
            "--rate-limit-resource option format is '<resource_name>:<count>:<device>' or "
            f"'<resource_name>:<count>'. Got {text!r}"
        )
    return found[1], int(found[2]), None if found[3] is None else int(found[3])


def boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}")
    return _BOOLEANS[text.lower()]


def origin(text: str) -> str:
    """As a browser would send it. Raises `ValueError`."""
    if text == "*":
        return text
    found = _ORIGIN.fullmatch(text.lower())
    if found is None:
        raise ValueError(f"expected SCHEME://HOST[:PORT] in ASCII, with no path, got {text!r}")
    scheme, host, port = found.groups()
    is_default = (scheme, port) in (("http", "80"), ("https", "443"))
    return f"{scheme}://{host}" if port is None or is_default else f"{scheme}://{host}:{port}"


def verbosity(text: str) -> float:
    """A number, or as in Triton, true for 1 and false for 0."""
    return int(_BOOLEANS[text.lower()]) if text.lower() in _BOOLEANS else number(int, 0)(text)


def number(
    kind: type[int] | type[float], least: float, most: float = 2**40
) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(
                f"expected a number from {least} to {most}, got {text}"
            )
        return value

    return number
