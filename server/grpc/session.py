"""One HTTP/2 connection: a reader, a writer, and a task for each call.

The reader never waits for a call, so pings and cancels pass whatever the calls are doing.
"""

import logging
import math
from collections import OrderedDict

import trio

from tercet.server.grpc.frames import LARGEST, Fault, Http2Error
from tercet.server.grpc.framing import Head, parse_head
from tercet.server.grpc.http2 import Http2
from tercet.server.grpc.limits import MAX_STREAMS, Limits
from tercet.server.grpc.outlet import Outlet
from tercet.server.grpc.rpc import Handler, Rpc, refuse
from tercet.server.grpc.status import Headers, RpcError
from tercet.server.grpc.stream import Stream

log = logging.getLogger("tercet")

_CHUNK = 256 << 10
_ROUND_TRIP = 0.5  # How long a drain waits for the answer to its ping.
_DRAIN_PING = b"draining"


class Session:
    def __init__(self, transport: trio.abc.Stream, handler: Handler, limits: Limits) -> None:
        self._receive_some = transport.receive_some
        self._handler = handler
        self._limits = limits
        self._http2 = Http2(self)
        self._outlet = Outlet(self._http2, transport)
        self._open: dict[int, Rpc] = {}
        self._unstarted: OrderedDict[int, Rpc] = OrderedDict()
        self._last_id = LARGEST  # The last that will be served.
        self._greeting = trio.move_on_after(limits.receive_timeout)
        self._last_head: tuple[Headers, Head] | None = None
        self._has_greeted = False
        self._has_pong = trio.Event()
        self._has_no_calls = trio.lowlevel.ParkingLot()

    async def run(self, draining: trio.Event) -> None:
        try:
            with self._greeting:
                async with trio.open_nursery() as writer:
                    writer.start_soon(self._outlet.run)
                    async with trio.open_nursery() as self._tasks:
                        self._tasks.start_soon(self._drain, draining)
                        await self._read()
                        self._tasks.cancel_scope.cancel()
                    self._outlet.close()
        except* (trio.BrokenResourceError, trio.ClosedResourceError):
            pass  # The client has gone.

    def on_open(self, stream_id: int, headers: Headers, *, ended: bool) -> None:
        if len(self._open) >= MAX_STREAMS or stream_id > self._last_id:
            self._http2.reset(stream_id, Fault.REFUSED_STREAM)
            return
        stream = Stream(stream_id, self._http2, self._outlet, self._limits, ended=ended)
        try:
            if self._last_head is None or self._last_head[0] is not headers:
                self._last_head = headers, parse_head(headers)
        except RpcError as error:
            refuse(stream, error)
            stream.close()
            return
        self._open[stream_id] = self._unstarted[stream_id] = Rpc(stream, self._last_head[1])
        self._tasks.start_soon(self._serve_next, name="gRPC call")

    def on_reset(self, stream_id: int) -> None:
        rpc = self._open[stream_id]
        rpc.cancel()
        self._close(rpc.stream)

    def on_settings(self) -> None:
        self._has_greeted, self._greeting.deadline = True, math.inf

    def on_window(self) -> None:
        self._outlet.room_changed()

    def on_pong(self, data: bytearray) -> None:
        if data == _DRAIN_PING:
            self._has_pong.set()

    async def _read(self) -> None:
        http2, outlet = self._http2, self._outlet
        try:
            while data := await self._receive_some(_CHUNK):
                for _ in http2.receive(data):
                    outlet.flush()
                    await trio.lowlevel.checkpoint()
                    await outlet.keep_up()
                if http2.unsent:
                    outlet.flush()
                    await outlet.keep_up()
        except Http2Error as error:
            log.debug("closing a gRPC connection: %r", error)
            http2.go_away(min(self._last_id, http2.newest), str(error), error.fault)
            for stream_id in list(self._open):
                self.on_reset(stream_id)

    async def _serve_next(self) -> None:
        # Trio starts tasks in any order. Each takes the oldest call, so calls start in theirs.
        if self._unstarted:
            _, rpc = self._unstarted.popitem(last=False)
            try:
                await rpc.run(self._handler)
            finally:
                self._close(rpc.stream)

    def _close(self, stream: Stream) -> None:
        if self._open.pop(stream.id, None) is not None:
            self._unstarted.pop(stream.id, None)
            stream.close()
            if not self._open:
                self._has_no_calls.unpark_all()

    async def _drain(self, draining: trio.Event) -> None:
        """RFC 9113, 6.8: a first GOAWAY stops new calls, and a second names the last to arrive."""
        await draining.wait()
        self._http2.go_away(self._last_id, "Server is stopping")
        self._http2.ping(_DRAIN_PING)
        self._outlet.flush()
        with trio.move_on_after(_ROUND_TRIP):
            await self._has_pong.wait()
        if not self._has_greeted:
            self._greeting.cancel()  # The writer may be stuck in a TLS handshake.
        self._last_id = self._http2.newest
        self._http2.go_away(self._last_id, "Server is stopping")
        self._outlet.flush()
        for rpc in self._open.values():
            rpc.stream.on_drain()
        while self._open:
            await self._has_no_calls.park()
        self._tasks.cancel_scope.cancel()
