"""Parses the addresses and URLs that people write. Each parser raises `ValueError`."""

import re
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple, Self
from urllib.parse import SplitResult, urlsplit

_HOST_AND_PORT = re.compile(r"(?:([\w.-]+)|\[([\w:.%-]+)\])(?::([0-9]{0,5}))?")


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = 0) -> Self:
        """Parse `HOST:PORT`. The port may be left out if there is a `default_port`."""
        if found := _HOST_AND_PORT.fullmatch(text.strip()):
            name, ipv6, port = found[1], found[2], int(found[3] or default_port)
            with suppress(ValueError):
                if ipv6:
                    IPv6Address(ipv6)
                elif re.fullmatch(r"\d+(\.\d+){3}", name):
                    IPv4Address(name)
                else:
                    name.encode("idna")  # A lookup would fail on a name that this refuses.
                if 0 < port < 65536:
                    return cls(ipv6 or name.lower(), port)
        raise ValueError(f"expected HOST:PORT, such as 10.0.0.5:8003 or [::1]:8003; got {text!r}")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_url(text: str, schemes: tuple[str, ...] = ("http", "https")) -> SplitResult:
    """Parse a server's URL. Its scheme is http if it names none."""
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        has_port = url.port is not None
        if url.scheme not in schemes or not url.hostname:
            *others, last = (f"{scheme}://" for scheme in schemes)
            raise ValueError(f"expected {', '.join(others)} or {last}, and then HOST:PORT")
        if url.query or url.fragment or "@" in url.netloc:
            raise ValueError("a query, a fragment or a user name is not supported")
        if not (text.isascii() and text.isprintable()) or " " in text:
            raise ValueError("only ASCII without spaces is allowed")
        if url.scheme.startswith("grpc") and (not has_port or url.path.strip("/")):
            raise ValueError("gRPC needs a port, and takes no path")
        Address.parse(url.netloc, 80)
    except ValueError as error:
        raise ValueError(f"{text!r}: {error}") from None
    return url


def normal_url(text: str) -> str:
    """Return `SCHEME://HOST:PORT` for a URL that has a port and no path."""
    with suppress(ValueError):
        if (url := parse_url(text.strip())).path in ("", "/"):
            return f"{url.scheme}://{Address.parse(url.netloc)}"
    raise ValueError(f"{text!r} is not an address such as localhost:8001")
