"""One accepted TCP connection, as a Trio stream."""

import math
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import TypeVar

import trio

from tercet.scheduler.tensors import STRIDE
from tercet.server.net.batched_io import CHUNK, BatchedIO

A = TypeVar("A")
T = TypeVar("T")
SendTimer = Callable[[float], AbstractContextManager[trio.CancelScope]]

IDLE_TIMEOUT = 600  # A connection may wait this long for its next request.
LARGE_SEND = 16 << 10  # A large response may be written in such pieces.
_MORE = int(socket.MSG_MORE)
_AFTER_EOF = 10
_LINGER = 10
_LINGER_IDLE = 0.5


class Connection(trio.abc.HalfCloseableStream):
    """Whatever serves it runs in `scope`, which is cancelled when the peer hangs up."""

    def __init__(
        self,
        sock: socket.socket,
        send_timeout: float,
        timer: SendTimer = trio.move_on_after,
        batched: BatchedIO | None = None,
    ) -> None:
        """`timer` times each wait in a large send, and may end it before `send_timeout`."""
        self.socket = sock
        self.scope = trio.CancelScope()
        self.batched = batched
        self.idle_since: float | None = None  # It is between requests, so a drain may close it.
        # It has no request, so it may be closed for want of descriptors. A receive ends that.
        self.is_unused = True
        # A peer that only stops sending looks just like one that has left. While this is set, it is
        # taken to be still reading.
        self.survives_eof = False
        self._has_eof = False
        self.admits_probe = False  # It is being refused, unless it brings a health probe.
        # This rough deadline is far cheaper to move at every request than the scope's.
        self.close_at = math.inf
        self._send_timeout = send_timeout
        self._timer = timer
        self._closed = False

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        return await self._receive(self.socket.recv, max_bytes or CHUNK)

    async def receive_into(self, buffer: memoryview) -> int:
        """Receive without a copy."""
        return await self._receive(self.socket.recv_into, buffer[:STRIDE])

    def receive_arrived(self, buffer: memoryview) -> int:
        """Receive what needs no wait, which may be nothing."""
        try:
            return self.socket.recv_into(buffer[:STRIDE])
        except OSError:
            return 0

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await trio.lowlevel.checkpoint()
        await self.send_now(data)

    async def send_now(self, data: bytes | bytearray | memoryview, *, more: bool = False) -> None:
        """Send all of the data. Unlike `send_all`, this is a checkpoint only if it has to wait.

        With `more`, the kernel keeps a short piece for the packet that the next send fills.
        """
        timer = self._timer if len(data) >= LARGE_SEND else trio.move_on_after
        while not self._closed:
            piece = data if len(data) <= STRIDE else memoryview(data)[:STRIDE]
            try:
                sent = self.socket.send(piece, _MORE if more else 0)
            except BlockingIOError:
                sent = 0
            except OSError as error:
                raise trio.BrokenResourceError from error
            if sent == len(data):
                return
            data = memoryview(data)[sent:]
            await self._wait_writable(timer)
        raise trio.ClosedResourceError

    async def wait_send_all_might_not_block(self) -> None:
        await self._wait_writable(trio.move_on_after)

    async def _wait_writable(self, timer: SendTimer) -> None:
        with timer(self._send_timeout):
            await trio.lowlevel.wait_writable(self.socket)
            return
        self.abort()
        raise trio.BrokenResourceError("the peer has stopped reading")

    async def send_eof(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        """End its use. The port closes the socket itself, after `linger`."""
        self._close()
        await trio.lowlevel.checkpoint()

    def abort(self) -> None:
        """Cancel its work, and wake even a task that has shielded its send."""
        self.scope.cancel()
        self._close()

    def on_eof(self) -> None:
        """The peer has closed its end, or half of it."""
        self._has_eof = True
        if self.survives_eof:
            self.close_at = min(self.close_at, trio.current_time() + _AFTER_EOF)
        else:
            self.abort()

    def cancel_on_eof(self) -> None:
        """Make a hang-up cancel the work that now begins. Raises if the peer has left already."""
        self.survives_eof = False
        if self._has_eof:
            self.abort()
            raise trio.BrokenResourceError

    def has_expired(self, now: float) -> bool:
        has_idled = self.idle_since is not None and self.idle_since + IDLE_TIMEOUT <= now
        return has_idled or self.close_at <= now

    def has_input(self) -> bool:
        try:
            return bool(self.socket.recv(1, socket.MSG_PEEK))
        except OSError:
            return False

    async def linger(self) -> None:
        """Discard what the peer is still sending: closing on it would reset our last answer."""
        await self.send_eof()
        self._closed = False
        self.is_unused = True
        end = trio.current_time() + _LINGER
        while True:
            self.scope.deadline = min(end, trio.current_time() + _LINGER_IDLE)
            if not await self.receive_some(16 * CHUNK):
                return

    async def _receive(self, call: Callable[[A], T], argument: A) -> T:
        while not self._closed:
            # Waiting first saves a failed call, since the data has seldom arrived yet.
            await trio.lowlevel.wait_readable(self.socket)
            self.is_unused = False
            try:
                return call(argument)
            except BlockingIOError:
                pass
            except OSError as error:
                raise trio.BrokenResourceError from error
        raise trio.ClosedResourceError

    def _close(self) -> None:
        self._closed = True
        trio.lowlevel.notify_closing(self.socket)
