"""What each kernel takes, read from its PTX, and arguments checked and packed to match.

The driver takes a launch's arguments as bare bytes. Unchecked, an `int` where the kernel has a
`float` would compute rubbish, and one argument too few would crash the device.
"""

import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)")
_PARAMETER = re.compile(
    r"\.param\s+(?:\.align\s+(\d+)\s+)?\.([bfsu])(\d+)\s[^,\[]*(?:\[(\d+)\])?", re.ASCII
)
_FLOATS = {4: "<f", 8: "<d"}


class Pointer(NamedTuple):
    address: int


class Flags(NamedTuple):
    """`tercet::Cancel`."""

    address: int
    rows: int


class Parameter(NamedTuple):
    kind: str  # "integer" (which a pointer is too), "float", "value" (either) or "struct".
    size: int
    alignment: int


@dataclass(frozen=True, slots=True)
class Kernel:
    name: str
    parameters: tuple[Parameter, ...]

    def pack(self, arguments: Sequence[Any]) -> bytes:
        if len(arguments) != len(self.parameters):
            wanted, given = len(self.parameters), len(arguments)
            raise TypeError(f"kernel '{self.name}' takes {wanted} arguments; got {given}")
        packed = b""
        for index, (parameter, value) in enumerate(zip(self.parameters, arguments, strict=True)):
            if (data := _encode(parameter, value)) is None:
                given_as = {Pointer: "an array", Flags: "the cancel flags"}.get(type(value))
                raise TypeError(
                    f"argument {index + 1} of kernel '{self.name}' is a {8 * parameter.size}-bit "
                    f"{parameter.kind}, which cannot hold {given_as or repr(value)}"
                )
            packed += bytes(-len(packed) % parameter.alignment) + data
        return packed


def read_kernels(ptx: str) -> dict[str, Kernel]:
    return {
        name: Kernel(name, tuple(_parameter(*found) for found in _PARAMETER.findall(listed)))
        for name, listed in _ENTRY.findall(ptx)
    }


def find_kernel(kernels: Mapping[str, Kernel], name: str) -> Kernel:
    if name not in kernels:
        raise LookupError(
            f"""there is no kernel '{name}' that is `extern "C" __global__`; """
            f"the file has {', '.join(kernels) or 'none'}"
        )
    return kernels[name]


def _parameter(alignment: str, letter: str, bits: str, count: str) -> Parameter:
    size = int(bits) // 8
    if count:
        return Parameter("struct", size * int(count), int(alignment or size))
    return Parameter({"f": "float", "b": "value"}.get(letter, "integer"), size, size)


def _encode(parameter: Parameter, value: Any) -> bytes | None:
    kind, size, _ = parameter
    data = None
    if isinstance(value, Flags):
        data = struct.pack("<Qq", *value) if kind == "struct" else None
    elif isinstance(value, Pointer):
        data = struct.pack("<Q", *value) if kind in ("integer", "value") else None
    elif kind == "struct":
        data = value.tobytes() if isinstance(value, np.generic) else None
    elif isinstance(value, float | np.floating) or kind == "float":
        if kind != "integer" and size in _FLOATS and isinstance(value, int | float | np.number):
            data = struct.pack(_FLOATS[size], value)
    elif isinstance(value, np.unsignedinteger) and value.itemsize == size:
        data = value.tobytes()
    elif isinstance(value, int | np.integer | np.bool_):
        # PTX does not say which integers are signed, so a number must suit one that is.
        limit = 1 << 8 * size - 1
        if -limit <= int(value) < limit:
            data = int(value).to_bytes(size, "little", signed=True)
    return data if data is not None and len(data) == size else None
