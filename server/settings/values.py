"""Parsers for the values of flags."""

import argparse
import os
import re
from collections.abc import Callable, Sequence

_ORIGIN = re.compile(r"([a-z][\w+.-]*)://([\w.-]+|\[[\da-f:.]+])(?::(\d+))?/?", re.ASCII)
_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def parsed(parse: Callable[[str], object]) -> Callable[[str], object]:
    """Wrap a parser so that argparse shows the message of its `ValueError`."""

    def parsed(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parsed


def checked(parse: Callable[[str], object]) -> Callable[[str], str]:
    """Return a parser that keeps the text, once `parse` has accepted it."""

    def check(text: str) -> str:
        parse(text)
        return text

    return check


def choice(choices: Sequence[str]) -> Callable[[str], str]:
    """Return a parser that respells a choice, ignoring case and taking `-` for `_`."""
    spellings = {name.lower(): name for name in choices}
    return lambda text: spellings.get(text.lower().replace("-", "_"), text)


def pattern(text: str) -> re.Pattern[str]:
    """Compile a regular expression. As in Triton, case matters only after `(?-i)`."""
    exact = text.startswith("(?-i)")
    try:
        return re.compile(text.removeprefix("(?-i)"), 0 if exact else re.IGNORECASE)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None


def resource(text: str) -> tuple[str, int, int | None]:
    """Return a resource's name, count and device."""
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


def is_path(text: str) -> bool:
    """Whether a word after a switch is a path, and not the switch's value, however misspelt."""
    return text.lower() not in _BOOLEANS and ("." in text or "/" in text or os.path.lexists(text))


def origin(text: str) -> str:
    """Return the origin as a browser would send it."""
    if text == "*":
        return text
    found = _ORIGIN.fullmatch(text.lower())
    if found is None:
        raise ValueError(f"expected SCHEME://HOST[:PORT] in ASCII, with no path, got {text!r}")
    scheme, host, port = found.groups()
    is_default = (scheme, port) in (("http", "80"), ("https", "443"))
    return f"{scheme}://{host}" if port is None or is_default else f"{scheme}://{host}:{port}"


def verbosity(text: str) -> float:
    """Parse a number or, as Triton does, true for 1 and false for 0."""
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
