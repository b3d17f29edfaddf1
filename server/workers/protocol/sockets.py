"""Helpers for a non-blocking socket, with or without TLS.

The link does not use Trio's streams, which can be written only with `await`. A worker must be able
to report a start synchronously, before the model runs.
"""

import socket
import ssl

import trio

from tercet.model_repo.ipc.linux import TCP_NOTSENT_LOWAT
from tercet.server.workers.protocol.frames import LinkError

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
# A cancel waits behind whatever the kernel has not sent, which by default may be megabytes.
_UNSENT_BYTES = 128 << 10


def adopt(
    sock: socket.socket | trio.socket.SocketType, tls: ssl.SSLContext | None, host: str | None
) -> socket.socket:
    """Duplicate a connected socket for the link. The end that dialled gives the peer's `host`."""
    copy = socket.fromfd(sock.fileno(), sock.family, sock.type)
    copy.setblocking(False)
    copy.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    copy.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    if tls is None:
        return copy
    with copy:  # Wrapping takes its descriptor.
        return tls.wrap_socket(
            copy, server_side=host is None, server_hostname=host, do_handshake_on_connect=False
        )


async def start_tls(sock: socket.socket) -> None:
    while isinstance(sock, ssl.SSLSocket):
        try:
            sock.do_handshake()
            return
        except ssl.SSLWantReadError:
            await trio.lowlevel.wait_readable(sock)
        except ssl.SSLWantWriteError:
            await trio.lowlevel.wait_writable(sock)


async def send_all(sock: socket.socket, data: bytes) -> None:
    while data:
        try:
            data = data[sock.send(data) :]
        except WOULD_BLOCK:
            await trio.lowlevel.wait_writable(sock)


async def receive_exactly(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        try:
            if not (more := sock.recv(size - len(data))):
                raise LinkError("it closed the connection")
            data += more
        except WOULD_BLOCK:
            await trio.lowlevel.wait_readable(sock)
    return data
