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


class Outlet:
    def __init__(
        self, http2: Http2, transport: trio.abc.Stream, on_written: Callable[[], None]
    ) -> None:
        self._on_written = on_written
        self._http2 = http2
        self._unsent = http2.unsent
        self._socket = transport.socket if isinstance(transport, Connection) else None
        self._send_all = (
            transport.send_now if isinstance(transport, Connection) else transport.send_all
        )
        self._writing = 0
        self._closing = False
        self._writer = trio.lowlevel.ParkingLot()
        self._waiting = trio.lowlevel.ParkingLot()
        self._line = trio.StrictFIFOLock()

    @property
    def room(self) -> int:
        """How much DATA may be queued now."""
        return min(self._http2.send_window, MAX_UNSENT_DATA - len(self._unsent) - self._writing)

    @property
    def is_empty(self) -> bool:
        return not (self._unsent or self._writing)

    @property
    def has_line(self) -> bool:
        return self._line.locked()

    def flush(self, *, at_once: bool = False) -> None:
        """`at_once` saves a turn of the event loop, for a response that no other could join."""
        if not self._writer:
            return  # It is awake, and will find what was queued.
        if at_once and self._socket is not None:
            with suppress(OSError):  # The writer will wait, or meet the same error.
                del self._unsent[: self._socket.send(self._unsent)]
                self.room_changed()
        if self._unsent or self._closing:
            self._writer.unpark_all()

    def close(self) -> None:
        """`run` returns once it has written what is queued."""
        self._closing = True
        self.flush()

    def room_changed(self) -> None:
        if self._waiting:
            self._waiting.unpark_all()

    async def wait_for_room(self) -> None:
        """Streams take turns, so that a long response holds up no other."""
        async with self._line:
            while self.room <= 0:
                await self._waiting.park()

    async def keep_up(self) -> None:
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
                await self._writer.park()

    async def _write(self) -> None:
        data = bytes(self._unsent)
        self._unsent.clear()
        self._writing = len(data)
        await self._send_all(data)
        self._writing = 0
        self.room_changed()
        self._on_written()
