"""The bodies of Triton's generate extension: one flat JSON object each way."""

import math
from typing import Any

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.spec import ModelSpec, TensorSpec
from tercet.scheduler.tensors import Data, Shape, Tensor, format_shape
from tercet.server.http import json_values
from tercet.server.http.kserve import Decoded, envelope, output_values


def decode(spec: ModelSpec, body: Data, length: int | None) -> Decoded:
    """A key that names an input is that tensor; any other is a parameter."""
    try:
        if length is not None:
            raise ValueError("generate takes no binary data")
        fields = json_values.parse_object(bytes(body))
        nested = fields.pop("parameters", {})
        if not isinstance(nested, dict):
            raise ValueError("Expected JSON object for keyword: 'parameters'")
        given_id = fields.get("id", "") if "id" in spec.inputs else fields.pop("id", "")
        for key in nested:
            if key in fields:
                kind = "input" if key in spec.inputs else "parameter"
                raise ValueError(f"{kind} '{key}' already exists in request")
        fields |= nested
        inputs = [_tensor(t, fields.pop(name)) for name, t in spec.inputs.items() if name in fields]
        request_id = json_values.text(given_id, "'id'")
        return Decoded(Request(inputs, (), request_id, json_values.parameters(fields)))
    except ValueError as error:
        raise InferenceError(f"{error} for model '{spec.name}'") from None


def encode(spec: ModelSpec, decoded: Decoded, response: Response) -> list[Data]:
    message = envelope(spec, decoded.request) | response.parameters
    aside: list[bytes] = []
    for tensor in response.outputs or ():
        message[tensor.name] = output_values(spec, tensor, aside, bare_scalar=True)
    return [json_values.write(message, aside)]


def _tensor(spec: TensorSpec, given: Any) -> Tensor:
    try:
        values = json_values.flatten(given)
        data = json_values.pack(values, spec.datatype)
    except ValueError as error:
        raise ValueError(f"Unable to parse input '{spec.name}': {error}") from None
    return Tensor(spec.name, spec.datatype, _shape(spec, len(values)), data)


def _shape(spec: TensorSpec, count: int) -> Shape:
    """The last free dimension takes what the fixed ones leave. Any other is 1."""
    shape = [abs(dim) for dim in spec.published_shape]
    if free := [index for index, dim in enumerate(spec.published_shape) if dim == -1]:
        shape[free[-1]] = count // math.prod(shape)
    if math.prod(shape) != count:
        raise ValueError(
            f"The schema can not convert input '{spec.name}' to tensor with proper shape: "
            f"{count} elements do not fill {format_shape(spec.published_shape)}"
        )
    return tuple(shape)
