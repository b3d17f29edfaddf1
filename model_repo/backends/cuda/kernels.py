"""Reads each kernel's parameters from nvcc's output, and checks and packs arguments to match.

The driver takes a launch's arguments as bare bytes. Unchecked, an `int` where the kernel has a
`float` would compute rubbish, and one argument too few would crash the device.
"""

import inspect
import re
import reprlib
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)")
_PARAMETER = re.compile(
    r"\.param\s+(?:\.align\s+\d+\s+)?\.([bfsu])(\d+)\s[^,\[]*(?:\[(\d+)\])?", re.ASCII
)
_FLOATS = {4: "<f", 8: "<d"}
# Each of these pointers takes only these dtypes. Any other, such as `float4*`, takes all.
_ELEMENTS = {
    "float*": ("float32",),
    "double*": ("float64",),
    "__half*": ("float16",),
    "__nv_bfloat16*": ("bfloat16",),
    "bool*": ("bool", "int8", "uint8"),
    "short*": ("int16", "uint16"),
    "int*": ("int32", "uint32"),
    "long*": ("int64", "uint64"),
    "long long*": ("int64", "uint64"),
}


class Pointer(NamedTuple):
    address: int
    dtype: np.dtype[Any] | None = None


class Flags(NamedTuple):
    """The value of a kernel's `tercet::Cancel` parameter."""

    address: int
    rows: int


class Parameter(NamedTuple):
    kind: str  # "integer" (which a pointer is too), "float" or "struct".
    size: int
    offset: int
    type: str  # This is the C++ type without qualifiers, or empty if nvcc did not say.

    def __str__(self) -> str:
        return f"of type {self.type}" if self.type else f"a {8 * self.size}-bit {self.kind}"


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
                raise TypeError(
                    f"argument {index + 1} of kernel '{self.name}' is {parameter}, "
                    f"which cannot hold {describe(value)}"
                )
            packed = packed.ljust(parameter.offset, b"\0") + data
        return packed


def read_kernels(
    ptx: str, offsets: Mapping[str, Sequence[int]], prototypes: Sequence[str] = ()
) -> dict[str, Kernel]:
    declared = {name: listed[:-1] for name, _, listed in (p.partition("(") for p in prototypes)}
    kernels = {}
    for name, listed in _ENTRY.findall(ptx):
        found = _PARAMETER.findall(listed)
        types = _split_types(declared.get(name, ""))
        types = types if len(types) == len(found) else [""] * len(found)
        facts = zip(types, offsets[name], found, strict=True)
        kernels[name] = Kernel(name, tuple(_parameter(type, at, *each) for type, at, each in facts))
    return kernels


def find_kernel(kernels: Mapping[str, Kernel], name: str) -> Kernel:
    if name in kernels:
        return kernels[name]
    if any(each.startswith("_Z") and f"{len(str(name))}{name}" in each for each in kernels):
        raise LookupError(f"""kernel '{name}' must be declared `extern "C" __global__`""")
    raise LookupError(f"there is no kernel '{name}'; the file has {', '.join(kernels) or 'none'}")


def describe(value: Any) -> str:
    if isinstance(value, Pointer):
        return "null" if value.dtype is None else f"an array of {value.dtype}"
    if isinstance(value, np.ndarray):
        return "a NumPy array, which is on the host"
    if inspect.iscoroutine(value):
        return "a coroutine, which lacks its `await`"
    return "the cancel flags" if isinstance(value, Flags) else reprlib.repr(value)


def _split_types(listed: str) -> list[str]:
    listed, count = re.sub(r" (const|volatile|restrict)\b", "", listed), 1
    while count:  # Drop template arguments, whose commas do not separate parameters.
        listed, count = re.subn(r"<[^<>]*>", "", listed)
    return listed.split(", ")


def _parameter(type: str, offset: int, letter: str, bits: str, count: str) -> Parameter:
    size = int(bits) // 8
    if count:
        return Parameter("struct", size * int(count), offset, type)
    is_float = letter == "f" or type in ("float", "double")
    return Parameter("float" if is_float else "integer", size, offset, type)


def _encode(parameter: Parameter, value: Any) -> bytes | None:
    """Return the value's bytes, or None if the parameter cannot hold it."""
    kind, size, _, type = parameter
    data = None
    if isinstance(value, Flags):
        if kind == "struct" and type in ("", "tercet::Cancel"):
            data = struct.pack("<Qq", *value)
    elif isinstance(value, Pointer):
        elements = _ELEMENTS.get(type.removeprefix("unsigned "))
        suits = value.dtype is None or elements is None or value.dtype.name in elements
        if kind == "integer" and suits and ("*" in type or not type):
            data = struct.pack("<Q", value.address)
    elif "*" in type or type == "tercet::Cancel":
        return None
    elif kind == "struct":
        data = value.tobytes() if isinstance(value, np.generic) else None
    elif kind == "float":
        if isinstance(value, int | float | np.integer | np.floating):
            with suppress(OverflowError):
                data = struct.pack(_FLOATS[size], float(value))
    elif isinstance(value, int | np.integer | np.bool_):
        with suppress(OverflowError):
            data = int(value).to_bytes(size, "little", signed=not type.startswith("unsigned"))
        if type == "bool" and value not in (0, 1):
            data = None
    return data if data is not None and len(data) == size else None
