"""Parses the `etcd://` URL at which front ends list themselves for their workers."""

import ssl
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

from tercet.server.net.addresses import Address


class TlsFiles(NamedTuple):
    """PEM files, under etcdctl's names. With no `cacert`, the system's authorities are trusted."""

    cacert: str | None = None
    cert: str | None = None
    key: str | None = None

    @classmethod
    def parse(cls, query: str) -> "TlsFiles":
        """Parse the URL's query, and check that its files load. Raises `ValueError`."""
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
        """Read the files as they are now. Raises `OSError`, which names the file."""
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
    """An etcd cluster, and the prefix of the keys that list one group's front ends."""

    members: tuple[Address, ...]
    prefix: str
    tls: TlsFiles | None = None

    @classmethod
    def parse(cls, url: str) -> "Cluster":
        """Parse the URL. Raises `ValueError`."""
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
