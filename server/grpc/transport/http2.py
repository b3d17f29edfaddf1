"""The server's side of an HTTP/2 connection, without I/O, and only as much as gRPC needs.

It never pushes, and it ignores priorities. Any breach of the protocol ends the connection, as RFC
9113, 5.4.1 allows. A stream is open while it is in `streams`; frames for one that has left are
dropped, since the client may have sent them before it knew.
"""

from collections.abc import Iterator
from typing import Protocol

from tercet.server.grpc.transport import frames, limits
from tercet.server.grpc.transport.frames import (
    ACK,
    END_HEADERS,
    END_STREAM,
    HEAD,
    LARGEST,
    PADDED,
    ErrorCode,
    Http2Error,
)
from tercet.server.grpc.transport.limits import MAX_FRAME
from tercet.server.grpc.transport.status import Headers

_FRAMES_PER_TURN = 128
_HEADER_BYTES = 32  # This many bytes take as long to decode as a frame does.
_HEADER_FRAMES = 4  # Starting or refusing a call takes as long as this many frames.
_LONG_KINDS = {frames.HEADERS, frames.CONTINUATION, frames.SETTINGS}
_HEAD_SIZE, _unpack_head = HEAD.size, HEAD.unpack_from
_TYPE_OFFSET, _DATA_TYPE = 3, bytes([frames.DATA])
_OURS = {
    frames.MAX_CONCURRENT_STREAMS: limits.MAX_STREAMS,
    frames.INITIAL_WINDOW_SIZE: limits.CALL_WINDOW,
    frames.MAX_FRAME_SIZE: limits.MAX_FRAME,
    frames.MAX_HEADER_LIST_SIZE: limits.MAX_HEADER_BLOCK,
}


class OpenStream(Protocol):
    """An open stream. The connection keeps these three up to date."""

    ended: bool  # The client will send no more.
    send_window: int
    receive_window: int

    def on_data(self, data: bytearray) -> None: ...

    def on_window(self) -> None: ...


class Listener(Protocol):
    def on_open(self, stream_id: int, headers: Headers, *, ended: bool) -> None:
        """Add the stream to `streams`, or else end it."""

    def on_reset(self, stream_id: int) -> None:
        """Take the stream out of `streams`."""

    def on_settings(self) -> None: ...

    def on_window(self) -> None: ...

    def on_pong(self, data: bytearray) -> None: ...


class Http2:
    def __init__(self, listener: Listener) -> None:
        self.unsent = bytearray()  # These whole frames wait for the socket.
        self.streams: dict[int, OpenStream] = {}
        self.newest = 0  # The last stream that the client opened has this id.
        self.send_window = self.first_send_window = frames.FIRST_WINDOW
        self._receive_window = frames.FIRST_WINDOW
        self._frame_size = frames.FRAME_SIZES.start
        self._listener = listener
        self._headers = frames.HeaderReader()
        self._unread = bytearray()
        self._preface = frames.PREFACE  # This part of the preface is still to come.
        self._due: int | None = frames.SETTINGS  # If it is set, only this type may come next.
        self._begun = (0, 0, bytearray())  # An unfinished header block's flags, stream and data.
        self._queue(frames.SETTINGS, 0, 0, b"".join(frames.SETTING.pack(*s) for s in _OURS.items()))
        self._renew_window()

    # These methods queue the server's frames.

    def send_headers(self, stream_id: int, block: bytes, *, last: bool = False) -> None:
        flags = END_HEADERS | END_STREAM if last else END_HEADERS
        self.unsent += HEAD.pack(len(block) << 8 | frames.HEADERS, flags, stream_id) + block

    def send_data(self, stream_id: int, data: bytes | memoryview) -> None:
        """Queue data, which must fit in the stream's window and the connection's."""
        size, unsent, most = len(data), self.unsent, self._frame_size
        self.send_window -= size
        self.streams[stream_id].send_window -= size
        for start in range(0, size, most):
            part = data[start : start + most]
            unsent += HEAD.pack(len(part) << 8 | frames.DATA, 0, stream_id)
            unsent += part

    def grant(self, stream_id: int, size: int) -> None:
        self.streams[stream_id].receive_window += size
        self._queue(frames.WINDOW_UPDATE, 0, stream_id, size.to_bytes(4))

    def reset(self, stream_id: int, code: ErrorCode) -> None:
        self._queue(frames.RST_STREAM, 0, stream_id, code.to_bytes(4))

    def ping(self, data: bytes) -> None:
        self._queue(frames.PING, 0, 0, data)

    def go_away(self, last_stream_id: int, why: str, code: ErrorCode = ErrorCode.NONE) -> None:
        body = last_stream_id.to_bytes(4) + code.to_bytes(4) + why[:256].encode()
        self._queue(frames.GOAWAY, 0, 0, body)

    def _queue(self, kind: int, flags: int, stream_id: int, body: bytes | bytearray = b"") -> None:
        self.unsent += HEAD.pack(len(body) << 8 | kind, flags, stream_id) + body

    def _renew_window(self) -> None:
        used = limits.CONNECTION_WINDOW - self._receive_window
        self._receive_window += used
        self._queue(frames.WINDOW_UPDATE, 0, 0, used.to_bytes(4))

    # These methods handle the client's frames.

    def receive(self, data: bytes | bytearray) -> Iterator[None]:
        """Act on each whole frame, and yield when others are due a turn. Raises `Http2Error`."""
        if self._preface:
            data = self._after_preface(data)
        unread, start, count = self._unread, 0, 0
        unread += data
        size = len(unread)
        while (middle := start + _HEAD_SIZE) <= size:
            word, flags, stream_id = _unpack_head(unread, start)
            length, kind = word >> 8, word & 0xFF
            if length > MAX_FRAME:
                message = f"a frame has {length} bytes; the limit is {MAX_FRAME}"
                raise Http2Error(message, ErrorCode.FRAME_SIZE)
            if (end := middle + length) > size:
                break
            if self._due is not None and kind != self._due:
                raise Http2Error(
                    f"a frame of type {kind} came when one of type {self._due} was due"
                )
            start = end
            _HANDLERS[kind](self, flags, stream_id & LARGEST, unread[middle:end])
            count += 1
            if kind in _LONG_KINDS:
                count += _HEADER_FRAMES - 1 + length // _HEADER_BYTES
                if kind == frames.SETTINGS:
                    count += len(self.streams)  # It may have changed the window of each.
            # A call that had to wait for its message could be overtaken by the next call.
            if count >= _FRAMES_PER_TURN and not (
                kind == frames.HEADERS and unread.startswith(_DATA_TYPE, start + _TYPE_OFFSET)
            ):
                count = 0
                yield
        del unread[:start]

    def _after_preface(self, data: bytes | bytearray) -> bytes | bytearray:
        size = len(self._preface)
        if not self._preface.startswith(data[:size]):
            raise Http2Error("this port speaks gRPC, so a connection must begin as HTTP/2")
        self._preface = self._preface[len(data) :]
        return data[size:]

    def _on_data(self, flags: int, stream_id: int, body: bytearray) -> None:
        self._receive_window -= len(body)  # It is renewed long before it could run out.
        if self._receive_window < limits.CONNECTION_WINDOW // 2:
            self._renew_window()
        data = frames.unpadded(body, flags) if flags & PADDED else body
        if (stream := self.streams.get(stream_id)) is None:
            self._check_was_open("DATA", stream_id)
            return
        stream.receive_window -= len(body)
        if stream.receive_window < 0:
            raise Http2Error(
                f"stream {stream_id} was sent more than its window", ErrorCode.FLOW_CONTROL
            )
        _continue(stream, stream_id, flags, data)

    def _on_headers(self, flags: int, stream_id: int, body: bytearray) -> None:
        if stream_id % 2 == 0:
            raise Http2Error(f"a client cannot open stream {stream_id}, which is even")
        if flags & (PADDED | frames.HAS_PRIORITY):
            body = frames.unpadded(body, flags, 5 if flags & frames.HAS_PRIORITY else 0)
        if not flags & END_HEADERS:
            self._due, self._begun = frames.CONTINUATION, (flags, stream_id, body)
            return
        headers = self._headers.read(body)  # Even if they are dropped, they may change the table.
        if stream_id > self.newest:
            self.newest = stream_id
            self._listener.on_open(stream_id, headers, ended=bool(flags & END_STREAM))
        elif not flags & END_STREAM:
            raise Http2Error(f"stream {stream_id} cannot be opened after stream {self.newest}")
        elif (stream := self.streams.get(stream_id)) is not None:
            _continue(stream, stream_id, flags, bytearray())  # gRPC has no use for such trailers.

    def _on_continuation(self, flags: int, stream_id: int, body: bytearray) -> None:
        first_flags, begun_id, block = self._begun
        if self._due is None or stream_id != begun_id:
            raise Http2Error(f"stream {stream_id} has no header block to continue")
        block += body
        if len(block) > limits.MAX_HEADER_BLOCK:
            raise frames.too_many_headers()
        if flags & END_HEADERS:
            self._due, self._begun = None, (0, 0, bytearray())
            self._on_headers(first_flags & END_STREAM | END_HEADERS, stream_id, block)

    def _on_window_update(self, flags: int, stream_id: int, body: bytearray) -> None:
        if len(body) != 4:
            raise _wrong_size("WINDOW_UPDATE")
        if not (size := int.from_bytes(body) & LARGEST):
            raise Http2Error("a WINDOW_UPDATE grants nothing")
        if stream_id == 0:
            self.send_window = _widened(self.send_window, size)
            self._listener.on_window()
        elif (stream := self.streams.get(stream_id)) is not None:
            stream.send_window = _widened(stream.send_window, size)
            stream.on_window()
        else:
            self._check_was_open("WINDOW_UPDATE", stream_id)

    def _on_reset(self, flags: int, stream_id: int, body: bytearray) -> None:
        if len(body) != 4:
            raise _wrong_size("RST_STREAM")
        # The RFC forbids the reset of a stream that was never opened. But many releases of gRPC's C
        # core send one, for a call that is cancelled before its headers have left.
        if stream_id % 2 == 0:
            raise Http2Error(f"a client cannot reset stream {stream_id}, which is even")
        if stream_id in self.streams:
            self._listener.on_reset(stream_id)

    def _on_ping(self, flags: int, stream_id: int, body: bytearray) -> None:
        _check_shared("PING", stream_id, fits=len(body) == 8)
        if flags & ACK:
            self._listener.on_pong(body)
        else:
            self._queue(frames.PING, ACK, 0, body)

    def _on_settings(self, flags: int, stream_id: int, body: bytearray) -> None:
        fits = not body if flags & ACK else len(body) % frames.SETTING.size == 0
        _check_shared("SETTINGS", stream_id, fits=fits)
        if flags & ACK:
            return  # Ours ask nothing of the client that was not true before it had them.
        before = self.first_send_window
        for name, value in frames.SETTING.iter_unpack(body):
            if name == frames.INITIAL_WINDOW_SIZE:
                self.first_send_window = _widened(0, value)
            elif name == frames.MAX_FRAME_SIZE and value in frames.FRAME_SIZES:
                self._frame_size = value
            elif name == frames.MAX_FRAME_SIZE or (name == frames.ENABLE_PUSH and value > 1):
                raise Http2Error(f"setting {name} cannot be {value}")
        if change := self.first_send_window - before:
            for stream in self.streams.values():
                stream.send_window = _widened(stream.send_window, change)
                stream.on_window()
        self._due = None
        self._queue(frames.SETTINGS, ACK, 0)
        self._listener.on_settings()

    def _on_priority(self, flags: int, stream_id: int, body: bytearray) -> None:
        if len(body) != 5:
            raise _wrong_size("PRIORITY")
        if stream_id == 0:
            raise Http2Error("a PRIORITY frame needs a stream")

    def _on_go_away(self, flags: int, stream_id: int, body: bytearray) -> None:
        # A client's GOAWAY is about streams that a server opens. Its own calls go on.
        _check_shared("GOAWAY", stream_id, fits=len(body) >= 8)

    def _on_push(self, flags: int, stream_id: int, body: bytearray) -> None:
        raise Http2Error("a client cannot push")

    def _on_unknown(self, flags: int, stream_id: int, body: bytearray) -> None:
        pass

    def _check_was_open(self, frame: str, stream_id: int) -> None:
        if stream_id % 2 == 0 or stream_id > self.newest:
            raise Http2Error(f"a {frame} frame names stream {stream_id}, which was never opened")


_HANDLERS = dict.fromkeys(range(256), Http2._on_unknown) | {
    frames.DATA: Http2._on_data,
    frames.HEADERS: Http2._on_headers,
    frames.PRIORITY: Http2._on_priority,
    frames.RST_STREAM: Http2._on_reset,
    frames.SETTINGS: Http2._on_settings,
    frames.PUSH_PROMISE: Http2._on_push,
    frames.PING: Http2._on_ping,
    frames.GOAWAY: Http2._on_go_away,
    frames.WINDOW_UPDATE: Http2._on_window_update,
    frames.CONTINUATION: Http2._on_continuation,
}


def _continue(stream: OpenStream, stream_id: int, flags: int, data: bytearray) -> None:
    if stream.ended:
        raise Http2Error(f"stream {stream_id} was sent more after its end", ErrorCode.STREAM_CLOSED)
    stream.ended = bool(flags & END_STREAM)
    stream.on_data(data)


def _widened(window: int, size: int) -> int:
    if window + size > LARGEST:
        raise Http2Error("a window cannot be over 2^31 - 1", ErrorCode.FLOW_CONTROL)
    return window + size


def _wrong_size(frame: str) -> Http2Error:
    return Http2Error(f"a {frame} frame has the wrong length", ErrorCode.FRAME_SIZE)


def _check_shared(frame: str, stream_id: int, *, fits: bool) -> None:
    if not fits:
        raise _wrong_size(frame)
    if stream_id:
        raise Http2Error(f"a {frame} frame is for the connection, not for stream {stream_id}")
