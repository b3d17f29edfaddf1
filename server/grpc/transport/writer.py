"""A connection's one writer.

Other tasks queue whole frames and never wait on the socket. So a cancel cannot cut a frame in two,
and all that was queued in one turn of the event loop leaves in one write.
"""

from collections.abc import Callable
from contextlib import suppress

import trio

from tercet.server.grpc.transport.http2 import Http2
from tercet.server.grpc.transport.limits import MAX_UNSENT, MAX_UNSENT_DATA
from tercet.server.net.connection import Connection
from tercet.server.net.tls import Stream


class Writer:
    def __init__(
        self, http2: Http2, transport: trio.abc.Stream, on_written: Callable[[], None]
    ) -> None:
        self._on_written = on_written
        self._http2 = http2
        self._unsent = http2.unsent
        self._socket = transport.socket if isinstance(transport, Connection) else None
        self._send_all = transport.send_now if isinstance(transport, Stream) else transport.send_all
        self._writing = 0
        self._closing = False
        self._idle = trio.lowlevel.ParkingLot()
        self._waiting = trio.lowlevel.ParkingLot()
        self._turn = trio.StrictFIFOLock()

    @property
    def capacity(self) -> int:
        """How much DATA may be queued now."""
        return min(self._http2.send_window, MAX_UNSENT_DATA - len(self._unsent) - self._writing)

    @property
    def is_empty(self) -> bool:
        return not (self._unsent or self._writing)

    @property
    def has_waiters(self) -> bool:
        return self._turn.locked()

    def flush(self, *, at_once: bool = False) -> None:
        """Wake the writer. `at_once` writes now, for a response that no other could join."""
        if not self._idle:
            return  # It is awake, and will find what was queued.
        if at_once and self._socket is not None:
            with suppress(OSError):  # The writer will wait, or meet the same error.
                del self._unsent[: self._socket.send(self._unsent)]
                self.wake_senders()
        if self._unsent or self._closing:
            self._idle.unpark_all()

    def close(self) -> None:
        """Make `run` return once it has written what is queued."""
        self._closing = True
        self.flush()

    def wake_senders(self) -> None:
        if self._waiting:
            self._waiting.unpark_all()

    async def wait_for_capacity(self) -> None:
        """Wait until DATA may be queued. Streams take turns, so none holds up the others."""
        async with self._turn:
            while self.capacity <= 0:
                await self._waiting.park()

    async def wait_for_backlog(self) -> None:
        """Hold the reader back from a client that asks for answers and does not read them."""
        while len(self._unsent) > MAX_UNSENT:
            await self._waiting.park()

    async def run(self) -> None:
        while True:
            if self._unsent:
                await self._write()
            elif self._closing:
                return
            else:
                await self._idle.park()

    async def _write(self) -> None:
        data = bytes(self._unsent)
        self._unsent.clear()
        self._writing = len(data)
        await self._send_all(data)
        self._writing = 0
        self.wake_senders()
        self._on_written()
