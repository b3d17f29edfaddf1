"""Typed `InferTensorContents`, turned into the raw bytes that the engine carries."""

from typing import Any

import numpy as np

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.tensors import dtype_of, pack_strings

# The datatypes that each field can carry, the field's own first.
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
_SLICE = 16384  # Between slices, a thread lets the event loop have the GIL.


def pack(contents: Any, datatype: str, where: str) -> bytes:
    """`where` names the input, for errors. Raises `InferenceError`."""
    parts = []
    for field, values in contents.ListFields():
        datatypes = _FIELDS[field.name]
        if datatype not in datatypes:
            right = next((name for name in _FIELDS if datatype in _FIELDS[name]), None)
            raise InferenceError(
                f"unexpected explicit tensor data for {where} of type '{datatypes[0]}', expected "
                f"datatype '{datatype}': send it in {right or 'raw_input_contents'}"
            )
        for start in range(0, len(values), _SLICE):
            some = values[start : start + _SLICE]
            if datatype == "BYTES":
                parts.append(pack_strings(some))
            else:
                parts.append(_numbers(some, datatypes[0], datatype, where))
    return b"".join(parts)


def _numbers(values: list[Any], sent_as: str, datatype: str, where: str) -> bytes:
    sent = np.array(values, dtype_of(sent_as))
    if sent_as == datatype:
        return sent.tobytes()
    narrowed = sent.astype(dtype_of(datatype))
    if (lost := sent[narrowed != sent]).size:
        raise InferenceError(f"the value {lost[0]} in {where} does not fit in {datatype}")
    return narrowed.tobytes()
