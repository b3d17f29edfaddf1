"""gRPC's layer over HTTP/2, without I/O: a call's headers, and its length-prefixed messages."""

import math
import struct
from collections.abc import Sequence
from itertools import chain

import msgspec

from tercet.scheduler.tensors import LARGE, Data
from tercet.server.grpc.transport.limits import MAX_CONTROL_MESSAGE, MAX_METADATA
from tercet.server.grpc.transport.status import Headers, RpcError, Status
from tercet.server.net import compression
from tercet.server.net.memory import Claim

_PREFIX = struct.Struct(">BI")  # It says whether a message is compressed, and its length.
_UNITS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_CONTENT_TYPES = (b"application/grpc", b"application/grpc+proto")
_FIELD_OVERHEAD = 32  # HTTP/2 adds this for each field when it measures a header list.


class Head(msgspec.Struct, gc=False):
    path: str
    timeout: float
    encoding: str | None
    metadata: dict[bytes, bytes]
    size: int


def parse_head(headers: Headers) -> Head:
    """Check and parse a call's headers. Raises `RpcError`."""
    size = sum(map(len, chain.from_iterable(headers))) + _FIELD_OVERHEAD * len(headers)
    if size > MAX_METADATA:
        message = f"the call's metadata takes {size} bytes; the limit is {MAX_METADATA}"
        raise RpcError(Status.RESOURCE_EXHAUSTED, message)
    fields = dict(headers)
    if fields.get(b"content-type", b"").partition(b";")[0] not in _CONTENT_TYPES:
        message = "this port speaks gRPC: the content-type must be application/grpc"
        raise RpcError(Status.INTERNAL, message, 415)
    if fields.get(b":method") != b"POST":
        raise RpcError(Status.INTERNAL, "a gRPC call's method must be POST", 405)
    encoding = fields.get(b"grpc-encoding", b"identity").decode("latin-1")
    if encoding != "identity" and encoding not in compression.ENCODINGS:
        message = f"grpc-encoding {encoding!r} is not supported: use gzip or deflate"
        raise RpcError(Status.UNIMPLEMENTED, message)
    timeout = fields.get(b"grpc-timeout")
    return Head(
        fields.get(b":path", b"").decode("latin-1"),
        math.inf if timeout is None else parse_timeout(timeout),
        None if encoding == "identity" else encoding,
        fields,
        size,
    )


def parse_timeout(value: bytes) -> float:
    digits, unit = value[:-1], value[-1:]
    if not (digits.isdigit() and len(digits) <= 8 and unit in _UNITS):
        raise RpcError(
            Status.INTERNAL,
            f"malformed grpc-timeout {value.decode('latin-1')!r}: "
            "expected up to 8 digits and one of the units H, M, S, m, u, n",
        )
    return int(digits) * _UNITS[unit]


def frame(parts: Sequence[Data], encoding: str | None = None) -> Sequence[Data]:
    """Encode one message, in pieces if it is large."""
    if encoding is not None:
        parts = compression.compress_parts(parts, encoding)
    size = sum(map(len, parts))
    parts = [_PREFIX.pack(encoding is not None, size), *parts]
    return parts if size >= LARGE else [b"".join(parts)]


class Frame(msgspec.Struct, gc=False):
    compressed: bool
    payload: Data


class Deframer:
    """Cuts a stream's bytes into messages, however they were split on the way."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self.taken = 0  # The next message starts at this offset in the stream.
        self.missing = 0  # That message lacked this many bytes when `take` last returned None.

    @property
    def held(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes | bytearray) -> int:
        """Return how much is held."""
        self._buffer += data
        return len(self._buffer)

    def clear(self) -> None:
        self._buffer = bytearray()

    def take(self, max_message: int) -> Frame | None:
        """Return the next message if it is whole. A wrong prefix raises `RpcError` at once."""
        buffer, end = self._buffer, _PREFIX.size
        if len(buffer) >= end:
            flag, length = _PREFIX.unpack_from(buffer)
            if flag > 1:
                raise RpcError(
                    Status.INTERNAL, f"a message's compressed flag is {flag}, not 0 or 1"
                )
            if length > max_message:
                raise too_large(f"{length} vs. {max_message}", max_message)
            end += length
            if len(buffer) >= end:
                payload: Data = memoryview(buffer).toreadonly()[_PREFIX.size : end]
                if length >= LARGE and len(buffer) - end <= length // 8:
                    self._buffer = buffer[end:]
                else:  # A view would keep all that the client has sent ahead.
                    payload = bytes(payload)
                    del buffer[:end]
                self.taken += end
                return Frame(flag == 1, payload)
        self.missing = end - len(buffer)
        return None


async def inflate(payload: Data, encoding: str | None, max_message: int, claim: Claim) -> bytes:
    """Decompress a message. Raises `RpcError`, or `InferenceError` if the claim cannot grow."""
    if encoding is None:
        raise RpcError(
            Status.INTERNAL, "a message is compressed, but the call has no grpc-encoding"
        )
    try:
        plain = await compression.inflate(payload, encoding, max_message, claim)
    except ValueError as error:
        raise RpcError(Status.INTERNAL, f"a message is not valid {encoding}: {error}") from None
    if len(plain) > max_message:
        raise too_large(f"over {max_message} once decompressed", max_message)
    return plain


def too_large(sizes: str, limit: int) -> RpcError:
    hint = "Use --grpc-max-message-size to increase the limit."
    if limit == MAX_CONTROL_MESSAGE:
        hint = "Only inference and the upload of a model may be larger."
    return RpcError(
        Status.RESOURCE_EXHAUSTED, f"Received message larger than max ({sizes}). {hint}"
    )
