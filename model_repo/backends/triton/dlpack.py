"""Convert between DLPack capsules and NumPy arrays, including bfloat16, which NumPy cannot."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercet.model_repo.backends.triton.binding import TritonModelException
from tercet.scheduler.tensors import datatype_of, dtype_of

CPU = 1
_PINNED = 3  # This is the CPU's memory too, though CUDA allocated it.
_UINT, _BFLOAT = 1, 4

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The first fields of dlpack.h's `DLManagedTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


def to_capsule(array: NDArray[Any]) -> Any:
    datatype = datatype_of(array.dtype)
    if datatype == "BYTES":
        raise TritonModelException("DLPack does not have support for string tensors.")
    if not array.flags.writeable:  # A plain capsule cannot say so.
        array = array.copy()
    if datatype != "BF16":
        return array.__dlpack__()
    capsule = array.view(np.uint16).__dlpack__()
    _header(capsule).type_code = _BFLOAT
    return capsule


def from_capsule(name: str, source: Any) -> NDArray[Any]:
    """Return an array that shares the memory of a capsule, or of an object with `__dlpack__`."""
    capsule = source.__dlpack__() if hasattr(source, "__dlpack__") else source
    header = _header(capsule)
    if header.device_type not in (CPU, _PINNED):
        raise TritonModelException(f"tensor '{name}' is on a GPU: copy it to the CPU first")
    exporter = SimpleNamespace(__dlpack__=lambda **options: capsule)  # NumPy takes no bare capsule.
    if header.type_code != _BFLOAT:
        return np.from_dlpack(exporter)
    header.type_code = _UINT
    return np.from_dlpack(exporter).view(dtype_of("BF16"))


def _header(capsule: object) -> _Header:
    try:
        return _Header.from_address(_pointer(capsule, b"dltensor"))
    except ValueError:
        message = "expected a DLPack capsule that has not been used, or an object with __dlpack__"
        raise TritonModelException(message) from None
