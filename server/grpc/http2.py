"""jh2's state machine, made fit for a server. Only this and `shortcut` use its internals.

jh2 checks all that arrives. Responses go around it, since they are always HEADERS, DATA, HEADERS
and their header blocks can be encoded once for all calls.
"""

import struct
from collections.abc import Callable, Iterator
from typing import Any

from jh2._hazmat import Encoder
from jh2.config import H2Configuration
from jh2.connection import H2Connection
from jh2.errors import ErrorCodes
from jh2.events import Event
from jh2.exceptions import DenialOfServiceError, FrameTooLargeError, ProtocolError
from jh2.hyperframe.exceptions import HyperframeError
from jh2.hyperframe.frame import GoAwayFrame
from jh2.settings import SettingCodes, Settings
from jh2.stream import StreamClosedBy

from tercet.server.grpc import limits

_FRAME_HEADER = 9
FRAME = struct.Struct(">IBI")  # Three bytes of length and one of type, the flags, the stream.
DATA, HEADERS = 0, 1
END_STREAM, END_HEADERS = 1, 4
_NO_TABLE = b"\x20"  # RFC 7541, 6.3: a table size of zero, which suits any client's setting.
_KNOWN_SETTINGS = frozenset(SettingCodes)
# What HTTP/2 starts with. For both ends, jh2 assumes a browser's values instead.
_INITIAL = {SettingCodes.HEADER_TABLE_SIZE: 4096, SettingCodes.INITIAL_WINDOW_SIZE: 65535}
_OURS = _INITIAL | {
    SettingCodes.INITIAL_WINDOW_SIZE: limits.STREAM_WINDOW,
    SettingCodes.MAX_CONCURRENT_STREAMS: limits.MAX_STREAMS,
    SettingCodes.MAX_FRAME_SIZE: limits.MAX_FRAME,
    SettingCodes.MAX_HEADER_LIST_SIZE: limits.MAX_HEADER_BLOCK,
}
# `parse_head` checks each header that we use.
_CONFIG = H2Configuration(
    client_side=False,
    validate_inbound_headers=False,
    normalize_inbound_headers=False,
)


def header_block(headers: list[tuple[bytes, bytes]]) -> bytes:
    """It uses no compression table, so it is good on any connection. It must fit in 16 KiB."""
    fields: bytes = Encoder().encode([(name, value, True) for name, value in headers], False)
    return _NO_TABLE + fields


class Http2(H2Connection):  # type: ignore[misc]  # jh2 ships no types.
    # jh2 remembers how 65,536 streams ended, only to excuse late trailers, which gRPC never sends.
    MAX_CLOSED_STREAMS = 256

    def __init__(self) -> None:
        super().__init__(_CONFIG)
        self.remote_settings = Settings(client=True, initial_values=_INITIAL)
        self.local_settings = Settings(client=False, initial_values=_OURS)
        self.decoder.max_allowed_table_size = self.local_settings.header_table_size
        self.decoder.max_header_list_size = limits.MAX_HEADER_BLOCK
        self.incoming_buffer.max_frame_size = limits.MAX_FRAME
        self.initiate_connection()
        self.renew_window()

    @property
    def unsent(self) -> int:
        return len(self._data_to_send)

    @property
    def open_inbound_streams(self) -> int:
        # jh2 would walk all streams for each new one, and end the connection at one too many.
        # The session counts them, and refuses just that stream.
        return 0

    def receive_frames(self, data: bytes) -> Iterator[list[Event]]:
        """Each frame's events, before the next frame has any effect. Raises `ProtocolError`.

        `receive_data` would expand all the header blocks in `data` at once.
        """
        buffer = self.incoming_buffer
        buffer.add_data(data)
        try:
            for frame in buffer:
                yield self._receive_frame(frame)
        except HyperframeError as error:
            raise ProtocolError(str(error)) from None
        # jh2 looks at these sizes only once it holds the whole of a frame or a block.
        rest = buffer._data
        if len(rest) >= _FRAME_HEADER and (size := int.from_bytes(rest[:3])) > limits.MAX_FRAME:
            raise FrameTooLargeError(f"a frame has {size} bytes; the limit is {limits.MAX_FRAME}")
        if sum([len(part.data) for part in buffer._headers_buffer]) > limits.MAX_HEADER_BLOCK:
            raise DenialOfServiceError(f"a header block is over {limits.MAX_HEADER_BLOCK} bytes")

    def queue_headers(self, stream_id: int, block: bytes, *, last: bool = False) -> None:
        """After the last, `forget` the stream before another frame is received."""
        flags = END_HEADERS | END_STREAM if last else END_HEADERS
        self._data_to_send += FRAME.pack(len(block) << 8 | HEADERS, flags, stream_id) + block

    def queue_data(self, stream_id: int, data: memoryview) -> None:
        """It must fit in the stream's window and the connection's."""
        self.outbound_flow_control_window -= len(data)
        self.streams[stream_id].outbound_flow_control_window -= len(data)
        step = self.max_outbound_frame_size
        for start in range(0, len(data), step):
            part = data[start : start + step]
            self._data_to_send += FRAME.pack(len(part) << 8 | DATA, 0, stream_id)
            self._data_to_send += part

    def write_some(self, send: Callable[[bytearray], int]) -> None:
        del self._data_to_send[: send(self._data_to_send)]

    def renew_window(self) -> None:
        used = limits.CONNECTION_WINDOW - self.inbound_flow_control_window
        if used > limits.CONNECTION_WINDOW // 2:
            self.increment_flow_control_window(used)

    def forget(self, stream_id: int) -> None:
        """Drop a stream that has closed."""
        closed_by = self.streams.pop(stream_id).closed_by
        self._closed_streams[stream_id] = closed_by or StreamClosedBy.SEND_END_STREAM

    def go_away(self, last_stream_id: int, code: int = ErrorCodes.NO_ERROR, why: str = "") -> None:
        """Unlike `close_connection`, this lets the open streams finish."""
        text = why[:256].encode(errors="backslashreplace")
        self._prepare_for_sending([GoAwayFrame(0, last_stream_id, code, text)])

    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[Event]]:
        # A client's GOAWAY is about streams that a server opens. Its own calls go on.
        return [], []

    def _receive_settings_frame(self, frame: Any) -> Any:
        # jh2 would keep each of the 65,536 that a client can name.
        frame.settings = {k: v for k, v in frame.settings.items() if k in _KNOWN_SETTINGS}
        return super()._receive_settings_frame(frame)
