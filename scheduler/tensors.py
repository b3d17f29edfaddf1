"""Tensors as raw buffers in Triton's layout, and their conversion to and from NumPy.

The scheduler never looks inside a tensor, so a request carries bytes from the socket to the model.
"""

import io
import struct
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tercet.scheduler.conversions import check_cancelled

Shape = tuple[int, ...]
# From this size on, data is not copied on its way: it is a view of the buffer that it arrived in.
LARGE = 128 << 10
STRIDE = 2 << 20  # The most that one call on a socket moves, while other tasks wait.
if TYPE_CHECKING:
    Data = bytes | memoryview
else:
    Data = bytes  # What msgspec decodes. It encodes either.

# The protocol's name for each type, and NumPy's, in the order of Triton's `DataType` enum.
_DTYPES = {
    "BOOL": "bool",
    "UINT8": "uint8",
    "UINT16": "uint16",
    "UINT32": "uint32",
    "UINT64": "uint64",
    "INT8": "int8",
    "INT16": "int16",
    "INT32": "int32",
    "INT64": "int64",
    "FP16": "float16",
    "FP32": "float32",
    "FP64": "float64",
    "BYTES": "object",
    "BF16": "bfloat16",
}
DATATYPES = tuple(_DTYPES)
ITEM_SIZES = {
    datatype: 2 if datatype == "BF16" else np.dtype(name).itemsize
    for datatype, name in _DTYPES.items()
    if datatype != "BYTES"
}
_BY_DTYPE = {np.dtype(name): datatype for datatype, name in _DTYPES.items() if datatype != "BF16"}
# With `map`, these read a list of tensors several times faster than a loop does.
data_of = attrgetter("data")
description_of = attrgetter("name", "datatype", "shape")
_LENGTH = struct.Struct("<I")
_CHECK_EVERY = 16 << 10  # Bytes of strings, of which each may be four.


class Tensor(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Row-major and little-endian. Each BYTES element follows its length, in four bytes."""

    name: str
    datatype: str
    shape: Shape
    data: Data

    @classmethod
    def from_numpy(cls, name: str, array: NDArray[Any]) -> "Tensor":
        datatype = datatype_of(array.dtype)
        if datatype == "BYTES":
            data = pack_strings(map(_as_bytes, array.ravel().tolist()))
        else:
            data = (array if array.dtype.isnative else array.byteswap()).tobytes()
        return cls(name, datatype, array.shape, data)

    @classmethod
    def from_values(cls, name: str, values: ArrayLike) -> "Tensor":
        """Make a tensor as NumPy would. What no array can hold, such as a record, is JSON."""
        if isinstance(values, Enum):
            values = values.value
        if _needs_json(values):
            text = msgspec.json.encode(values, enc_hook=_as_builtin)
            return cls(name, "BYTES", (1,), pack_strings([text]))
        array = np.asarray(values)
        # NumPy's own string types would drop the zero bytes at the end of each element.
        return cls.from_numpy(
            name, np.asarray(values, object) if array.dtype.kind in "SU" else array
        )

    def to_numpy(self) -> NDArray[Any]:
        """A writable array, which is a copy unless the data is writable. BYTES become `bytes`."""
        if self.datatype == "BYTES":
            return np.array(list(unpack_strings(self.data)), object).reshape(self.shape)
        data = self.data
        is_own = isinstance(data, memoryview) and not data.readonly
        return np.ndarray(self.shape, dtype_of(self.datatype), data if is_own else bytearray(data))

    def viewed(self, name: str, shape: Shape) -> "Tensor":
        return Tensor(name, self.datatype, shape, self.data)


def new_buffer(size: int) -> memoryview:
    """Unlike a bytearray it is not filled, so it takes memory only as it is written."""
    return np.empty(size, np.uint8).data


def joined(parts: Iterable[Data]) -> bytes:
    """`join`, in steps that can be cancelled. It keeps no part after it has copied it."""
    whole = io.BytesIO()
    for part in parts:
        for start in range(0, len(part), STRIDE):
            check_cancelled()
            whole.write(memoryview(part)[start : start + STRIDE])
    return whole.getvalue()  # This makes no copy.


@cache
def dtype_of(datatype: str) -> np.dtype[Any]:
    if datatype == "BF16":
        import ml_dtypes  # Most hosts never need it.

        dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return dtype
    return np.dtype(_DTYPES[datatype])


def datatype_of(dtype: np.dtype[Any]) -> str:
    if datatype := _BY_DTYPE.get(dtype if dtype.isnative else dtype.newbyteorder()):
        return datatype
    if dtype.kind in "SUT":
        return "BYTES"
    if dtype.name == "bfloat16":
        return "BF16"
    raise TypeError(f"NumPy dtype is not supported: {dtype}")


def from_config_type(config_type: str) -> str:
    """`TYPE_FP32` as a model's config spells it is `FP32` on the wire."""
    return "BYTES" if config_type == "TYPE_STRING" else config_type.removeprefix("TYPE_")


def to_config_type(datatype: str) -> str:
    return "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"


def pack_strings(strings: Iterable[bytes]) -> bytes:
    return b"".join([_LENGTH.pack(len(string)) + string for string in strings])


def unpack_strings(data: Data) -> Iterator[bytes]:
    return map(bytes, split_strings(data))


def split_strings(data: Data) -> Iterator[Data]:
    """The strings of a view are views, so none is copied, however long. Raises `ValueError`."""
    end, check_at = 0, _CHECK_EVERY
    while end < len(data):
        if end > check_at:
            check_cancelled()
            check_at = end + _CHECK_EVERY
        start = end + _LENGTH.size
        if start > len(data):
            raise ValueError("incomplete string length indicator")
        end = start + _LENGTH.unpack_from(data, end)[0]
        if end > len(data):
            raise ValueError(
                f"expecting string of length {end - start} "
                f"but only {len(data) - start} bytes available"
            )
        yield data[start:end]


def format_shape(shape: Sequence[int]) -> str:
    return f"[{','.join(map(str, shape))}]"


def shapes_agree(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether the shapes are equal, where -1 on either side stands for any size."""
    return one == other or (
        len(one) == len(other)
        and all(a == b or a == -1 or b == -1 for a, b in zip(one, other, strict=True))
    )


def _as_bytes(value: object) -> bytes:
    # Triton sends any other object as its `str`.
    return value if isinstance(value, bytes) else str(value).encode()


def _needs_json(values: Any) -> bool:
    """Whether it is or holds a record or None, or is lists of different lengths."""
    level = [values]
    while level and all(isinstance(each, list | tuple) for each in level):
        if len(set(map(len, level))) > 1:
            return True
        level = list(chain.from_iterable(level))
    one_of_each_type = dict(zip(map(type, level), level, strict=True)).values()
    return any(each is None or _is_record(each) for each in one_of_each_type)


def _is_record(value: object) -> bool:
    marks = ("__dataclass_fields__", "__pydantic_validator__")
    return isinstance(value, dict | msgspec.Struct) or any(hasattr(value, m) for m in marks)


def _as_builtin(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON cannot carry a {type(value).__name__}")
