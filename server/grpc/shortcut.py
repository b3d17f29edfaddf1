"""The four frames that make up nearly every call, applied straight to jh2's state.

jh2 builds a frame object for each and passes it through two state machines, which is a fifth of
what a small call costs. A frame is taken here only if it is plain and certain to be legal. At the
first that is not, jh2 gets the rest of the data. A property test holds the two ways equal.
"""

from collections.abc import Iterator
from typing import Any

from jh2 import events
from jh2.connection import AllowedStreamIDs, ConnectionState, _decode_headers
from jh2.stream import StreamState

from tercet.server.grpc.http2 import DATA, END_HEADERS, END_STREAM, FRAME, HEADERS, Http2
from tercet.server.grpc.limits import MAX_FRAME

_PING, _WINDOW_UPDATE = 6, 8
_ACK = 1
_INDEXED = bytes(range(0x81, 0xFF))  # RFC 7541, 6.1: such a field changes no table.
_LARGEST = 2**31 - 1  # For a window, and for a stream's id.
_OPEN, _ENDED = StreamState.OPEN, StreamState.HALF_CLOSED_REMOTE


class QuickHttp2(Http2):
    # A client's next call mostly has the same block, which then means the same headers.
    _last_block: bytes | None = None
    _last_headers: Any = None

    def receive_frames(self, data: bytes) -> Iterator[list[events.Event]]:
        buffer, start = self.incoming_buffer, 0
        # jh2 opens the connection at its first call, and may be partway through a frame or block.
        if self.state_machine.state is ConnectionState.SERVER_OPEN and not (
            buffer._data or buffer._headers_buffer
        ):
            while (body := start + FRAME.size) <= len(data):
                word, flags, stream_id = FRAME.unpack_from(data, start)
                length, kind = word >> 8, word & 0xFF
                if length > MAX_FRAME or body + length > len(data):
                    break
                happened = self._take(kind, flags, stream_id, data[body : body + length])
                if happened is None:
                    break
                start = body + length
                yield happened
        if start < len(data):
            self._last_block = None
            yield from super().receive_frames(data[start:])

    def _take(self, kind: int, flags: int, stream_id: int, body: bytes) -> list[Any] | None:
        if kind == HEADERS:
            is_new = stream_id % 2 and self.highest_inbound_stream_id < stream_id <= _LARGEST
            return self._take_headers(stream_id, body) if is_new and flags == END_HEADERS else None
        if kind == _PING and (flags, stream_id, len(body)) == (0, 0, 8):
            self._data_to_send += FRAME.pack(8 << 8 | _PING, _ACK, 0) + body
            ping = events.PingReceived()
            ping.ping_data = body
            return [ping]
        stream = self.streams.get(stream_id)
        state = None if stream is None else stream.state_machine.state
        if kind == DATA and state is _OPEN and flags <= END_STREAM:
            return self._take_data(stream, body, ends=flags == END_STREAM)
        if kind == _WINDOW_UPDATE and len(body) == 4:
            if stream_id == 0:
                return _take_window(self, 0, int.from_bytes(body))
            if state is _OPEN or state is _ENDED:
                return _take_window(stream, stream_id, int.from_bytes(body))
        return None

    def _take_headers(self, stream_id: int, block: bytes) -> list[Any]:
        if block != self._last_block:
            self._last_headers = _decode_headers(self.decoder, block)
            self._last_block = None if block.strip(_INDEXED) else block
        event = events.RequestReceived()
        event.stream_id, event.headers = stream_id, self._last_headers
        stream = self._begin_new_stream(stream_id, AllowedStreamIDs.ODD)
        machine = stream.state_machine
        machine.state, machine.client, machine.headers_received = _OPEN, False, True
        stream._initialize_content_length(event.headers)
        return [event]

    def _take_data(self, stream: Any, data: bytes, *, ends: bool) -> list[Any] | None:
        windows = (self._inbound_flow_control_window_manager, stream._inbound_window_manager)
        room = min(windows[0].current_window_size, windows[1].current_window_size)
        if len(data) > room or stream._expected_content_length is not None:
            return None
        for window in windows:
            window.current_window_size -= len(data)
        event = events.DataReceived()
        event.stream_id, event.data, event.flow_controlled_length = (
            stream.stream_id,
            data,
            len(data),
        )
        if not ends:
            return [event]
        stream.state_machine.state = _ENDED
        event.stream_ended = events.StreamEnded()
        event.stream_ended.stream_id = stream.stream_id
        return [event, event.stream_ended]


def _take_window(owner: Any, stream_id: int, delta: int) -> list[Any] | None:
    if not 0 < delta <= _LARGEST - max(0, owner.outbound_flow_control_window):
        return None
    owner.outbound_flow_control_window += delta
    event = events.WindowUpdated()
    event.stream_id, event.delta = stream_id, delta
    return [event]
