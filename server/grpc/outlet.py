"""A connection's one writer.

Other tasks queue whole frames and never touch the socket. So a cancel cannot cut a frame in two,
and all that was queued in one turn of the event loop leaves in one write.
"""

from collections.abc import Awaitable, Callable

import trio

from tercet.server.grpc.http2 import Http2
from tercet.server.grpc.limits import MAX_UNSENT, MAX_UNSENT_DATA


class Outlet:
    def __init__(self, http2: Http2, send_all: Callable[[bytes], Awaitable[None]]) -> None:
        self._http2 = http2
        self._send_all = send_all
        self._writing = 0
        self._closing = False
        self._writer = trio.lowlevel.ParkingLot()
        self._waiting = trio.lowlevel.ParkingLot()
        self._line = trio.StrictFIFOLock()

    @property
    def room(self) -> int:
        """How much DATA may be queued now."""
        http2 = self._http2
        window: int = http2.outbound_flow_control_window
        return min(window, MAX_UNSENT_DATA - http2.unsent - self._writing)

    @property
    def has_line(self) -> bool:
        return self._line.locked()

    def flush(self) -> None:
        if self._writer:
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
        while self._http2.unsent > MAX_UNSENT:
            await self._waiting.park()

    async def run(self) -> None:
        while True:
            if self._http2.unsent:
                await self._write(self._http2.data_to_send())
            elif self._closing:
                return
            else:
                await self._writer.park()

    async def _write(self, data: bytes) -> None:
        self._writing = len(data)
        await self._send_all(data)
        self._writing = 0
        self.room_changed()
