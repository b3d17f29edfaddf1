"""TLS, for any protocol."""

import ssl
from pathlib import Path

import trio

from tercet.server.net.connection import Connection
from tercet.server.net.port import PortError


def load_context(certificate: Path, key: Path, protocol: str) -> ssl.SSLContext:
    """`protocol` is the only one that ALPN offers. Raises `PortError`."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols([protocol])
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise PortError(
            f"cannot use the certificate {certificate} with the key {key}: {error}\n"
            "hint: both must be PEM files, and the key must have no password"
        ) from None
    return context


def secured(
    connection: Connection, context: ssl.SSLContext | None
) -> Connection | trio.SSLStream[Connection]:
    if context is None:
        return connection
    return trio.SSLStream(connection, context, server_side=True, https_compatible=True)
