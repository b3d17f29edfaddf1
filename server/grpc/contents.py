"""Turns typed `InferTensorContents` into the raw bytes that the engine carries."""

import io
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import InferTensorContents

from tercet.scheduler.conversions import check_cancelled
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.tensors import ITEM_SIZES, Data, Shape, dtype_of, pack_strings
from tercet.server.grpc import wire

# Each field can carry these datatypes, of which the first is its own.
_FIELDS = {
    "bool_contents": ("BOOL",),
    "int_contents": ("INT32", "INT16", "INT8"),
    "int64_contents": ("INT64",),
    "uint_contents": ("UINT32", "UINT16", "UINT8"),
    "uint64_contents": ("UINT64",),
    "fp32_contents": ("FP32",),
    "fp64_contents": ("FP64",),
    "bytes_contents": ("BYTES",),
}
_NAMES = {field.number: field.name for field in InferTensorContents.DESCRIPTOR.fields}
_SLICE = 16 << 10  # A thread gives up the GIL after parsing this many bytes.
_LONGEST_VARINT = 10
_MAX_RANK = 64  # This is NumPy's limit. The product of thousands of dimensions would be slow.


def pack(contents: Any, datatype: str, where: str) -> bytes:
    """Return the raw bytes. `where` names the input in errors. Raises `InferenceError`."""
    packed = b""
    for field, values in contents.ListFields():  # Only one of them can suit the datatype.
        _check_field(field.name, datatype, where)
        if datatype == "BYTES":
            packed = pack_strings(values)
        else:
            packed = _numbers(values[:], _FIELDS[field.name][0], datatype, where)
    return packed


def most_packed(encoded: int, datatype: str, shape: Shape) -> int:
    """Return the largest packed size of a valid tensor of `encoded` bytes."""
    count = min(encoded, max(0, math.prod(shape))) if len(shape) <= _MAX_RANK else 0
    if datatype not in ITEM_SIZES:  # A string's tag and length take two bytes at least.
        return encoded + 2 * min(count, encoded // 2)
    size = count * ITEM_SIZES[datatype]
    return min(size, encoded) if datatype in ("FP32", "FP64") else size


def pack_encoded(messages: Sequence[memoryview], datatype: str, where: str, most: int) -> bytes:
    """Parse and pack contents in steps that can be cancelled. It may also raise `DecodeError`."""
    packed = io.BytesIO()
    for message in messages:
        for piece in _pieces(message, datatype, where):
            check_cancelled()
            if packed.tell() + len(piece) > most:
                raise InferenceError(f"{where} has more values than its shape holds")
            packed.write(piece)
    return packed.getvalue()


def _slices(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + 64 * _SLICE] for start in range(0, len(data), 64 * _SLICE))


def _pieces(message: memoryview, datatype: str, where: str) -> Iterator[Data]:
    def parsed(data: Data) -> bytes:
        return pack(InferTensorContents.FromString(data), datatype, where)

    done = 0
    for tag, start, value, end in wire.fields(message):
        if end - start > _SLICE:
            yield parsed(message[done:start])
            done = end
            if tag & 7 != wire.DELIMITED or tag >> 3 not in _NAMES:
                continue
            _check_field(_NAMES[tag >> 3], datatype, where)
            if datatype == "BYTES":
                yield (end - value).to_bytes(4, "little")
                yield from _slices(message[value:end])
            elif datatype in ("FP32", "FP64"):  # Their encoding is already the raw one.
                if (end - value) % ITEM_SIZES[datatype]:
                    raise DecodeError("packed numbers end in the middle of one")
                yield from _slices(message[value:end])
            else:
                for run in _runs_of_varints(message[value:end]):
                    yield parsed(wire.opening(tag >> 3, len(run)) + run)
        elif end - done > _SLICE:
            yield parsed(message[done:end])
            done = end
    yield parsed(message[done:])


def _runs_of_varints(data: memoryview) -> Iterator[memoryview]:
    while data:
        end = min(_SLICE, len(data))
        last = min(end + _LONGEST_VARINT, len(data))
        while end < last and data[end - 1] >= 0x80:
            end += 1
        yield data[:end]
        data = data[end:]


def _check_field(name: str, datatype: str, where: str) -> None:
    if datatype not in _FIELDS[name]:
        right = next((other for other in _FIELDS if datatype in _FIELDS[other]), None)
        raise InferenceError(
            f"unexpected explicit tensor data for {where} of type '{_FIELDS[name][0]}', expected "
            f"datatype '{datatype}': send it in {right or 'raw_input_contents'}"
        )


def _numbers(values: list[Any], sent_as: str, datatype: str, where: str) -> bytes:
    sent = np.array(values, dtype_of(sent_as))
    if sent_as == datatype:
        return sent.tobytes()
    narrowed = sent.astype(dtype_of(datatype))
    if (lost := sent[narrowed != sent]).size:
        raise InferenceError(f"the value {lost[0]} in {where} does not fit in {datatype}")
    return narrowed.tobytes()
