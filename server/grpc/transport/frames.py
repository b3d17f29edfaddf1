"""HTTP/2's vocabulary (RFC 9113), and its header blocks."""

import re
import struct
from enum import IntEnum
from typing import cast

import hpack

from tercet.server.grpc.transport.limits import MAX_HEADER_BLOCK, UNCOUNTED
from tercet.server.grpc.transport.status import Headers

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
HEAD = struct.Struct(">IBI")  # It holds the length and type, the flags and the stream.
SETTING = struct.Struct(">HI")
LARGEST = 2**31 - 1  # No window and no stream's id may be larger.
FIRST_WINDOW = 65535
FRAME_SIZES = range(1 << 14, 1 << 24)

# Types, flags and settings are plain numbers, which are quicker than an enum's members.
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS = range(5)
PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(5, 10)
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 1, 1, 4, 8, 32
ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE = range(2, 5)
MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = 5, 6

_NO_TABLE = b"\x20"  # RFC 7541, 6.3: a table size of zero, which suits any client's setting.
# A block needs two table sizes at most (4.2). No limit of hpack's counts them, and they are slow.
_MANY_SIZES = re.compile(rb"(?:[\x20-\x3e]|\x3f[\x80-\xff]*+[\x00-\x7f]){8}")


class ErrorCode(IntEnum):
    """The code in a RST_STREAM or a GOAWAY."""

    NONE = 0
    PROTOCOL = 1
    FLOW_CONTROL = 3
    STREAM_CLOSED = 5
    FRAME_SIZE = 6
    REFUSED_STREAM = 7
    COMPRESSION = 9
    ENHANCE_YOUR_CALM = 11


class Http2Error(Exception):
    """The client broke the protocol, which ends its connection."""

    def __init__(self, message: str, code: ErrorCode = ErrorCode.PROTOCOL) -> None:
        super().__init__(message)
        self.code = code


def header_block(headers: Headers) -> bytes:
    """Encode up to 16 KiB of headers with no compression table, so they suit any connection."""
    return _NO_TABLE + hpack.Encoder().encode([(*field, True) for field in headers], huffman=False)


class HeaderReader:
    """Decodes one connection's header blocks. A repeat of the last block gets the same list."""

    def __init__(self) -> None:
        self._decoder = hpack.Decoder(MAX_HEADER_BLOCK)
        self._block: bytearray | None = None  # It is the last block, if that left the table alone.
        self._headers: Headers = []

    def read(self, block: bytearray) -> Headers:
        """Decode a block. Raises `Http2Error`."""
        if block != self._block:
            if _MANY_SIZES.match(block):
                raise Http2Error("a header block keeps resizing its table", ErrorCode.COMPRESSION)
            before = self._table()
            try:
                self._headers = cast(Headers, self._decoder.decode(bytes(block), raw=True))
            except hpack.OversizedHeaderListError:
                raise too_many_headers() from None
            except hpack.HPACKError as error:
                raise Http2Error(
                    f"a malformed header block: {error}", ErrorCode.COMPRESSION
                ) from None
            is_kept = len(block) <= UNCOUNTED and self._table() == before
            self._block = block if is_kept else None
        return self._headers

    def _table(self) -> tuple[object, ...]:
        table = self._decoder.header_table
        return table.maxsize, *table.dynamic_entries


def too_many_headers() -> Http2Error:
    return Http2Error(
        f"a header block is over {MAX_HEADER_BLOCK} bytes", ErrorCode.ENHANCE_YOUR_CALM
    )


def unpadded(body: bytearray, flags: int, skip: int = 0) -> bytearray:
    """Strip a frame's padding and its first `skip` bytes. Raises `Http2Error`."""
    start = skip + bool(flags & PADDED)
    if len(body) < start:
        raise Http2Error("a frame is too short for its flags", ErrorCode.FRAME_SIZE)
    end = len(body) - (body[0] if flags & PADDED else 0)
    if end < start:
        raise Http2Error("a frame's padding is longer than its content")
    return body[start:end]
