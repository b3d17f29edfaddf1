"""Hypothesis strategies for a model's plain values, from their JSON Schemas."""

import base64
import math
from collections.abc import Mapping
from typing import Any

import msgspec
from hypothesis import strategies as st

from tercet.scheduler.schema import Field, JsonSchema, resolved

# The default alphabet is the same, but takes seconds to work out.
CHARACTERS = st.characters(exclude_categories=["Cs"])

_SMALL = (-8, 8)  # A number inside JSON has no range of its own, and may be seconds to sleep.
_MAX_DEPTH = 4
_EXTRA_ITEMS = 3
_NULL = {"type": "null"}
_SCALARS = [_NULL, {"type": "boolean"}, {"type": "integer"}, {"type": "string"}]
_FORMATS = {
    "date": st.dates().map(str),
    "date-time": st.datetimes().map(lambda moment: f"{moment.isoformat()}Z"),
    "time": st.times().map(str),
    "uuid": st.uuids().map(str),
    "decimal": st.integers(*_SMALL).map(str),
}


def tensor_elements(
    field: Field, definitions: Mapping[str, JsonSchema], numbers: tuple[float, float] | None
) -> st.SearchStrategy[Any]:
    """Draw the elements of a plain value's tensor. `numbers` is a range to keep to, if it can."""
    if field.form == "json":
        return _values(field.schema, definitions, _SMALL, 0).map(msgspec.json.encode)
    schema = without_null(field.schema, definitions)
    schema = {"type": "string"} if field.binary else schema.get("items", schema)
    values = _values(schema, definitions, numbers or (-(2**63), 2**63 - 1), 0)
    return values.map(lambda value: value.encode() if isinstance(value, str) else value)


def without_null(schema: JsonSchema, definitions: Mapping[str, JsonSchema]) -> JsonSchema:
    choices = resolved(schema, definitions).get("anyOf", [schema])
    return resolved(next((choice for choice in choices if choice != _NULL), schema), definitions)


def _values(
    schema: JsonSchema,
    definitions: Mapping[str, JsonSchema],
    numbers: tuple[float, float],
    depth: int,
) -> st.SearchStrategy[Any]:
    def inner(each: JsonSchema) -> st.SearchStrategy[Any]:
        return st.deferred(lambda: _values(each, definitions, numbers, depth + 1))

    schema = resolved(schema, definitions)
    extra = _EXTRA_ITEMS if depth < _MAX_DEPTH else 0  # This ends a type that contains itself.
    if "enum" in schema or "const" in schema:
        return st.sampled_from(schema.get("enum") or [schema["const"]])
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return st.none() if _NULL in choices and not extra else st.one_of([*map(inner, choices)])
    match schema.get("type"):
        case "null":
            return st.none()
        case "boolean":
            return st.booleans()
        case "integer" | "number":
            return _numbers(schema, *numbers)
        case "string":
            return _strings(schema)
        case "array" if "prefixItems" in schema:
            return st.tuples(*map(inner, schema["prefixItems"]))
        case "array":
            least = schema.get("minItems", 0)
            most = min(schema.get("maxItems", math.inf), least + extra)
            return st.lists(inner(schema.get("items", {})), min_size=least, max_size=most)
        case "object" if "properties" in schema:
            fields = {name: inner(each) for name, each in schema["properties"].items()}
            required = {name: fields.pop(name) for name in schema.get("required", ())}
            return st.fixed_dictionaries(required, optional=fields if extra else {})
        case "object":
            values = schema.get("additionalProperties")
            # The schema does not say whether the keys are integers, and digits suit text too.
            names = resolved(schema.get("propertyNames", {"pattern": "[0-9]"}), definitions)
            keys = inner({"type": "string"} | names)
            return st.dictionaries(
                keys, inner(values if type(values) is dict else {}), max_size=extra
            )
    return st.one_of([*map(inner, _SCALARS)])


def _numbers(schema: JsonSchema, low: float, high: float) -> st.SearchStrategy[float]:
    is_whole = schema["type"] == "integer"
    least, most = schema.get("minimum", -math.inf), schema.get("maximum", math.inf)
    if "exclusiveMinimum" in schema:
        least = math.nextafter(schema["exclusiveMinimum"], math.inf)
    if "exclusiveMaximum" in schema:
        most = math.nextafter(schema["exclusiveMaximum"], -math.inf)
    low, high = (min(max(end, least), most) for end in (low, high))
    if not is_whole:
        return st.floats(float(low), float(high))
    first, last = math.ceil(low), math.floor(high)
    return st.integers(first, last) if first <= last else st.just(first if first <= most else last)


def _strings(schema: JsonSchema) -> st.SearchStrategy[str]:
    if schema.get("contentEncoding") == "base64" or schema.get("format") == "base64":
        return st.binary().map(lambda data: base64.b64encode(data).decode())
    if schema.get("format") in _FORMATS:
        return _FORMATS[schema["format"]]
    if "pattern" in schema:
        return st.from_regex(schema["pattern"], fullmatch=True, alphabet=CHARACTERS)
    return st.text(
        CHARACTERS, min_size=schema.get("minLength", 0), max_size=schema.get("maxLength")
    )
