"""One gRPC call: messages in, messages out, and exactly one status.

It owns the engine's calls that were made for it. However it ends, they end with it, under the
cause that ended it.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio
from google.protobuf.message import DecodeError

from tercet.scheduler.call import Call
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.statistics import Cause
from tercet.scheduler.tensors import Data
from tercet.server import compression
from tercet.server.grpc import framing
from tercet.server.grpc.frames import header_block
from tercet.server.grpc.status import Headers, RpcError, Status, trailers_of
from tercet.server.grpc.stream import SlowReaderError, Stream
from tercet.server.offload import offload

log = logging.getLogger("tercet")

T = TypeVar("T")
Handler = Callable[["Rpc"], Awaitable[None]]

_LONG = 256 << 10  # Past this, typed contents take milliseconds to convert.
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

    def __init__(self, stream: Stream, head: framing.Head) -> None:
        self.stream = stream
        self.head = head
        self.deadline = trio.current_time() + head.timeout
        self.calls: dict[Call, None] = {}
        self._scope = trio.CancelScope(deadline=self.deadline)
        # A client that compresses is answered in kind.
        self._encoding = head.encoding
        if head.encoding and (accepted := head.metadata.get(b"grpc-accept-encoding")):
            self._encoding = head.encoding if head.encoding.encode() in accepted else None

    async def run(self, handler: Handler) -> None:
        failure: RpcError | InferenceError | None = None
        cause = Cause.CLIENT_LEFT
        try:
            with self._scope:
                await handler(self)
            if self._scope.cancelled_caught:
                cause = Cause.DEADLINE  # A reset has ended the calls and the stream already.
                failure = RpcError(Status.DEADLINE_EXCEEDED, "Deadline Exceeded")
        except Exception as error:
            failure = self._explain(error)
            cause = Cause.SLOW_READER if isinstance(failure, SlowReaderError) else Cause.ERROR
        finally:
            self._end_calls(Cause.STREAM_FAILED if cause is Cause.ERROR else cause)
        if failure is None:
            self.stream.end(_OK)
        elif not self.stream.closed:
            trailers = trailers_of(failure)
            self.stream.end(header_block(trailers if self._has_begun else _HEADERS + trailers))

    def cancel(self) -> None:
        """The client has reset the stream. Its models are told before this returns."""
        self._end_calls(Cause.CLIENT_LEFT)
        self._scope.cancel()

    async def receive(self, parse: Callable[[Any], T], *, may_idle: bool = True) -> T | None:
        """The next request, or None when no more will be read. Raises `RpcError`."""
        stream = self.stream
        if (frame := await stream.receive(may_idle=may_idle)) is None:
            return None
        try:
            if not frame.compressed and len(frame.payload) <= _LONG:
                return self._parse(parse, frame)
            stream.charge(len(frame.payload))  # It may have to wait for a thread.
            return await offload(True, self._parse, parse, frame)
        finally:
            stream.settle()

    async def receive_one(self, parse: Callable[[Any], T]) -> T:
        """The request of a method that takes just one."""
        request = await self.receive(parse, may_idle=False)
        if request is None:
            raise RpcError(Status.INTERNAL, "the call ended without a request message")
        return request

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self.stream.send_headers(_BEGINNINGS[self._encoding])

    async def send(self, *parts: Data) -> None:
        """One task at a time. It leaves with the status, or on a `flush`. Raises `RpcError`."""
        if self._encoding is None or sum(map(len, parts)) < _WORTH_COMPRESSING:
            pieces = framing.frame(parts)
        else:
            pieces = await offload(True, framing.frame, parts, self._encoding)
        self.begin()
        await self.stream.send(pieces)

    def _parse(self, parse: Callable[[Any], T], frame: framing.Frame) -> T:
        payload = frame.payload
        if frame.compressed:
            payload = framing.inflate(payload, self.head.encoding, self.stream.limits.max_message)
        try:
            return parse(payload)
        except DecodeError as error:
            raise RpcError(Status.INTERNAL, f"Unable to parse request: {error}") from None

    def _end_calls(self, cause: Cause) -> None:
        for call in self.calls:
            call.cancel(cause)
        self.calls.clear()

    def _explain(self, error: Exception) -> RpcError | InferenceError:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, RpcError | InferenceError):
            return error.with_traceback(None)  # Its frames hold messages, and would make a cycle.
        log.error("error on a connection, in the gRPC call %r", self.head.path, exc_info=error)
        return RpcError(Status.INTERNAL, "internal error; the server's log has the details")


def refuse(stream: Stream, error: RpcError) -> None:
    """End a call whose headers are wrong."""
    status = (b":status", b"%d" % error.http_status)
    stream.end(header_block([status, *_HEADERS[1:], *trailers_of(error)]))
