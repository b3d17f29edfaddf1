"""One HTTP/2 connection: a reader, a writer, and a task for each open call.

The reader never waits for a call, so pings and cancels pass whatever the calls are doing. A task
that has ended one call well takes the next, since a new task and scope cost a third of a call.
"""

import logging
import math
from collections import OrderedDict
from time import perf_counter

import trio
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

from tercet.scheduler.errors import InferenceError
from tercet.server.grpc.transport.frames import LARGEST, ErrorCode, Http2Error
from tercet.server.grpc.transport.framing import Head, parse_head
from tercet.server.grpc.transport.http2 import Http2
from tercet.server.grpc.transport.limits import MAX_SPARE_TASKS, MAX_STREAMS, UNCOUNTED
from tercet.server.grpc.transport.quota import Quota, Resources
from tercet.server.grpc.transport.rpc import Handler, Rpc, refuse
from tercet.server.grpc.transport.status import Headers, RpcError
from tercet.server.grpc.transport.stream import Stream
from tercet.server.grpc.transport.writer import Writer
from tercet.server.net.connection import Connection

log = logging.getLogger("tercet")

_CHUNK = 256 << 10
_CROWDED_CHUNK = 32 << 10  # A connection holds its chunk while it waits for its turn.
# Starting and ending a call's task cost the event loop this much, in a later turn.
_START_SECONDS = 20e-6
_END_SECONDS = 100e-6
_CALL_BYTES = 100  # This much input takes as long as starting or ending a call.
_ROUND_TRIP = 0.5  # A drain waits this long for the answer to its ping.
_DRAIN_PING = b"draining"


class Session:
    def __init__(
        self,
        transport: trio.abc.Stream,
        handler: Handler,
        resources: Resources,
        connection: Connection | None = None,
    ) -> None:
        """`transport` is either `connection` itself, or TLS on it."""
        self._connection = connection
        self._is_reading = False
        self._receive_some = transport.receive_some
        self._handler = handler
        self._quota = Quota(resources)
        self._http2 = Http2(self)
        self._writer = Writer(self._http2, transport, self._note_use)
        self.on_window = self._writer.wake_senders
        self._open: dict[int, Rpc] = {}
        self._unstarted: OrderedDict[int, Rpc] = OrderedDict()
        self._spare_tasks: list[Task] = []
        self._last_id = LARGEST  # No stream after this one will be served.
        self._handshake = trio.move_on_after(resources.limits.receive_timeout)
        self._last_head: tuple[Headers, Head] | None = None
        # One timer serves all the calls' deadlines, since most end long before theirs.
        self._timer = trio.CancelScope()
        self._next_deadline = math.inf
        self._has_settings = False
        self._has_pong = trio.Event()
        self._has_no_calls = trio.lowlevel.ParkingLot()

    async def run(self, draining: trio.Event) -> None:
        try:
            with self._handshake:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._writer.run)
                    async with trio.open_nursery() as self._tasks:
                        self._tasks.start_soon(self._drain, draining)
                        try:
                            await self._read()
                        finally:
                            await self._end_calls()
                        self._tasks.cancel_scope.cancel()
                    self._writer.close()
        except* (trio.BrokenResourceError, trio.ClosedResourceError):
            pass  # The client has gone.

    def on_open(self, stream_id: int, headers: Headers, *, ended: bool) -> None:
        if len(self._open) >= MAX_STREAMS or stream_id > self._last_id:
            self._http2.reset(stream_id, ErrorCode.REFUSED_STREAM)
            return
        stream = Stream(stream_id, self._http2, self._writer, self._quota, ended=ended)
        try:
            self._quota.check_new_call()
            rpc = Rpc(stream, self._head_of(headers))
        except (RpcError, InferenceError) as error:
            refuse(stream, error)
            stream.close()
            return
        self._open[stream_id] = self._unstarted[stream_id] = rpc
        self._quota.time.spend(_START_SECONDS)
        if rpc.deadline < self._next_deadline:
            if self._next_deadline == math.inf:
                self._tasks.start_soon(self._expire_calls)
            self._next_deadline = self._timer.deadline = rpc.deadline
        if self._spare_tasks:
            reschedule(self._spare_tasks.pop())
        else:
            self._tasks.start_soon(self._serve_calls, name="gRPC call")

    def on_reset(self, stream_id: int) -> None:
        rpc = self._open[stream_id]
        self._quota.time.spend(_END_SECONDS * (1 + len(rpc.calls)))
        rpc.cancel()
        self._close(rpc)

    def on_settings(self) -> None:
        self._has_settings, self._handshake.deadline = True, math.inf

    def on_pong(self, data: bytearray) -> None:
        if data == _DRAIN_PING:
            self._has_pong.set()

    def _head_of(self, headers: Headers) -> Head:
        if self._last_head is not None and self._last_head[0] is headers:
            return self._last_head[1]
        head = parse_head(headers)
        self._last_head = (headers, head) if head.size <= UNCOUNTED else None
        return head

    async def _read(self) -> None:
        http2, writer, time = self._http2, self._writer, self._quota.time
        try:
            while True:
                self._is_reading = True
                self._note_use()
                data = await self._receive_some(_CROWDED_CHUNK if time.pacer.waiting else _CHUNK)
                self._is_reading = False
                if not data:
                    return
                if time.note_read() or time.tasks:
                    await time.wait(len(data))
                start = perf_counter()
                for _ in http2.receive(data):
                    time.spend(perf_counter() - start)
                    writer.flush()
                    await trio.lowlevel.checkpoint()
                    await writer.wait_for_backlog()
                    if time.must_wait or time.tasks:
                        await time.wait(len(data))
                    start = perf_counter()
                time.spend(perf_counter() - start)
                del data  # An idle connection holds none.
                if http2.unsent:
                    writer.flush()
                    await writer.wait_for_backlog()
        except Http2Error as error:
            time.spend(perf_counter() - start)
            log.debug("closing a gRPC connection: %r", error)
            http2.go_away(min(self._last_id, http2.newest), str(error), error.code)

    async def _serve_calls(self) -> None:
        """Serve one call after another, until one fails or is cancelled."""
        time, resources, rpc = self._quota.time, self._quota.resources, None
        try:
            # The session cancels it, so that a connection's calls need not all end in one turn.
            with trio.CancelScope(shield=True) as scope:
                while True:
                    if time.must_wait:
                        await time.wait(_CALL_BYTES * len(self._unstarted))
                    # Trio runs tasks in any order. Each takes the oldest call, to keep theirs.
                    if self._unstarted:
                        _, rpc = self._unstarted.popitem(last=False)
                        rpc.enter(scope)
                        await self._handler(rpc)
                        rpc.stream.release_message()
                        rpc.succeed()
                        self._close(rpc)
                        rpc = None
                    is_done = scope.cancel_called or self._quota.has_left
                    if is_done or resources.spare_tasks >= MAX_SPARE_TASKS:
                        return
                    self._spare_tasks.append(current_task())
                    resources.spare_tasks += 1
                    await wait_task_rescheduled(_never_abort)
                    resources.spare_tasks -= 1
            if rpc is not None:
                rpc.expire()
        except Exception as error:
            assert rpc is not None
            rpc.fail(error)
        finally:
            if rpc is not None:
                rpc.stream.release_message()
                self._close(rpc)

    async def _expire_calls(self) -> None:
        while self._next_deadline != math.inf:
            with self._timer:
                await trio.sleep_forever()
            now, self._next_deadline = trio.current_time(), math.inf
            for rpc in self._open.values():
                if rpc.deadline <= now:
                    rpc.stop()
                elif rpc.deadline < self._next_deadline:
                    self._next_deadline = rpc.deadline
            self._timer = trio.CancelScope(deadline=self._next_deadline)

    async def _end_calls(self) -> None:
        """End the newest calls first, so that no queued request replaces a running one."""
        self._quota.has_left = True
        self._unstarted.clear()
        while self._spare_tasks:
            reschedule(self._spare_tasks.pop())
        with trio.CancelScope(shield=True):
            while self._open:
                if self._quota.time.must_wait:
                    await self._quota.time.wait(_CALL_BYTES * len(self._open))
                if self._open:
                    self.on_reset(next(reversed(self._open)))

    def _close(self, rpc: Rpc) -> None:
        if self._open.pop(rpc.stream.id, None) is not None:
            self._unstarted.pop(rpc.stream.id, None)
            rpc.close()
            if not self._open:
                if self._has_no_calls:
                    self._has_no_calls.unpark_all()
                self._note_use()

    def _note_use(self) -> None:
        """Mark an unused connection, which a port that is short of descriptors may close."""
        if not self._open and self._connection is not None:
            self._connection.is_unused = self._is_reading and self._writer.is_empty

    async def _drain(self, draining: trio.Event) -> None:
        """RFC 9113, 6.8: a first GOAWAY stops new calls, and a second names the last to arrive."""
        await draining.wait()
        self._http2.go_away(self._last_id, "Server is stopping")
        self._http2.ping(_DRAIN_PING)
        self._writer.flush()
        with trio.move_on_after(_ROUND_TRIP):
            await self._has_pong.wait()
        if not self._has_settings:
            self._handshake.cancel()  # The writer may be stuck in a TLS handshake.
        self._last_id = self._http2.newest
        self._http2.go_away(self._last_id, "Server is stopping")
        self._writer.flush()
        for rpc in self._open.values():
            rpc.stream.on_drain()
        while self._open:
            await self._has_no_calls.park()
        self._tasks.cancel_scope.cancel()


def _never_abort(_: object) -> Abort:
    """A spare task's scope is shielded and has no deadline, so only the session wakes it."""
    return Abort.FAILED
