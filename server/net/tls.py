"""Loads a server's certificate, and puts TLS on a connection, for any protocol."""

import ssl
from pathlib import Path

import trio

from tercet.server.net.batched_io import CHUNK
from tercet.server.net.connection import Connection
from tercet.server.net.port import PortError


class TlsStream(trio.abc.Stream):
    """The server's end of TLS. One task may receive while another sends.

    `trio.SSLStream` takes locks and turns of the loop for each call, since it allows renegotiation.
    Without that a receive never has to send, so `encrypt` and `decrypt` can be plain functions.
    """

    def __init__(self, connection: Connection, context: ssl.SSLContext) -> None:
        self.transport_stream = connection  # Hypercorn uses the names that `trio.SSLStream` has.
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self.selected_alpn_protocol = self._ssl.selected_alpn_protocol
        self._handshake = trio.Lock()
        self._is_open = self._has_ended = False

    async def do_handshake(self) -> None:
        connection = self.transport_stream
        async with self._handshake:
            while not self._is_open:
                try:
                    self._ssl.do_handshake()
                except ssl.SSLWantReadError:
                    await connection.send_now(self._outgoing.read())
                    if not (data := await connection.receive_some()):
                        raise trio.BrokenResourceError from None
                    self._incoming.write(data)
                except ssl.SSLError as error:
                    await connection.send_now(self._outgoing.read())  # An alert says why.
                    raise trio.BrokenResourceError from error
                else:
                    await connection.send_now(self._outgoing.read())
                    self._is_open = True

    @property
    def holds_input(self) -> bool:
        """Whether a receive might return without reading the socket."""
        return bool(self._incoming.pending or self._ssl.pending() or self._has_ended)

    def encrypt(self, data: bytes | bytearray | memoryview) -> bytes:
        try:
            self._ssl.write(data)
        except ssl.SSLError as error:
            raise trio.BrokenResourceError from error
        return self._outgoing.read()

    def decrypt(self, data: bytes, most: int = CHUNK) -> bytes:
        """Take bytes from the socket, and return up to `most` of the text that is now whole."""
        self._incoming.write(data)
        text = b""
        try:
            while len(text) < most and self.holds_input and not self._has_ended:
                text += (record := self._ssl.read(most - len(text)))
                self._has_ended = not record
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self._has_ended = True
        except ssl.SSLError as error:
            raise trio.BrokenResourceError from error
        if self._outgoing.pending > CHUNK:  # The peer keeps asking for what TLS must answer.
            raise trio.BrokenResourceError
        return text

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if not self._is_open:
            await self.do_handshake()
        data = b""
        if self.holds_input:
            await trio.lowlevel.checkpoint()
        while not ((text := self.decrypt(data, max_bytes or CHUNK)) or self._has_ended):
            if not (data := await self.transport_stream.receive_some()):
                break
        return text

    async def receive_into(self, buffer: memoryview) -> int:
        text = await self.receive_some(min(len(buffer), CHUNK))
        buffer[: len(text)] = text
        return len(text)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await trio.lowlevel.checkpoint()
        await self.send_now(data)

    async def send_now(self, data: bytes | bytearray | memoryview, *, more: bool = False) -> None:
        """Encrypt and send in pieces, so that a large message is not copied whole."""
        if not self._is_open:
            await self.do_handshake()
        for start in range(0, len(data), CHUNK):
            if start:
                await trio.lowlevel.checkpoint()
            piece = self.encrypt(memoryview(data)[start : start + CHUNK])
            await self.transport_stream.send_now(piece, more=more)

    async def wait_send_all_might_not_block(self) -> None:
        await self.transport_stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self.transport_stream.aclose()


Stream = Connection | TlsStream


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
    context.options |= ssl.OP_NO_RENEGOTIATION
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
    return connection if context is None else TlsStream(connection, context)
