"""Loads a server's certificate, and puts TLS on a connection, for any protocol."""

import ssl
from pathlib import Path

import trio

from tercet.server.net.connection import Connection
from tercet.server.net.port import PortError

Stream = Connection | trio.SSLStream[Connection]


def load_context(
    certificate: Path, key: Path, protocol: str, authority: Path | None = None
) -> ssl.SSLContext:
    """Load a context whose ALPN offers only `protocol`. Raises `PortError`.

    With an `authority`, each client needs a certificate that it has signed.
    """
    try:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority)
    except OSError as error:
        raise PortError(f"cannot use the root certificate {authority}: {error}") from None
    context.verify_mode = ssl.CERT_NONE if authority is None else ssl.CERT_REQUIRED
    context.set_alpn_protocols([protocol])
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise PortError(
            f"cannot use the certificate {certificate} with the key {key}: {error}\n"
            "hint: both must be PEM files, and the key must have no password"
        ) from None
    return context


def secured(connection: Connection, context: ssl.SSLContext | None) -> Stream:
    if context is None:
        return connection
    return trio.SSLStream(connection, context, server_side=True, https_compatible=True)
