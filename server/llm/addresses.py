"""A server's address, as a YAML or a flag gives it."""

import re

_URL = re.compile(r"(https?://)?([\w.-]+|\[[\da-fA-F:.]+\]):(\d{1,5})/?", re.ASCII)


def normal_url(text: str) -> str:
    """From `host:port`, with or without a scheme. Raises `ValueError`."""
    if not (found := _URL.fullmatch(text.strip())) or not 0 < int(found[3]) < 65536:
        raise ValueError(f"{text!r} is not an address such as localhost:8001")
    return f"{found[1] or 'http://'}{found[2]}:{int(found[3])}"
