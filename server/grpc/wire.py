"""Protobuf's wire format, as far as it takes to make a large message safe for protobuf to parse.

Protobuf holds the GIL until it has parsed a whole message, copies every byte, and may allocate
fifty times a message's size. So the bulk is cut out first, and the fields that remain are counted.
"""

from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from tercet.scheduler.conversions import check_cancelled
from tercet.scheduler.tensors import Data
from tercet.server.grpc.transport.status import RpcError, Status

VARINT, FIXED64, DELIMITED, GROUP, GROUP_END, FIXED32 = range(6)
_LAST_NUMBER = (1 << 29) - 1
_FIELDS_PER_CHECK = 1024
_MAX_GROUP_FIELDS = 100
_NOT_PACKED = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)


@lru_cache(1024)
def opening(field: int, length: int) -> bytes:
    """Encode the tag of a field numbered under 16, and its length as a varint."""
    encoded = [field << 3 | DELIMITED]
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])


def fields(data: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field's tag, its start, its value's start and its end. Raises `DecodeError`.

    A group, which no version 3 message has but any may skip, comes as one field.
    """
    end, size, count = 0, len(data), 0
    while end < size:
        start = end
        tag, value, end = _field(data, start)
        if tag & 7 == GROUP:
            end = _group_end(data, end)
        elif tag & 7 == GROUP_END:
            raise DecodeError("a group ends that has not begun")
        if end > size:
            raise DecodeError("a field runs past the end of its message")
        yield tag, start, value, end
        count += 1
        if not count % _FIELDS_PER_CHECK:
            check_cancelled()


def _field(data: memoryview, at: int) -> tuple[int, int, int]:
    tag, at = _varint(data, at)
    if not 0 < tag >> 3 <= _LAST_NUMBER:
        raise DecodeError(f"no field can have the number {tag >> 3}")
    kind = tag & 7
    if kind == DELIMITED:
        length, at = _varint(data, at)
        return tag, at, at + length
    if kind == VARINT:
        return tag, at, _varint(data, at)[1]
    if kind > FIXED32:
        raise DecodeError(f"a field has the unknown wire type {kind}")
    return tag, at, at + (8 if kind == FIXED64 else 4 if kind == FIXED32 else 0)


def _group_end(data: memoryview, at: int) -> int:
    depth = 1
    for _ in range(_MAX_GROUP_FIELDS):
        tag, _, at = _field(data, at)
        depth += (tag & 7 == GROUP) - (tag & 7 == GROUP_END)
        if not depth:
            return at
    raise DecodeError(f"an unknown group has over {_MAX_GROUP_FIELDS} fields")


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    try:
        if (value := data[at]) < 0x80:
            return value, at + 1
        value &= 0x7F
        for place in range(1, 10):
            value |= ((byte := data[at + place]) & 0x7F) << 7 * place
            if byte < 0x80:
                return value, at + place + 1
    except IndexError:
        pass
    raise DecodeError("a number does not end")


class Splitter:
    """Parses one message without its `bulk` fields, whose values are left as views.

    A bytes field then holds the key to its view. A message field holds nothing but a key for each
    time that it occurred, in its repeated bytes field.
    """

    def __init__(self, bulk: Collection[Any], max_fields: int, max_bytes: int) -> None:
        self.views: dict[bytes, memoryview] = {}
        self._bulk = bulk
        self._max_fields, self._max_bytes = max_fields, max_bytes
        self._fields = self._bytes = 0

    def parse(self, kind: Any, payload: Data) -> Any:
        """Parse the message. Raises `DecodeError`, or `RpcError` if what is left is too large."""
        return kind.FromString(self._without_bulk(kind.DESCRIPTOR, memoryview(payload)))

    def _without_bulk(self, descriptor: Any, data: memoryview) -> bytes:
        parts: list[Data] = []
        known = descriptor.fields_by_number
        for tag, start, value, end in fields(data):
            field = known.get(tag >> 3) if tag & 7 == DELIMITED else None
            if field is not None and field in self._bulk:
                self._count(1, 0)
                inner = self._cut(field, data[value:end])
            elif field is not None and field.message_type is not None:
                self._count(1, 0)
                inner = self._without_bulk(field.message_type, data[value:end])
            else:
                # Each byte of a group or of packed numbers may be an item.
                has_items = tag & 7 == GROUP or (field and field.type not in _NOT_PACKED)
                self._count(end - value + 1 if has_items else 1, end - start)
                parts.append(data[start:end])
                continue
            parts += opening(field.number, len(inner)), inner
        return b"".join(parts)

    def _cut(self, field: Any, value: memoryview) -> bytes:
        key = len(self.views).to_bytes(4)
        self.views[key] = value
        if field.message_type is None:
            return key
        [holder] = (f for f in field.message_type.fields if f.type == f.TYPE_BYTES)
        return opening(holder.number, len(key)) + key

    def _count(self, count: int, size: int) -> None:
        self._fields += count
        self._bytes += size
        if self._fields > self._max_fields:
            problem = f"has over {self._max_fields} fields"
        elif self._bytes > self._max_bytes:
            problem = f"has over {self._max_bytes} bytes"
        else:
            return
        message = f"the request {problem}, without counting its tensors' data or its files"
        raise RpcError(Status.INVALID_ARGUMENT, message)
