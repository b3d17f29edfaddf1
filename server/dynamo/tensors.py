"""Converts between Dynamo's tensors, whose values are lists of numbers, and the engine's."""

from typing import Any

import numpy as np

from tercet.scheduler.messages import Request, Response
from tercet.scheduler.tensors import DATATYPES, Tensor, dtype_of, pack_strings, unpack_strings

# Dynamo spells each type out: Int32, Float16, BFloat16, Bytes.
_DYNAMO_TYPES = {
    datatype: datatype.capitalize().replace("Fp", "Float").replace("Bf", "BFloat")
    for datatype in DATATYPES
}
_DATATYPES = {theirs: ours for ours, theirs in _DYNAMO_TYPES.items()}
_AS_BITS = ("FP16", "BF16")  # Their values travel as 16-bit integers.
_INT64_MAX = 2**63 - 1


def decode(request: dict[str, Any]) -> Request:
    parameters = {
        name: value
        for name, tagged in request.get("parameters", {}).items()
        for value in tagged.values()
    }
    outputs = tuple(output["name"] for output in request.get("outputs", ()))
    return Request(
        list(map(_from_dynamo, request["tensors"])), outputs, request.get("id") or "", parameters
    )


def encode(model: str, request_id: str, response: Response) -> dict[str, Any]:
    return {
        "id": request_id,
        "model": model,
        "tensors": list(map(_to_dynamo, response.outputs or ())),
        "parameters": {name: {_tag(value): value} for name, value in response.parameters.items()},
    }


def _from_dynamo(given: dict[str, Any]) -> Tensor:
    metadata, values = given["metadata"], given["data"]["values"]
    datatype = _DATATYPES[metadata["data_type"]]
    if datatype == "BYTES":
        data = pack_strings(map(bytes, values))
    else:
        data = np.array(values, _element_dtype(datatype)).tobytes()
    return Tensor(metadata["name"], datatype, tuple(metadata["shape"]), data)


def _to_dynamo(tensor: Tensor) -> dict[str, Any]:
    if tensor.datatype == "BYTES":
        values: Any = list(map(list, unpack_strings(tensor.data)))
    else:
        values = np.frombuffer(tensor.data, _element_dtype(tensor.datatype)).tolist()
    data_type = _DYNAMO_TYPES[tensor.datatype]
    return {
        "metadata": {"name": tensor.name, "data_type": data_type, "shape": list(tensor.shape)},
        "data": {"data_type": data_type, "values": values},
    }


def _element_dtype(datatype: str) -> np.dtype[Any]:
    return dtype_of("UINT16" if datatype in _AS_BITS else datatype)


def _tag(value: bool | int | float | str) -> str:
    if type(value) is int:
        return "uint64" if value > _INT64_MAX else "int64"
    return {bool: "bool", float: "double", str: "string"}[type(value)]
