"""One HTTP/2 stream, with flow control both ways.

The client is granted window only while the handler waits for a message. A message that has to
wait, in or out, is counted against the server's budget and must keep moving.
"""

import math
from collections.abc import Sequence

import trio

from tercet.scheduler.tensors import Data
from tercet.scheduler.tokens import ByteBudget
from tercet.server.grpc.frames import FIRST_WINDOW, Fault
from tercet.server.grpc.framing import Deframer, Frame
from tercet.server.grpc.http2 import Http2
from tercet.server.grpc.limits import MESSAGE_WINDOW, PROGRESS, Limits
from tercet.server.grpc.outlet import Outlet
from tercet.server.grpc.status import RpcError, Status


class SlowReaderError(RpcError):
    pass


class Stream:
    closed = False
    _cutoff = math.inf  # Messages that start from here on came after a drain, and are not read.
    _charged = 0
    receive_window = FIRST_WINDOW  # How far the client may send ahead of the handler.
    _has_data: trio.Event | None = None
    _has_window: trio.Event | None = None

    def __init__(
        self, stream_id: int, http2: Http2, outlet: Outlet, limits: Limits, *, ended: bool
    ) -> None:
        self.id = stream_id
        self.limits = limits
        self.ended = ended
        self.send_window = http2.first_send_window
        self._http2 = http2
        self._outlet = outlet
        self._inbox = Deframer(limits.max_message)
        http2.streams[stream_id] = self

    # The session's side.

    def on_data(self, data: bytearray) -> None:
        self._inbox.feed(data)
        self._wake_reader()

    def on_window(self) -> None:
        if self._has_window is not None:
            self._has_window.set()

    def on_drain(self) -> None:
        self._cutoff = self._inbox.taken + self._inbox.held
        self._wake_reader()

    def close(self) -> None:
        """Nothing more is sent or received. The caller must cancel whatever is waiting."""
        self.closed, self.send_window = True, 0
        del self._http2.streams[self.id]
        self._inbox.clear()
        self.settle()

    # The handler's side. Its coroutines are checkpoints only when they have to wait.

    @property
    def exhausted(self) -> bool:
        return self.ended and not self._inbox.held

    async def receive(self, *, may_idle: bool) -> Frame | None:
        """The next message, which stays charged until `settle`. None after the last one.

        With `may_idle` it waits for a message to begin without a timeout, but not past a drain.
        """
        inbox, mark, deadline = self._inbox, -PROGRESS, math.inf
        while not (may_idle and inbox.taken >= self._cutoff):
            if (frame := inbox.take()) is not None:
                return frame
            if self.ended:
                if inbox.held:
                    raise RpcError(Status.INTERNAL, "the client's stream ended inside a message")
                break
            self.charge(inbox.held)
            self._grant(inbox.missing)
            if (inbox.held or not may_idle) and inbox.held >= mark + PROGRESS:
                mark, deadline = inbox.held, trio.current_time() + self.limits.receive_timeout
            await self._wait_for_data(deadline)
        return None

    def charge(self, size: int) -> None:
        """Count so many bytes for the message being received. Raises `RpcError`."""
        if size > self._charged:
            budget = self.limits.arriving
            if not budget.try_take(size - self._charged, own=self._charged):
                raise _over_budget(budget, "requests are arriving")
            self._charged = size

    def settle(self) -> None:
        if self._charged:
            self.limits.arriving.give_back(self._charged)
            self._charged = 0

    def flush(self, *, at_once: bool = False) -> None:
        self._outlet.flush(at_once=at_once)

    def send_headers(self, block: bytes) -> None:
        if not self.closed:
            self._http2.send_headers(self.id, block)

    async def send(self, pieces: Sequence[Data]) -> None:
        """Return once all of it is queued, within the client's window. `flush` or `end` next."""
        rest = [memoryview(piece) for piece in reversed(pieces)]
        while rest and not self._outlet.has_line:
            if left := self._send_some(rest.pop()):
                rest.append(left)
                break
        if not rest:
            return
        budget, size = self.limits.leaving, sum(map(len, pieces))
        if not budget.try_take(size):
            raise _over_budget(budget, "responses are waiting for their readers")
        try:
            while rest:
                await self._send_slowly(rest.pop())
        finally:
            budget.give_back(size)

    def end(self, trailers: bytes) -> None:
        if not self.closed:
            self._http2.send_headers(self.id, trailers, last=True)
            if not self.ended:  # Tell the client to stop sending.
                self._http2.reset(self.id, Fault.NONE)
            self._outlet.flush(at_once=len(self._http2.streams) == 1)

    def _wake_reader(self) -> None:
        if self._has_data is not None:
            self._has_data.set()

    def _grant(self, missing: int) -> None:
        wanted = max(FIRST_WINDOW, min(missing, MESSAGE_WINDOW))
        if self.receive_window <= wanted // 2 and not self.closed:
            self._http2.grant(self.id, wanted - self.receive_window)
            self._outlet.flush()

    async def _wait_for_data(self, deadline: float) -> None:
        self._has_data = trio.Event()
        if deadline == math.inf:
            await self._has_data.wait()
            return
        with trio.move_on_at(deadline):
            await self._has_data.wait()
            return
        message = f"the request stalled for {self.limits.receive_timeout:g} seconds"
        raise RpcError(Status.DEADLINE_EXCEEDED, message)

    def _send_some(self, data: memoryview) -> memoryview:
        """Queue as much as there is room for, and return the rest."""
        size = min(len(data), self.send_window, self._outlet.room)
        if size <= 0:
            return data
        self._http2.send_data(self.id, data[:size])
        return data[size:]

    async def _send_slowly(self, rest: memoryview) -> None:
        timeout, mark = self.limits.send_timeout, len(rest)
        with trio.move_on_after(timeout) as patience:
            while rest:
                self._outlet.flush()
                while self.send_window <= 0:
                    self._has_window = trio.Event()
                    await self._has_window.wait()
                await self._outlet.wait_for_room()
                rest = self._send_some(rest)
                if len(rest) <= mark - PROGRESS:
                    mark, patience.deadline = len(rest), trio.current_time() + timeout
            return
        raise SlowReaderError(
            Status.CANCELLED,
            f"Request was cancelled: slow reader. A response was left unread for {timeout:g} "
            "seconds (--slow-reader-timeout-secs)",
        )


def _over_budget(budget: ByteBudget, what: str) -> RpcError:
    return RpcError(Status.UNAVAILABLE, f"over {budget.limit} bytes of {what}: try again")
