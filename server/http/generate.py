"""The bodies of Triton's generate extension: one flat JSON object each way."""

import json
import math
from collections.abc import Callable
from itertools import chain
from typing import Any

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Parameters, Request, Response
from tercet.scheduler.spec import ModelSpec, TensorSpec
from tercet.scheduler.tensors import Data, Shape, Tensor, format_shape
from tercet.server.http import json_values
from tercet.server.http.kserve import Decoded, envelope, output_values


class Members(tuple[tuple[str, Any], ...]):
    """A JSON object's members, in order, and with any repeats."""

    def __repr__(self) -> str:
        return "an object"


_NESTED = "parameters"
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
        else:
            parameters.update(json_values.parameters({key: value}))
        if key in seen:
            kind = "input" if key in spec.inputs else "parameter"
            raise ValueError(
                f"[request id: {request_id or '<id_unknown>'}] {kind} '{key}' already exists in "
                f"request: '{key}' is given twice"
            )
        seen.add(key)

    try:
        if length is not None:
            raise ValueError("generate takes no binary data")
        members = json_values.parse_object(bytes(body), _decoder)
        request_id = _request_id([value for key, value in members if key == "id"])
        for key, value in members:
            if key == _NESTED:
                _add_nested(value, add)
            elif key != "id" or key in spec.inputs:
                add(key, value)
    except ValueError as error:
        raise InferenceError(f"{error} for model '{spec.name}'") from None
    ordered = [inputs[name] for name in spec.inputs if name in inputs]
    return Decoded(Request(ordered, (), request_id, parameters))


def encode(spec: ModelSpec, decoded: Decoded, response: Response) -> list[Data]:
    message = envelope(spec, decoded.request) | response.parameters
    aside: json_values.Aside = []
    for tensor in response.outputs or ():
        message[tensor.name] = output_values(spec, tensor, aside, bare_scalar=True)
    return [json_values.write(message, aside)]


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
        shape = _shape(spec, len(values))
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


def _shape(spec: TensorSpec, count: int) -> Shape:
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
