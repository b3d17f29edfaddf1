"""One HTTP/2 stream, with flow control both ways.

The client is granted more window only while the handler waits for a message. What it has sent is
in the memory account from its arrival, and a message on its way, in or out, must keep moving.
"""

import math
from collections.abc import Sequence

import trio

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.tensors import Data
from tercet.server.grpc.transport.frames import FIRST_WINDOW, ErrorCode
from tercet.server.grpc.transport.framing import Deframer, Frame
from tercet.server.grpc.transport.http2 import Http2
from tercet.server.grpc.transport.limits import CALL_WINDOW, MESSAGE_WINDOW, PROGRESS, UNCOUNTED
from tercet.server.grpc.transport.quota import Quota
from tercet.server.grpc.transport.status import RpcError, Status
from tercet.server.grpc.transport.writer import Writer
from tercet.server.net.connection import LARGE_SEND, SendTimer
from tercet.server.net.memory import Claim


class SlowReaderError(RpcError):
    pass


class Stream:
    _cutoff = math.inf  # Messages that start from here on came after a drain, and are not read.
    _converting = 0  # This is the size of the message that the handler holds.
    _has_data: trio.Event | None = None
    _has_window: trio.Event | None = None

    def __init__(
        self, stream_id: int, http2: Http2, writer: Writer, quota: Quota, *, ended: bool
    ) -> None:
        self.id = stream_id
        self.quota = quota
        self.limits = quota.resources.limits
        self.ended = ended
        self.closed = False
        self.refusal: RpcError | None = None  # It says why the client's data was dropped.
        self.receive_window = CALL_WINDOW  # The client may send this far ahead of the handler.
        self._claim: Claim | None = None
        self.send_window = http2.first_send_window
        self._http2 = http2
        self._writer = writer
        self._inbox = Deframer()
        http2.streams[stream_id] = self

    # The session calls these methods.

    def on_data(self, data: bytearray) -> None:
        if self.refusal is None:
            try:
                if self._inbox.feed(data) + self._converting > UNCOUNTED:
                    self._count()
            except InferenceError as error:
                self.refusal = RpcError(Status.UNAVAILABLE, error.message)
                self._inbox.clear()
                self._count()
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
        if self._claim is not None:
            self._count()

    # The handler calls these methods, which are checkpoints only when they have to wait.

    @property
    def exhausted(self) -> bool:
        return self.ended and not self._inbox.held and self.refusal is None

    async def receive(self, max_message: int, *, may_idle: bool) -> Frame | None:
        """Return the next message, or None after the last or after a `refusal`.

        The message stays in the memory account until `release_message`.
        With `may_idle` it waits for a message to begin without a timeout, but not past a drain.
        """
        inbox, mark, deadline, time = self._inbox, -PROGRESS, math.inf, self.quota.time
        must_pace = may_idle  # The session has paced a call's start.
        while self.refusal is None and not (may_idle and inbox.taken >= self._cutoff):
            if must_pace and inbox.held and time.must_wait:
                await time.wait(inbox.held)
                must_pace = False
                continue
            if (frame := inbox.take(max_message)) is not None:
                self._converting = len(frame.payload)
                return frame
            if self.ended:
                if inbox.held:
                    raise RpcError(Status.INTERNAL, "the client's stream ended inside a message")
                break
            self._grant(inbox.missing, is_stream=may_idle)
            if (inbox.held or not may_idle) and inbox.held >= mark + PROGRESS:
                mark, deadline = inbox.held, trio.current_time() + self.limits.receive_timeout
            await self._wait_for_data(deadline)
            must_pace = True
        return None

    def charge(self, size: int) -> None:
        """Count this many more bytes for the message that was taken. Raises `InferenceError`."""
        self._converting += size
        try:
            self._count()
        except InferenceError:
            self._converting -= size
            raise

    def release_message(self) -> None:
        self._converting = 0
        if self._claim is not None:
            self._count()

    def flush(self, *, at_once: bool = False) -> None:
        self._writer.flush(at_once=at_once)

    def send_headers(self, block: bytes) -> None:
        if not self.closed:
            self._http2.send_headers(self.id, block)

    def send_whole(self, pieces: Sequence[Data]) -> bool:
        """Queue a message that is in one piece, if all of it fits now."""
        size, writer = len(pieces[0]), self._writer
        if (
            len(pieces) > 1
            or size > self.send_window
            or size > writer.capacity
            or writer.has_waiters
        ):
            return False
        self._http2.send_data(self.id, pieces[0])
        return True

    async def send(self, pieces: Sequence[Data], *, is_counted: bool) -> None:
        """Return once all of it is queued, within the window. Call `flush` or `end` next."""
        rest = [memoryview(piece) for piece in reversed(pieces)]
        while rest and not self._writer.has_waiters:
            if left := self._send_some(rest.pop()):
                rest.append(left)
                break
        if not rest:
            return
        budget = self.quota.resources.memory.responses
        size = sum(map(len, pieces))
        timer: SendTimer = budget.wait_for_reader if size >= LARGE_SEND else trio.move_on_after
        if is_counted or size <= UNCOUNTED:
            size = 0
        elif budget.held > budget.limit:  # It is no model's, so nothing can be paused for it.
            message = f"over {budget.limit} bytes of responses are waiting to be read: try again"
            raise RpcError(Status.UNAVAILABLE, message)
        with budget.claim(None, size):
            while rest:
                await self._send_slowly(rest.pop(), timer)

    def end(self, trailers: bytes) -> None:
        if not self.closed:
            self._http2.send_headers(self.id, trailers, last=True)
            if not self.ended:  # Tell the client to stop sending.
                self._http2.reset(self.id, ErrorCode.NONE)
            self._writer.flush(at_once=len(self._http2.streams) == 1)

    def _wake_reader(self) -> None:
        if self._has_data is not None:
            self._has_data.set()

    def _count(self) -> None:
        size = self._inbox.held + self._converting
        if self._claim is None:
            if size <= UNCOUNTED:
                return
            self._claim = self.quota.resources.memory.requests.claim()
        self._claim.resize(size if size > UNCOUNTED else 0)

    def _grant(self, missing: int, *, is_stream: bool) -> None:
        ahead = self.quota.resources.stream_window if is_stream else 0
        wanted = max(FIRST_WINDOW, min(missing, MESSAGE_WINDOW) + ahead)
        is_short = (
            self.receive_window < min(missing, MESSAGE_WINDOW // 2)
            or self.receive_window < ahead // 2
        )
        if is_short and not self.closed:
            self._http2.grant(self.id, wanted - self.receive_window)
            self._writer.flush()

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
        """Queue as much as fits, and return the rest."""
        size = min(len(data), self.send_window, self._writer.capacity)
        if size <= 0:
            return data
        self._http2.send_data(self.id, data[:size])
        return data[size:]

    async def _send_slowly(self, rest: memoryview, timer: SendTimer) -> None:
        timeout, budget = self.limits.send_timeout, self.quota.resources.memory.responses
        while rest:
            goal, began = max(0, len(rest) - PROGRESS), trio.current_time()
            with timer(timeout) as wait:
                while len(rest) > goal:
                    self._writer.flush()
                    while self.send_window <= 0:
                        self._has_window = trio.Event()
                        await self._has_window.wait()
                    await self._writer.wait_for_capacity()
                    rest = self._send_some(rest)
            if wait.cancelled_caught:
                why = f"for {timeout:g} seconds (--slow-reader-timeout-secs)"
                if trio.current_time() < began + timeout:
                    why = f"while over {budget.limit} bytes of responses were waiting"
                message = f"Request was cancelled: slow reader. A response was left unread {why}"
                raise SlowReaderError(Status.CANCELLED, message)
