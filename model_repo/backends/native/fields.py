"""The rule by which a plain value is a tensor, and the conversion each way.

The rule reads a value's JSON Schema, so it is the same for msgspec's types and for Pydantic's.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tercet.model_repo.backends.native.signature import Declared, converted
from tercet.scheduler.schema import TEXT_OR_NULL, Field, JsonSchema, resolved
from tercet.scheduler.tensors import format_shape

_DATATYPES = {"boolean": "BOOL", "integer": "INT64", "number": "FP64", "string": "BYTES"}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
_OPENERS = (b"{", b"[")
_NULL = {"type": "null"}
_BASE64 = {"type": "string", "contentEncoding": "base64"}


def plain_field(
    schema: JsonSchema, definitions: Mapping[str, JsonSchema], *, is_result: bool
) -> tuple[Field, str]:
    """Return the field for a value, and its tensor's datatype."""
    inner, nullable = resolved(schema, definitions), False
    choices = [choice for choice in inner.get("anyOf", ()) if choice != _NULL]
    # An input that is left out takes its default, so that must be None if it is to mean None.
    if len(choices) == 1 and (is_result or schema.get("default") is None):
        inner, nullable = resolved(choices[0], definitions), True
    is_list = inner.get("type") == "array" and "prefixItems" not in inner
    element = resolved(inner.get("items", {}), definitions) if is_list else inner
    kinds = {_JSON_TYPES.get(type(value)) for value in element.get("enum", ())}
    kind = kinds.pop() if len(kinds) == 1 else element.get("type")
    if not isinstance(kind, str) or kind not in _DATATYPES:
        return Field("json", schema, nullable=nullable), "BYTES"
    binary = element.get("format") == "binary" or (
        # Pydantic's `Base64Bytes` has a format, and wants the text.
        "format" not in element and bool({"contentEncoding", "contentMediaType"} & element.keys())
    )
    if binary:
        notes = {key: schema[key] for key in ("description", "title") if key in schema}
        schema = {"type": "array", "items": _BASE64} if is_list else _BASE64
        schema = notes | ({"anyOf": [schema, _NULL]} if nullable else schema)
    return Field("list" if is_list else "value", schema, binary, nullable), _DATATYPES[kind]


def array_field(declared: Declared) -> Field:
    return Field("array", binary=declared.datatype == "BYTES" and not declared.is_text)


def value_of(field: Field, array: NDArray[Any]) -> Any:
    """Read one request's value, in JSON's types and `bytes`. Raises `ValueError`."""
    values = array.ravel().tolist()
    if field.form == "json":
        values = [_from_json(field, text) for text in values]
    elif array.dtype == object and not field.binary:
        values = [text.decode() for text in values]
    if field.form == "list":
        return values
    if len(values) != 1:
        raise ValueError(f"expected one element, got the shape {format_shape(array.shape)}")
    return values[0]


def _from_json(field: Field, text: bytes) -> Any:
    """Read JSON. Where the type allows a string, as `int | str` does, it needs no quotes."""
    kinds = field.json_types
    is_text = kinds == TEXT_OR_NULL
    try:
        # Only Python's own parser reads the NaN and Infinity that its encoder writes.
        is_finite = is_text or not (b"NaN" in text or b"Infinity" in text)
        value = msgspec.json.decode(text) if is_finite else json.loads(text)
    except ValueError:
        if kinds.isdisjoint({"string", "any"}) or (not is_text and text.startswith(_OPENERS)):
            raise
        return text.decode()
    return text.decode() if is_text and not isinstance(value, str | None) else value


def array_of(name: str, field: Field, value: Any, datatype: str) -> NDArray[Any]:
    """Make one request's output from what a converter has dumped."""
    if field.form == "json":
        return np.array([msgspec.json.encode(value)], object)
    values = value if field.form == "list" else [value]
    return converted(name, list(map(bytes, values)) if field.binary else values, datatype)


def in_shape(name: str, array: NDArray[Any], dims: list[int]) -> NDArray[Any]:
    """Give a plain output the shape that the config has for it."""
    shape = [abs(dim) for dim in dims]
    if -1 in dims:
        shape[len(dims) - 1 - dims[::-1].index(-1)] = array.size // math.prod(shape)
    if math.prod(shape) != array.size:
        raise TypeError(f"output '{name}' has {array.size} elements; expected {format_shape(dims)}")
    return array.reshape(shape)
