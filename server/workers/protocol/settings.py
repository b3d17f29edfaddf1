"""Parses a link's settings: addresses, the URL of an etcd cluster, and the token."""

import logging
import os
import ssl
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

log = logging.getLogger("tercet")

TOKEN_VARIABLE = "TERCET_WORKER_TOKEN"
_SHORT_TOKEN = 16


class WorkerError(Exception):
    """A worker cannot serve, and waiting would not help. The message says what to change."""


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


class TlsFiles(NamedTuple):
    """PEM files, under etcdctl's names. With no `cacert`, the system's authorities are trusted."""

    cacert: str | None = None
    cert: str | None = None
    key: str | None = None

    @classmethod
    def parse(cls, query: str) -> "TlsFiles":
        """Parse the query of an `etcds://` URL, and check its files. Raises `ValueError`."""
        files = {}
        for pair in filter(None, query.split("&")):
            name, _, path = pair.partition("=")
            if name not in cls._fields or name in files or not path:
                raise ValueError(f"expected cacert=, cert= and key=FILE, once each; got {pair!r}")
            files[name] = unquote(path)
        if "key" in files and "cert" not in files:
            raise ValueError("key=FILE needs cert=FILE")
        parsed = cls(**files)
        try:
            parsed.load()
        except OSError as error:
            raise ValueError(str(error)) from None
        return parsed

    def load(self) -> ssl.SSLContext:
        """Make a client's context from the files. Raises an `OSError` that names the bad file."""
        try:
            context = ssl.create_default_context(cafile=self.cacert)
        except OSError as error:
            raise OSError(f"cannot use {self.cacert} as a PEM certificate: {error}") from None
        if self.cert is not None:
            try:
                context.load_cert_chain(self.cert, self.key, password="")
            except OSError as error:
                raise OSError(
                    f"cannot use the certificate {self.cert} with the key {self.key or 'in it'}, "
                    f"which must be PEM and have no password: {error}"
                ) from None
        return context


class Cluster(NamedTuple):
    """An etcd cluster, and the key prefix under which one group's front ends are listed."""

    members: tuple[Address, ...]
    prefix: str
    tls: TlsFiles | None = None

    @classmethod
    def parse(cls, url: str) -> "Cluster":
        """Parse the value of `--discovery`. Raises `ValueError`."""
        scheme, _, rest = url.strip().partition("://")
        location, _, query = rest.partition("?")
        hosts, _, group = location.partition("/")
        members: tuple[Address, ...] = ()
        with suppress(ValueError):
            members = tuple(Address.parse(host, 2379) for host in hosts.split(","))
        if not members or scheme not in ("etcd", "etcds") or (query and scheme == "etcd"):
            raise ValueError(
                "expected etcd://HOST[:PORT][,HOST[:PORT]...][/GROUP], or for TLS "
                f"etcds://...[?cacert=FILE&cert=FILE&key=FILE]; got {url!r}"
            )
        tls = TlsFiles.parse(query) if scheme == "etcds" else None
        return cls(members, f"/{group.strip('/') or 'tercet'}/front-ends/", tls)


def read_token(given: str | None = None) -> bytes:
    """Return the token without surrounding space. Raises `WorkerError` if there is none."""
    token = (os.environ.get(TOKEN_VARIABLE, "") if given is None else given).strip()
    if not token:
        raise WorkerError(
            f"{TOKEN_VARIABLE} is not set, and both ends of a link must prove that they hold it\n"
            "hint: give front ends and workers the same secret, such as from `openssl rand -hex 32`"
        )
    if len(token) < _SHORT_TOKEN:
        log.warning("%s has under %d characters, and can be guessed", TOKEN_VARIABLE, _SHORT_TOKEN)
    return os.fsencode(token)
