"""Addresses and the token, as people write them."""

import logging
import os
from typing import NamedTuple
from urllib.parse import urlsplit

log = logging.getLogger("tercet")

TOKEN_VARIABLE = "TERCET_WORKER_TOKEN"
_SHORT_TOKEN = 16


class WorkerError(Exception):
    """A worker cannot serve, and to wait would not help. The message says what to change."""


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int | None = None) -> "Address":
        """Raises `ValueError`."""
        try:
            parts = urlsplit(f"//{text.strip()}")
            host, port = parts.hostname, default_port if parts.port is None else parts.port
            if host and port and parts.netloc == text.strip() and "@" not in text:
                host.encode("idna")  # As a lookup would.
                if host.isprintable() and " " not in host:
                    return cls(host, port)
        except ValueError:
            pass
        raise ValueError(f"expected HOST:PORT, such as 10.0.0.5:8003 or [::1]:8003; got {text!r}")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Cluster(NamedTuple):
    """Where in which etcd the front ends of one group are listed."""

    members: tuple[Address, ...]
    prefix: str

    @classmethod
    def parse(cls, url: str) -> "Cluster":
        """Raises `ValueError`."""
        scheme, _, rest = url.strip().partition("://")
        hosts, _, group = rest.partition("/")
        try:
            if scheme == "etcd":
                members = tuple(Address.parse(host, 2379) for host in hosts.split(","))
                return cls(members, f"/{group.strip('/') or 'tercet'}/front-ends/")
        except ValueError:
            pass
        raise ValueError(f"expected etcd://HOST[:PORT][,HOST[:PORT]...][/GROUP]; got {url!r}")


def read_token(given: str | None = None) -> bytes:
    """Raises `WorkerError`. Space around it, such as a final newline, is no part of it."""
    token = (os.environ.get(TOKEN_VARIABLE, "") if given is None else given).strip()
    if not token:
        raise WorkerError(
            f"{TOKEN_VARIABLE} is not set, and both ends of a link must prove that they hold it\n"
            "hint: give front ends and workers the same secret, such as from `openssl rand -hex 32`"
        )
    if len(token) < _SHORT_TOKEN:
        log.warning("%s has under %d characters, and can be guessed", TOKEN_VARIABLE, _SHORT_TOKEN)
    return os.fsencode(token)
