"""A server's address, as a YAML or a flag gives it."""

import re
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address

_URL = re.compile(r"(https?://)?([\w.-]+|\[[\da-fA-F:.]+\]):(\d{1,5})/?", re.ASCII)


def normal_url(text: str) -> str:
    """From `host:port`, with or without a scheme. Raises `ValueError`."""
    if (found := _URL.fullmatch(text.strip())) and 0 < int(found[3]) < 65536:
        scheme, host, port = found.groups("http://")
        with suppress(ValueError):
            if host.startswith("["):
                IPv6Address(host[1:-1])
            elif re.fullmatch(r"\d+(\.\d+){3}", host):
                IPv4Address(host)
            return f"{scheme}{host}:{int(port)}"
    raise ValueError(f"{text!r} is not an address such as localhost:8001")
