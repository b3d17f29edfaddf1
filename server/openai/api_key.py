"""`--api-key`, which makes a server ask its callers for OpenAI's bearer token.

The key becomes a rule of restricted access, so it also guards Triton's routes to the same model.
`Access` compares it in constant time, and `OpenAiRoutes` refuses in OpenAI's shape.
"""

import argparse
import os
import re
from dataclasses import replace
from typing import Any

from tercet.server.settings.fields import Settings
from tercet.server.settings.restricted_apis import Api, Rule

KEY_VARIABLE = "TERCET_API_KEY"
KEY_HEADER = "Authorization"


def add_api_key_flag(parser: argparse.ArgumentParser) -> None:
    text = f"ask clients for this key (default: {KEY_VARIABLE}, which other users cannot read)"
    parser.add_argument("--api-key", metavar="KEY", default=None, help=text)


def take_api_key(parser: argparse.ArgumentParser, options: dict[str, Any]) -> str | None:
    """Move the key out of a parser's result, or else read it from the environment."""
    source, key = "--api-key", options.pop("api_key")
    if key is None:
        source, key = KEY_VARIABLE, os.environ.get(KEY_VARIABLE)
    try:
        return None if key is None else clean_key(key, source)
    except ValueError as error:
        parser.error(str(error))


def clean_key(key: str, source: str) -> str:
    """Return the key as a header carries it. A `ValueError` never quotes the key.

    An empty key is an error, since a script's unset variable must not leave a server open.
    """
    if not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise ValueError(f"{source} must be one or more ASCII letters, digits or punctuation marks")
    return key


def requiring_key(settings: Settings, key: str | None) -> Settings:
    """Ask for the key on every API but health. A rule that the settings already have wins."""
    if key is None:
        return settings
    rule = Rule(tuple(api for api in Api if api is not Api.HEALTH), KEY_HEADER, f"Bearer {key}")
    return replace(
        settings,
        http_restricted_api=(rule, *settings.http_restricted_api),
        grpc_restricted_protocol=(rule, *settings.grpc_restricted_protocol),
    )
