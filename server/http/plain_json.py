"""The ordinary JSON that `/generate` has for a model with plain types."""

import base64
import json
import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Response
from tercet.scheduler.schema import TEXT_OR_NULL, Field, ModelSchema
from tercet.scheduler.spec import ModelSpec, TensorSpec
from tercet.scheduler.tensors import Data, Tensor, dtype_of, joined, pack_strings, split_strings
from tercet.server.http import json_values
from tercet.server.http.json_values import Spelled
from tercet.server.net.offload import SHORT

ARRAY = Field("array")  # Any tensor that no schema describes is this.

_BASE64_RUN = 3 << 16  # This many bytes are encoded without letting go of the GIL.


def field_of(spec: ModelSpec, name: str) -> Field:
    return ARRAY if spec.schema is None else spec.schema.inputs.get(name, ARRAY)


def input_tensor(spec: TensorSpec, field: Field, value: Any) -> Tensor:
    """Convert a field that is not an array. As in FastAPI, `1.0` and `"1"` are integers too."""
    if field.form == "json":
        if field.json_types == TEXT_OR_NULL:  # The model's process would take `5` as bare text.
            msgspec.convert(_unspelled(value), str | None)
        return shaped(spec, field, pack_strings([json.dumps(value).encode()]), 1)
    kind: Any = {"BOOL": bool, "BYTES": str}.get(spec.datatype)
    kind = kind or (int if "INT" in spec.datatype else float)
    given = value if field.form == "list" else [value]
    spelled = type(given) is list and Spelled in map(type, given)
    items = list(map(_unspelled, given)) if spelled else given
    if field.form == "list":
        values = msgspec.convert(items, list[kind], strict=False)
    else:
        values = [msgspec.convert(items[0], kind, strict=False)]
    if spelled:  # `pack` takes an infinity only in this form.
        values = [g if type(g) is Spelled else v for g, v in zip(given, values, strict=True)]
    if field.binary:
        return shaped(spec, field, from_base64(values), len(values))
    return shaped(spec, field, json_values.pack(values, spec.datatype), len(values))


def _unspelled(value: Any) -> Any:
    return float(value) if type(value) is Spelled else value  # msgspec takes no subclass.


def shaped(spec: TensorSpec, field: Field, data: Data, count: int) -> Tensor:
    if field.form != "list" and count != 1:
        raise ValueError(f"it is given {count} times")
    shape = (*[1] * (len(spec.published_shape) - 1), count)
    return Tensor(spec.name, spec.datatype, shape, data)


def from_base64(texts: list[str]) -> bytes:
    """Pack the bytes. Many encoders break their lines, and a browser gives a `data:` URL."""
    bare = (text.partition(";base64,")[2] if text.startswith("data:") else text for text in texts)
    try:
        return pack_strings(base64.b64decode("".join(text.split()), validate=True) for text in bare)
    except ValueError as error:
        raise ValueError(f"expected base64: {error}") from None


def encode(spec: ModelSpec, schema: ModelSchema, response: Response) -> bytes:
    """Write the result just as the model gave it."""
    return joined(_result(spec, schema, {t.name: t for t in response.outputs or ()}))


def _result(spec: ModelSpec, schema: ModelSchema, tensors: dict[str, Tensor]) -> Iterator[Data]:
    separator = b""
    yield b"" if schema.bare else b"{"
    for name in spec.outputs:
        field = schema.outputs.get(name, ARRAY)
        if name in tensors or field.nullable or schema.bare:
            yield b"" if schema.bare else separator + msgspec.json.encode(name) + b":"
            separator = b","
            try:
                yield from _value(spec, field, tensors[name]) if name in tensors else [b"null"]
            except UnicodeDecodeError:
                message = f"output '{name}' of model '{spec.name}' is not UTF-8 text: use /infer"
                raise InferenceError(message) from None
    yield b"" if schema.bare else b"}"


def _value(spec: ModelSpec, field: Field, tensor: Tensor) -> Iterator[Data]:
    shape = tensor.shape
    if field.form != "array":
        count = math.prod(shape)
        shape = () if field.form != "list" and count == 1 else (count,)
    elif spec.max_batch_size and shape[:1] == (1,):
        shape = shape[1:]
    if tensor.datatype != "BYTES":
        return _numbers(np.frombuffer(tensor.data, dtype_of(tensor.datatype)).reshape(shape))
    if len(tensor.data) <= SHORT and not (field.binary or field.form == "json"):
        texts = [str(string, "utf-8") for string in split_strings(tensor.data)]
        return iter([msgspec.json.encode(np.array(texts, object).reshape(shape).tolist())])
    return _strings(field, split_strings(memoryview(tensor.data)), shape)


def _numbers(array: NDArray[Any]) -> Iterator[bytes]:
    """Yield nested lists, in pieces that each take a few milliseconds."""
    if array.size <= json_values.RUN:
        yield msgspec.json.encode(array.tolist())
        return
    rows = json_values.RUN // array[0].size
    for start in range(0, len(array), rows or 1):
        yield b"," if start else b"["
        if rows:
            yield msgspec.json.encode(array[start : start + rows].tolist())[1:-1]
        else:
            yield from _numbers(array[start])
    yield b"]"


def _strings(field: Field, strings: Iterator[Data], shape: tuple[int, ...]) -> Iterator[Data]:
    if shape:
        yield b"["
        for index in range(shape[0]):
            yield b"," if index else b""
            yield from _strings(field, strings, shape[1:])
        yield b"]"
        return
    string = next(strings)
    if field.form == "json":
        yield string
    elif field.binary:
        yield b'"'
        for start in range(0, len(string), _BASE64_RUN):
            yield base64.b64encode(string[start : start + _BASE64_RUN])
        yield b'"'
    else:
        yield from json_values.string_text(string)
