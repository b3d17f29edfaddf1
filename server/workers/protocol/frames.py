"""Packs messages into frames, which are small enough that no message delays another for long.

A frame is a kind, a length and at most `FRAME_SIZE` bytes of MessagePack. Short messages travel
together in one frame. A long one is cut into parts, and urgent messages may pass between them.
"""

import struct
from collections import deque
from typing import Generic, TypeVar

import msgspec

FRAME_SIZE = 256 << 10

_HEADER = struct.Struct("<BI")
_ARRAY = struct.Struct(">BI")  # This is how MessagePack opens a list.
_ARRAY_TAG = 0xDD
_CAPACITY = FRAME_SIZE - _ARRAY.size
_KEPT = 2 << 20  # A buffer up to this size is kept for the next long message.
_WHOLE, _PART, _LAST_PART = range(3)
_encode = msgspec.msgpack.Encoder().encode

M = TypeVar("M")


class LinkError(Exception):
    """The link cannot go on. The message says why."""


class TooLongError(Exception):
    """A message was not sent, since the other end would refuse it. The link goes on."""


class Packer:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._urgent: deque[bytes] = deque()
        self._work: deque[bytes] = deque()
        self._rest = memoryview(b"")  # This is the unsent part of a long message.

    def __bool__(self) -> bool:
        return bool(self._work or self._urgent or self._rest)

    def add(self, channel: int, message: object) -> None:
        """Queue a message. Raises `TooLongError` if it is over the limit."""
        data = _encode((channel, message))
        if len(data) > self.limit:
            raise TooLongError(
                f"{len(data)} bytes, and the link to a worker carries at most {self.limit} "
                "(--worker-max-message-size)"
            )
        self._work.append(data)

    def add_urgent(self, channel: int, message: object) -> None:
        """Queue a short message that overtakes all but other urgent ones."""
        data = _encode((channel, message))
        (self._urgent if len(data) <= _CAPACITY else self._work).append(data)

    def take(self) -> bytes:
        """Return the next frame. Call this only if the packer is not empty."""
        parts: list[bytes] = []
        size = _gather(self._urgent, parts, 0)
        if not self._rest:
            size = _gather(self._work, parts, size)
        if parts:
            header = _HEADER.pack(_WHOLE, _ARRAY.size + size)
            return b"".join([header, _ARRAY.pack(_ARRAY_TAG, len(parts)), *parts])
        rest = self._rest or memoryview(self._work.popleft())
        # An empty view would keep the whole message.
        part, self._rest = rest[:FRAME_SIZE], rest[FRAME_SIZE:] or memoryview(b"")
        return _HEADER.pack(_PART if self._rest else _LAST_PART, len(part)) + part


def _gather(source: deque[bytes], parts: list[bytes], size: int) -> int:
    while source and size + len(source[0]) <= _CAPACITY:
        size += len(source[0])
        parts.append(source.popleft())
    return size


class Unpacker(Generic[M]):
    """Parses frames. It stores only bytes that have arrived, and never more than the limit."""

    def __init__(self, messages: object, limit: int) -> None:
        self.limit = limit
        self._one = msgspec.msgpack.Decoder(tuple[int, messages])  # type: ignore[valid-type]
        self._many = msgspec.msgpack.Decoder(list[tuple[int, messages]])  # type: ignore[valid-type]
        self._buffer = bytearray()  # This holds an incomplete frame.
        self._needed = 0
        self._long = bytearray()  # This is reused, since fresh memory costs more than the copy.
        self._filled = 0
        self._remaining = 0  # This many bytes of the current part are still to come.
        self._is_last = False

    def feed(self, data: bytes | memoryview) -> list[tuple[int, M]]:
        """Return each message that is now complete, with its channel. Raises `LinkError`."""
        if self._buffer:
            self._buffer += data
            if len(self._buffer) < self._needed:
                return []
            data, self._buffer = memoryview(self._buffer), bytearray()
        messages: list[tuple[int, M]] = []
        try:
            self._buffer += self._parse(memoryview(data), messages)
        except (ValueError, RecursionError) as error:
            raise LinkError(f"it sent a message that cannot be read: {error}") from None
        return messages

    def _parse(self, data: memoryview, messages: list[tuple[int, M]]) -> memoryview:
        """Parse what is complete and return the rest, which must grow to `_needed` bytes."""
        while True:
            if self._remaining:
                part, data = data[: self._remaining], data[self._remaining :]
                self._long[self._filled : self._filled + len(part)] = part
                self._filled += len(part)
                self._remaining -= len(part)
                if self._is_last and not self._remaining:
                    messages.append(self._finish_long())
            self._needed = _HEADER.size
            if len(data) < _HEADER.size:
                return data
            kind, size = _HEADER.unpack_from(data)
            if kind > _LAST_PART or not 0 < size <= FRAME_SIZE:
                raise LinkError(f"it sent a frame of kind {kind} and {size} bytes")
            if kind == _WHOLE:
                self._needed += size
                if len(data) < self._needed:
                    return data
                messages += self._many.decode(data[_HEADER.size : self._needed])
            elif self._filled + size > self.limit:
                raise LinkError(f"it sent a message of over {self.limit} bytes")
            else:
                self._remaining, self._is_last = size, kind == _LAST_PART
            data = data[self._needed :]

    def _finish_long(self) -> tuple[int, M]:
        with memoryview(self._long) as view:
            message: tuple[int, M] = self._one.decode(view[: self._filled])
        self._filled = 0
        if len(self._long) > _KEPT:
            self._long = bytearray()
        return message
