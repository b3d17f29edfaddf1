"""Turns words on the command line into the arrays that a model takes."""

import io
import json
import os
import sys
from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercet.scheduler.schema import Field
from tercet.scheduler.spec import TensorSpec
from tercet.scheduler.tensors import dtype_of, format_shape
from tercet.server.client.base import Arrays
from tercet.server.http import json_values

_SEPARATORS = (":=", "=", "@")
_NPY = b"\x93NUMPY"


def read_inputs(
    words: Sequence[str], specs: Sequence[TensorSpec], fields: Mapping[str, Field]
) -> Arrays:
    """Return an array for each input that the words name. Raises `ValueError`."""
    given: dict[TensorSpec, list[NDArray[Any]]] = {}
    for word in words:
        spec, separator, value = _split(word, specs)
        try:
            if (field := fields.get(spec.name)) is None or field.form == "array":
                array = _read(spec.datatype, separator, value)
            else:
                array = _read_plain(spec.datatype, field, separator, value)
            given.setdefault(spec, []).append(array)
        except OSError as error:
            raise ValueError(f"input '{spec.name}': {value}: {error.strerror}") from None
        except ValueError as error:
            where = f"{value}: " if separator == "@" else ""
            raise ValueError(f"input '{spec.name}': {where}{error}") from None
    return {spec.name: _fitted(_stacked(spec, rows), spec) for spec, rows in given.items()}


def _split(word: str, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, str, str]:
    """Split a word by the model's own input names, which may hold any character."""
    for spec in sorted(specs, key=lambda spec: -len(spec.name)):
        for separator in _SEPARATORS:
            if word.startswith(spec.name + separator):
                return spec, separator, word.removeprefix(spec.name + separator)
    names = ", ".join(spec.name for spec in specs)
    raise ValueError(
        f"{word[:60]!r} is not NAME=TEXT, NAME:=JSON or NAME@FILE for any input: they are {names}"
    )


def _read(datatype: str, separator: str, value: str) -> NDArray[Any]:
    if separator == "@":
        data = _contents(value)
        if data.startswith(_NPY):
            return _from_npy(data, datatype)
        if value.lower().endswith(".npy"):
            raise ValueError("not a file from numpy.save")
        if datatype == "BYTES" and not value.lower().endswith(".json"):
            return np.array(data, object)
        return _from_json(data, datatype)
    data = os.fsencode(value)
    if separator == "=" and datatype == "BYTES":
        return np.array(data, object)
    if value.startswith("@"):
        raise ValueError("for a file, write NAME@FILE with no '='")
    is_bare_list = separator == "=" and b"," in data and not data.lstrip().startswith(b"[")
    return _from_json(b"[%b]" % data if is_bare_list else data, datatype)


def _read_plain(datatype: str, field: Field, separator: str, value: str) -> NDArray[Any]:
    """Read a plain value. A file for a `str` or `bytes` is sent whole, whatever its name."""
    if separator == "@" and field.form == "value" and datatype == "BYTES":
        data = _contents(value)
        return np.array(data if field.binary else data.removeprefix(BOM_UTF8), object)
    if field.form != "json":
        return _read(datatype, separator, value)
    data = _contents(value) if separator == "@" else os.fsencode(value)
    if separator == "=" and "string" in field.json_types:
        return np.array(json.dumps(data.decode()).encode(), object)
    if data.startswith(_NPY):
        data = json.dumps(_load_npy(data).tolist(), default=str).encode()
    return np.array(data.removeprefix(BOM_UTF8), object)  # The model's process reads it.


def _contents(file: str) -> bytes:
    return sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()


def _from_json(data: bytes, datatype: str) -> NDArray[Any]:
    try:
        # Like the server, this tells a written Infinity from a number that overflows.
        value = json.loads(data, parse_constant=json_values.Spelled)
        if datatype == "BYTES" and dict in map(type, json_values.flatten(value)):
            return np.array(json.dumps(value).encode(), object)  # Records are one JSON text.
        array = np.array(value, object)
    except (RecursionError, ValueError) as error:
        raise ValueError(f"not JSON: {error}") from None
    if list in map(type, values := array.reshape(-1).tolist()):
        raise ValueError("its lists differ in length")
    return _converted(values, datatype).reshape(array.shape)


def _load_npy(data: bytes) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.load(io.BytesIO(data), allow_pickle=False)
    except (EOFError, MemoryError, SyntaxError) as error:
        raise ValueError(f"not a whole .npy file: {error}") from None
    return array


def _from_npy(data: bytes, datatype: str) -> NDArray[Any]:
    array = _load_npy(data)
    if array.dtype == dtype_of(datatype) or (datatype == "BYTES" and array.dtype.kind in "SU"):
        return array
    if array.dtype.kind not in "biuf" or datatype == "BYTES":
        raise ValueError(f"it holds {array.dtype}, and the model takes {datatype}")
    with np.errstate(all="ignore"):
        result = array.astype(dtype_of(datatype))
    rounds = datatype.startswith(("FP", "BF"))
    changed = np.isfinite(result) != np.isfinite(array) if rounds else result != array
    if changed.any():
        raise ValueError(f"it holds {array[changed].flat[0]}, which does not fit {datatype}")
    return result


def _converted(values: list[Any], datatype: str) -> NDArray[Any]:
    data = json_values.pack(values, datatype)
    if datatype == "BYTES":
        return np.array([value.encode() for value in values], object)
    return np.frombuffer(data, dtype_of(datatype))


def _stacked(spec: TensorSpec, rows: list[NDArray[Any]]) -> NDArray[Any]:
    if len(shapes := dict.fromkeys(format_shape(row.shape) for row in rows)) > 1:
        raise ValueError(f"input '{spec.name}': its rows differ in shape: {', '.join(shapes)}")
    return rows[0] if len(rows) == 1 else np.stack(rows)


def _fitted(array: NDArray[Any], spec: TensorSpec) -> NDArray[Any]:
    """Add the dimensions of size 1 that the model needs, in front if that fits.

    If no way fits, the array is sent as it is, and the server says what is wrong with it.
    """
    lacking = len(spec.published_shape) - array.ndim
    for before in range(lacking, -1, -1):
        if spec.allows(shape := (1,) * before + array.shape + (1,) * (lacking - before)):
            return array.reshape(shape)
    return array
