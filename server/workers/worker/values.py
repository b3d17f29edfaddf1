"""Converts requests and responses to and from the dicts that a program's handler sees."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from tercet.model_repo.backends.native.signature import converted
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Parameters, Request, Response
from tercet.scheduler.tensors import DATATYPES, Tensor


class _Yielded(msgspec.Struct, forbid_unknown_fields=True):
    tensors: dict[str, Any] = {}
    parameters: dict[str, Any] = {}


class _Checked(msgspec.Struct):
    parameters: Parameters


class _TensorDict(msgspec.Struct, forbid_unknown_fields=True):
    """A tensor that is given as a dict instead of an array."""

    data_type: str
    shape: list[Annotated[int, msgspec.Meta(ge=0)]]
    values: Any


def to_handler(request: Request, model: str, endpoint: str) -> dict[str, Any]:
    return {
        "model": model,
        "endpoint": endpoint,
        "id": request.id,
        "tensors": {tensor.name: tensor.to_numpy() for tensor in request.inputs},
        "parameters": request.parameters,
        "outputs": request.outputs,
    }


def from_handler(item: object, wanted: tuple[str, ...], model: str) -> Response:
    """Convert what a handler yielded. Raises `InferenceError` if it is malformed."""
    where = ""
    try:
        if not isinstance(item, Mapping):
            raise TypeError(f"expected a dict with `tensors`, got {type(item).__name__}")
        yielded = msgspec.convert(item, _Yielded)
        plain = {
            k: v.item() if isinstance(v, np.generic) else v for k, v in yielded.parameters.items()
        }
        parameters = msgspec.convert({"parameters": plain}, _Checked).parameters
        # What the link cannot carry, such as a huge integer, must fail here and not there.
        msgspec.msgpack.encode((list(yielded.tensors), parameters))
        outputs = []
        for name, given in yielded.tensors.items():
            if name in wanted or not wanted:
                where = f" in tensor '{name}'"
                outputs.append(_tensor(name, given, model))
    except (OverflowError, TypeError, ValueError) as error:
        message = f"model '{model}' yielded a malformed response: {error}{where}"
        raise InferenceError(message, Code.INTERNAL) from None
    return Response(outputs, False, parameters)


def _tensor(name: str, given: object, model: str) -> Tensor:
    if isinstance(given, np.ndarray | np.generic):
        return Tensor.from_numpy(name, np.asarray(given))
    if not isinstance(given, Mapping):
        raise TypeError(f"expected a NumPy array or a dict, got {type(given).__name__}")
    described = msgspec.convert(given, _TensorDict)
    if described.data_type not in DATATYPES:
        raise ValueError(
            f"`data_type` is {described.data_type!r}, not one of {', '.join(DATATYPES)}"
        )
    values = converted(name, described.values, described.data_type)
    if values.size != (implied := math.prod(described.shape)):
        raise InferenceError(
            f"tensor '{name}' of model '{model}': its shape implies {implied} elements, "
            f"but its data has {values.size}"
        )
    return Tensor.from_numpy(name, values.reshape(described.shape))
