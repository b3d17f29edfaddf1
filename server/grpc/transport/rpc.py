"""One gRPC call: messages in, messages out, and exactly one status.

It owns the engine's calls that were made for it. However it ends, they end with it, under the
cause that ended it.
"""

import logging
import math
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any, TypeVar

import trio
from google.protobuf.message import DecodeError

from tercet.scheduler.call import Call
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.exception_groups import unwrap_group
from tercet.scheduler.model import Model
from tercet.scheduler.statistics import Cause
from tercet.scheduler.tensors import Data
from tercet.server.grpc.transport import framing
from tercet.server.grpc.transport.frames import header_block
from tercet.server.grpc.transport.limits import MAX_CONTROL_MESSAGE, UNCOUNTED
from tercet.server.grpc.transport.status import Headers, RpcError, Status, trailers_of
from tercet.server.grpc.transport.stream import SlowReaderError, Stream
from tercet.server.net import compression
from tercet.server.net.memory import Claim
from tercet.server.net.offload import SHORT, offload

log = logging.getLogger("tercet")

T = TypeVar("T")
Handler = Callable[["Rpc"], Awaitable[None]]

# A message, and a byte of gzip, cost the event loop this much besides the steps that are timed.
_MESSAGE_SECONDS = 40e-6
_COMPRESSED_BYTE_SECONDS = 0.1e-6
_METADATA_OVERHEAD = 4  # A small field's objects take this many times the size that HTTP/2 counts.
UNPARSABLE = "Unable to parse request"
_WORTH_COMPRESSING = 1024
_ACCEPTED = ",".join(("identity", *compression.ENCODINGS)).encode()
_HEADERS: Headers = [
    (b":status", b"200"),
    (b"content-type", b"application/grpc"),
    (b"grpc-accept-encoding", _ACCEPTED),
]
_BEGINNINGS = {None: header_block(_HEADERS)} | {
    encoding: header_block([*_HEADERS, (b"grpc-encoding", encoding.encode())])
    for encoding in compression.ENCODINGS
}
_OK = header_block([(b"grpc-status", b"0")])


class Rpc:
    _has_begun = False
    _metadata_claim: Claim | None = None

    def __init__(self, stream: Stream, head: framing.Head) -> None:
        """Raises `InferenceError` if its metadata does not fit the budget."""
        if head.size > UNCOUNTED:
            self._metadata_claim = stream.quota.resources.metadata.claim()
            self._metadata_claim.resize(_METADATA_OVERHEAD * head.size)
        stream.quota.count_idle(1)
        self.stream = stream
        self.head = head
        self.deadline = math.inf if head.timeout == math.inf else trio.current_time() + head.timeout
        self.calls: dict[Call, None] = {}
        self._scope: trio.CancelScope | None = None
        self._is_stopped = False
        # A client that compresses is answered in kind.
        self._encoding = head.encoding
        if head.encoding and (accepted := head.metadata.get(b"grpc-accept-encoding")):
            self._encoding = head.encoding if head.encoding.encode() in accepted else None

    def enter(self, scope: trio.CancelScope) -> None:
        """Run in this scope, until one of `succeed`, `expire` and `fail`."""
        self._scope = scope
        if self._is_stopped:
            scope.cancel()

    def _is_overdue(self) -> bool:
        """Its requests may expire, and so end it, before the session's timer wakes."""
        return self.deadline != math.inf and self.deadline <= trio.current_time()

    def succeed(self) -> None:
        if self._is_overdue():
            self.expire()
            return
        if self.calls:
            self._end_calls(Cause.CLIENT_LEFT)
        self.stream.end(_OK)

    def expire(self) -> None:
        """Its scope was cancelled. If a reset did that, the calls and the stream have ended."""
        self._end_with(RpcError(Status.DEADLINE_EXCEEDED, "Deadline Exceeded"), Cause.DEADLINE)

    def fail(self, error: Exception) -> None:
        failure = self._explain(error)
        if self._is_overdue():
            self.expire()
        else:
            is_slow = isinstance(failure, SlowReaderError)
            self._end_with(failure, Cause.SLOW_READER if is_slow else Cause.STREAM_FAILED)

    def cancel(self) -> None:
        """The client has reset the stream. Its models are told before this returns."""
        self._end_calls(Cause.CLIENT_LEFT)
        self.stop()

    def stop(self) -> None:
        """Cancel its scope, now or when it has one."""
        self._is_stopped = True
        if self._scope is not None:
            self._scope.cancel()

    def close(self) -> None:
        """Free what the call holds. The session does this once, when it has ended or is reset."""
        self.stream.close()
        self.stream.quota.count_idle(-1)
        if self._metadata_claim is not None:
            self._metadata_claim.resize(0)

    def own(self, call: Call) -> None:
        if not self.calls:
            self.stream.quota.count_idle(-1)
        self.calls[call] = None

    def disown(self, call: Call) -> None:
        if call in self.calls:
            del self.calls[call]
            if not self.calls:
                self.stream.quota.count_idle(1)

    async def receive(
        self,
        parse: Callable[[Any], T | None],
        parse_long: Callable[[Any], T] | None = None,
        *,
        may_idle: bool = True,
    ) -> T | None:
        """Return the next request, or None when no more will be read. Raises `RpcError`.

        Only a method with `parse_long` takes large messages. That runs in a thread, if `parse`
        returns None. The message is counted until `release_message`, or the next one.
        """
        stream = self.stream
        limit = stream.limits.max_message
        if parse_long is None:
            limit = min(limit, MAX_CONTROL_MESSAGE)
        if (frame := await stream.receive(limit, may_idle=may_idle)) is None:
            return None
        payload = await self._inflate(frame, limit) if frame.compressed else frame.payload
        start = perf_counter()
        try:
            try:
                request = parse(payload)
            finally:
                stream.quota.time.spend(perf_counter() - start + _MESSAGE_SECONDS)
            if request is None and parse_long is not None:
                return await offload(max(len(payload), SHORT + 1), parse_long, payload)
        except DecodeError as error:
            raise RpcError(Status.INTERNAL, f"{UNPARSABLE}: {error}") from None
        return request

    async def receive_one(
        self, parse: Callable[[Any], T | None], parse_long: Callable[[Any], T] | None = None
    ) -> T:
        """Return the request of a method that takes just one."""
        request = await self.receive(parse, parse_long, may_idle=False)
        if request is None:
            message = "the call ended without a request message"
            raise self.stream.refusal or RpcError(Status.INTERNAL, message)
        return request

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self.stream.send_headers(_BEGINNINGS[self._encoding])

    async def send(
        self, *parts: Data, is_counted: bool = False, model: Model | None = None
    ) -> None:
        """Queue a message, which leaves with the status or on a `flush`. Raises `RpcError`.

        Only one task may send at a time. `is_counted` says that the caller has put the parts in the
        memory account, as `model`'s.
        """
        self.begin()
        if self._encoding is None or (size := sum(map(len, parts))) < _WORTH_COMPRESSING:
            if not self.stream.send_whole(pieces := framing.frame(parts)):
                await self.stream.send(pieces, is_counted=is_counted)
        elif size <= SHORT:
            pieces = await offload(size, framing.frame, parts, self._encoding)
            await self.stream.send(pieces, is_counted=is_counted)
        else:
            with self.stream.quota.resources.memory.responses.claim(model, 0) as copy:
                await copy.reserve(size)
                pieces = await offload(size, framing.frame, parts, self._encoding)
                copy.resize(sum(map(len, pieces)))
                await self.stream.send(pieces, is_counted=True)

    async def _inflate(self, frame: framing.Frame, limit: int) -> bytes:
        stream, size = self.stream, len(frame.payload)
        stream.quota.time.spend(min(size, SHORT) * _COMPRESSED_BYTE_SECONDS)
        with stream.quota.resources.memory.requests.claim() as claim:
            # One claim has both forms, since only a lone claim may be larger than the budget.
            stream.release_message()
            claim.resize(size)
            plain = await framing.inflate(frame.payload, self.head.encoding, limit, claim)
        frame.payload = b""
        stream.charge(len(plain))
        return plain

    def _end_with(self, failure: RpcError | InferenceError, cause: Cause) -> None:
        self._end_calls(cause)
        if not self.stream.closed:
            trailers = trailers_of(failure)
            self.stream.end(header_block(trailers if self._has_begun else _HEADERS + trailers))

    def _end_calls(self, cause: Cause) -> None:
        if self.calls:
            for call in self.calls:
                if cause is Cause.CLIENT_LEFT:
                    call.leave()
                else:
                    call.cancel(cause)
            self.calls.clear()
            self.stream.quota.count_idle(1)

    def _explain(self, raised: Exception) -> RpcError | InferenceError:
        error = unwrap_group(raised, first=True)
        if isinstance(error, RpcError | InferenceError):
            return error.with_traceback(None)  # Its frames hold messages, and would make a cycle.
        log.error("error on a connection, in the gRPC call %r", self.head.path, exc_info=error)
        return RpcError(Status.INTERNAL, "internal error; the server's log has the details")


def refuse(stream: Stream, error: RpcError | InferenceError) -> None:
    """End a call whose headers are wrong, or which is past a limit."""
    status = (b":status", b"%d" % (error.http_status if isinstance(error, RpcError) else 200))
    stream.end(header_block([status, *_HEADERS[1:], *trailers_of(error)]))
