"""The bodies of `/generate`: flat JSON as in Triton, or ordinary JSON for plain types."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

from werkzeug.datastructures import MIMEAccept
from werkzeug.http import parse_accept_header

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Parameters, Request, Response
from tercet.scheduler.schema import MEDIA_TYPE
from tercet.scheduler.spec import ModelSpec, TensorSpec
from tercet.scheduler.tensors import Data, Shape, Tensor, format_shape
from tercet.server.http import json_values, plain_json
from tercet.server.http.kserve import Decoded, envelope, output_values
from tercet.server.http.replies import Headers, Reply


class Members(tuple[tuple[str, Any], ...]):
    """A JSON object's members, in order, and with any repeats."""

    def __repr__(self) -> str:
        return "an object"


_NESTED = "parameters"
# A model with plain types takes these beside its fields, and any other inside `parameters`.
_SCHEDULERS = {
    "deadline_ms",
    "priority",
    "timeout",
    "sequence_id",
    "sequence_start",
    "sequence_end",
}
_INFERRED = {bool: "BOOL", str: "BYTES", int: "INT64"}
_JSON, _BINARY = "application/json", "application/octet-stream"
_LONGEST_ACCEPT = 256
_decoder = json.JSONDecoder(parse_constant=json_values.Spelled, object_pairs_hook=Members)


def decode(spec: ModelSpec, body: Data, length: int | None) -> Decoded:
    """A key that names an input is that tensor; any other is a parameter.

    Clients match on Triton's error texts, and Triton reports the first fault in the body's order.
    """
    inputs: dict[str, Tensor] = {}
    parameters: Parameters = {}
    seen: set[str] = set()

    def add(key: str, value: Any) -> None:
        if key in spec.inputs:
            inputs[key] = _tensor(spec.inputs[key], value)
        elif spec.open_ended and type(value) is list:
            inputs[key] = _unlisted(key, value)
        else:
            parameters.update(json_values.parameters({key: value}))
        if key in seen:
            kind = "input" if key in inputs else "parameter"
            raise ValueError(
                f"[request id: {request_id or '<id_unknown>'}] {kind} '{key}' already exists in "
                f"request: '{key}' is given twice"
            )
        seen.add(key)

    try:
        if length is not None:
            raise ValueError("generate takes no binary data")
        if spec.schema is not None:
            return from_fields(spec, _plain_object(spec, body))
        members = json_values.parse_object(bytes(body), _decoder)
        request_id = _request_id([value for key, value in members if key == "id"])
        for key, value in members:
            if key == _NESTED:
                _add_nested(value, add)
            elif key != "id" or key in spec.inputs:
                add(key, value)
                if spec.open_ended and not (spec.inputs or key in inputs or key in _SCHEDULERS):
                    # With no config, nothing says which of the two a single value is meant as.
                    with suppress(ValueError):
                        inputs[key] = _unlisted(key, [value])
    except ValueError as error:
        raise InferenceError(f"{error} for model '{spec.name}'") from None
    ordered = [inputs.pop(name) for name in spec.inputs if name in inputs]
    return Decoded(Request([*ordered, *inputs.values()], (), request_id, parameters))


def from_fields(spec: ModelSpec, members: dict[str, Any]) -> Decoded:
    """Make a request of named values, each as JSON has it or a `Tensor`. Raises `ValueError`."""
    inputs = []
    for name, tensor in spec.inputs.items():
        field = plain_json.field_of(spec, name)
        if name not in members:
            if not tensor.optional:
                raise ValueError(f"missing the field '{name}'")
        elif (value := members.pop(name)) is not None or not field.nullable:
            try:
                inputs.append(value if type(value) is Tensor else _field_tensor(spec, name, value))
            except (RecursionError, ValueError) as error:
                raise ValueError(f"invalid field '{name}': {error}") from None
    request_id = json_values.text(members.pop("id", ""), "'id'")
    if not isinstance(parameters := members.pop(_NESTED, {}), dict):
        raise ValueError(f"'{_NESTED}' must be an object")
    for name, value in members.items():
        if spec.schema is not None and name not in _SCHEDULERS:
            raise ValueError(f"unknown field '{name}' (the fields are: {', '.join(spec.inputs)})")
        if spec.open_ended and isinstance(value, list | Tensor):
            inputs.append(value if isinstance(value, Tensor) else _unlisted(name, value))
        else:
            parameters[name] = value
    return Decoded(Request(inputs, (), request_id, json_values.parameters(parameters)))


def file_type(spec: ModelSpec) -> str:
    """Return the media type of a result that is nothing but `bytes`, or else empty text."""
    if spec.schema is None or not spec.schema.bare:
        return ""
    field = next(iter(spec.schema.outputs.values()), plain_json.ARRAY)
    if not (field.binary and field.form == "value"):
        return ""
    return field.media_type if MEDIA_TYPE.fullmatch(field.media_type) else _BINARY


def as_file(spec: ModelSpec, response: Response, headers: Headers) -> Reply | None:
    """Return a `bytes` result as a file, unless the caller prefers JSON."""
    if not ((kind := file_type(spec)) and response.outputs):
        return None
    tensor = response.outputs[0]
    accept = headers.get(b"accept", b"")[:_LONGEST_ACCEPT].decode("latin-1")
    accepted = parse_accept_header(accept, MIMEAccept)
    if accepted[_JSON] > accepted[kind]:
        return None
    fields = (("Content-Type", kind), ("X-Content-Type-Options", "nosniff"), ("Vary", "Accept"))
    return Reply(200, b"", fields, [memoryview(tensor.data)[4:]])


def encode(spec: ModelSpec, decoded: Decoded, response: Response) -> list[Data]:
    if spec.schema is not None:
        return [plain_json.encode(spec, spec.schema, response)]
    message = envelope(spec, decoded.request) | response.parameters
    aside: json_values.Aside = []
    for tensor in response.outputs or ():
        message[tensor.name] = output_values(spec, tensor, aside, bare_scalar=True)
    return [json_values.write(message, aside)]


def _plain_object(spec: ModelSpec, body: Data) -> dict[str, Any]:
    try:
        members: dict[str, Any] = json_values.parse_object(bytes(body) or b"{}")
    except ValueError as error:
        if any(plain_json.field_of(spec, name).binary for name in spec.inputs):
            raise ValueError(f"{error} (send a file in a form, or with its Content-Type)") from None
        raise
    return members


def _field_tensor(spec: ModelSpec, name: str, value: Any) -> Tensor:
    tensor, field = spec.inputs[name], plain_json.field_of(spec, name)
    if field.form != "array":
        return plain_json.input_tensor(tensor, field, value)
    made = _tensor(tensor, value)
    if field.binary:
        made = Tensor(name, "BYTES", made.shape, plain_json.from_base64(_unnest(value)[0]))
    if tensor.shape is None and spec.max_batch_size and spec.schema is not None:
        return made.viewed(name, (1, *made.shape))
    return made


def _unlisted(name: str, given: list[Any]) -> Tensor:
    """Make a tensor for a model that lists none. It has the datatype that NumPy would give it."""
    kinds = set(map(type, json_values.flatten(given)))
    datatype = _INFERRED.get(kinds.pop(), "FP64") if len(kinds) == 1 else "FP64"
    return _tensor(TensorSpec(json_values.text(name, "a tensor's name"), datatype, None), given)


def _request_id(given: list[Any]) -> str:
    first, *others = given or [""]
    if not isinstance(first, str):
        raise ValueError("Unable to parse 'id': attempt to access JSON non-string as string")
    if others:
        raise ValueError("key 'id' is given twice")
    return json_values.text(first, "'id'")


def _add_nested(members: Any, add: Callable[[str, Any], None]) -> None:
    if not isinstance(members, Members):
        raise ValueError(
            f"Expected JSON object for keyword: '{_NESTED}': "
            "attempt to access JSON non-object as object"
        )
    try:
        for key, value in members:
            add(key, value)
    except ValueError as error:
        raise ValueError(f"Converting keyword: '{_NESTED}': {error}") from None


def _tensor(spec: TensorSpec, given: Any) -> Tensor:
    try:
        values, shape = _unnest(given)
        data = json_values.pack(values, spec.datatype)
    except ValueError as error:
        what = "JSON bytes array" if spec.datatype == "BYTES" else "'data'"
        raise ValueError(f"Unable to parse {what}: {error}, in input '{spec.name}'") from None
    if len(shape) < 2:
        shape = flat_shape(spec, len(values))
    elif spec.shape is not None:
        shape = _with_rank(shape, len(spec.shape))
    return Tensor(spec.name, spec.datatype, shape, data)


def _unnest(given: Any) -> tuple[list[Any], Shape]:
    """Return the elements, and the shape that their lists give."""
    values, shape = (given if type(given) is list else [given]), []
    shape.append(len(values))
    while list in (kinds := set(map(type, values))):
        if len(shape) == json_values.MAX_DEPTH:
            raise ValueError(json_values.TOO_DEEP)
        if len(kinds) > 1:
            raise ValueError("the lists are ragged: a list stands beside a single value")
        if len(lengths := set(map(len, values))) > 1:
            raise ValueError(f"the lists are ragged: of lengths {min(lengths)} and {max(lengths)}")
        shape += lengths
        values = list(chain.from_iterable(values))
    return values, tuple(shape)


def _with_rank(shape: Shape, rank: int) -> Shape:
    """Add or drop dimensions of 1, such as a batch's, which moves no element to another row."""
    dims = [*[1] * (rank - len(shape)), *shape]
    while len(dims) > rank and 1 in dims:
        dims.remove(1)
    return tuple(dims)


def flat_shape(spec: TensorSpec, count: int) -> Shape:
    """Shape a flat list. The last free dimension takes what is left, and any other is 1."""
    shape = [abs(dim) for dim in spec.published_shape]
    if free := [index for index, dim in enumerate(spec.published_shape) if dim == -1]:
        shape[free[-1]] = count // math.prod(shape)
    if math.prod(shape) != count:
        raise ValueError(
            f"The schema can not convert input '{spec.name}' to tensor with proper shape: "
            f"{count} elements do not fill {format_shape(spec.published_shape)}"
        )
    return tuple(shape)
