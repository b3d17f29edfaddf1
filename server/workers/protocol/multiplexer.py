"""Carries every channel of a link over one socket, with heartbeats, after the handshake."""

import socket
from collections.abc import Callable
from typing import Generic, TypeVar

import trio

from tercet.server.workers.protocol.frames import FRAME_SIZE, LinkError, Packer, Unpacker
from tercet.server.workers.protocol.handshake import Terms
from tercet.server.workers.protocol.messages import Heartbeat
from tercet.server.workers.protocol.sockets import WOULD_BLOCK

_BEATS = 5  # Each end sends this many heartbeats in one timeout.
_TLS_RECORD = 16 << 10

M = TypeVar("M")


class Multiplexer(Generic[M]):
    """Messages that are sent in one turn of the event loop are written together, unless flushed."""

    def __init__(self, sock: socket.socket, messages: object, terms: Terms) -> None:
        self._timeout, limit = terms
        self._socket = sock
        self._packer = Packer(limit)
        self._unpacker = Unpacker[M | Heartbeat](messages | Heartbeat, limit)
        self._unsent: bytes | memoryview = b""
        self._writer = trio.lowlevel.ParkingLot()
        self._is_idle = False
        self._scope = trio.CancelScope()
        self._ending = ""
        self._silent_beats = 0
        self._last_beat = trio.current_time()
        self._longest_pause = 0.0

    def send(self, channel: int, message: object) -> None:
        """Queue a message. Raises `TooLongError` if the other end would refuse it."""
        self._packer.add(channel, message)
        if self._is_idle:
            self._wake_writer()

    def send_urgent(self, channel: int, message: object) -> None:
        """Queue a short message ahead of any work, even of a tensor that is half sent."""
        self._packer.add_urgent(channel, message)
        if self._is_idle:
            self._wake_writer()

    def flush(self) -> None:
        """Write a frame now, as far as the socket takes it."""
        if not self._unsent and self._packer:
            self._unsent = memoryview(self._packer.take())
        try:
            while self._unsent:  # TLS may take one record at a time.
                self._unsent = self._unsent[self._socket.send(self._unsent) :] or b""
        except WOULD_BLOCK:
            pass
        except OSError:  # The reader reports the failure, after the peer's last messages.
            self._unsent = b""

    def close(self, reason: str) -> None:
        self._ending = self._ending or reason
        self._scope.cancel()

    async def run(self, handle: Callable[[int, M], None], *, fenced: bool = False) -> str:
        """Pass each message to `handle` until the link ends, and return why it ended.

        `handle` may raise `LinkError`. An end that is `fenced` handles nothing once it has been
        silent for so long that its peer may have given its work to another.
        """
        with self._scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write)
                nursery.start_soon(self._send_heartbeats)
                try:
                    await self._read(handle, fenced)
                except LinkError as error:
                    self.close(str(error))
                except OSError as error:
                    self.close(f"the connection failed: {error}")
        return self._ending

    async def _read(self, handle: Callable[[int, M], None], fenced: bool) -> None:
        chunk = memoryview(bytearray(FRAME_SIZE + _TLS_RECORD))
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            if fenced:
                self._check_fence()
            self._handle(self._unpacker.feed(self._receive(chunk)), handle)

    def _receive(self, chunk: memoryview) -> memoryview:
        """Read whole TLS records. Half of one would stay in OpenSSL, where epoll cannot see it."""
        size = 0
        try:
            while size <= FRAME_SIZE:
                size += (more := self._socket.recv_into(chunk[size:]))
                if not size:
                    raise LinkError("it closed the connection")
                self._silent_beats = 0
                if more != _TLS_RECORD:
                    break
        except WOULD_BLOCK:
            pass
        return chunk[:size]

    def _handle(
        self, messages: list[tuple[int, M | Heartbeat]], handle: Callable[[int, M], None]
    ) -> None:
        """Dispatch messages. In `_read`, these variables would keep tensors alive as it waits."""
        for channel, message in messages:
            if type(message) is not Heartbeat:
                handle(channel, message)  # type: ignore[arg-type]

    async def _write(self) -> None:
        while True:
            self.flush()
            if self._unsent:
                await trio.lowlevel.wait_writable(self._socket)
            elif self._packer:
                await trio.lowlevel.checkpoint()
            else:
                self._is_idle = True
                await self._writer.park()

    def _wake_writer(self) -> None:
        self._is_idle = False
        self._writer.unpark()

    async def _send_heartbeats(self) -> None:
        # Silence is counted in our own heartbeats, so that our pause is not blamed on the peer.
        while self._silent_beats <= _BEATS:
            self.send_urgent(0, Heartbeat())
            await trio.sleep(self._timeout / _BEATS)
            self._silent_beats += 1
            self._longest_pause = max(self._longest_pause, trio.current_time() - self._last_beat)
            self._last_beat = trio.current_time()
        self.close(f"it was silent for {self._timeout:g} s")

    def _check_fence(self) -> None:
        pause = max(self._longest_pause, trio.current_time() - self._last_beat)
        if pause > self._timeout:
            raise LinkError(f"this process stood still for {pause:.1f} s")
