"""Join a batch's requests into one array for each input, and split its outputs among them."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercet.model_repo.backends import supplied
from tercet.model_repo.host.session import Work
from tercet.model_repo.ipc.link import Config
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Response
from tercet.scheduler.tensors import Shape, Tensor

Arrays = dict[str, NDArray[Any]]


class BadInputs(InferenceError):
    """Some requests' inputs cannot be given to the model. The message is the first one's."""

    def __init__(self, refusals: dict[Work, InferenceError]) -> None:
        super().__init__(next(iter(refusals.values())).message)
        self.refusals = refusals


def join_inputs(works: list[Work], config: Config, text: Collection[str]) -> Arrays:
    """Concatenate each input, and decode those named in `text`, which may raise `BadInputs`.

    The batcher joins only requests with the same inputs, in the same shapes unless ragged.
    """
    each = [{tensor.name: tensor.to_numpy() for tensor in work.request.inputs} for work in works]
    if text:
        _decode_each(works, each, text, config["name"])
    if not config["max_batch_size"]:
        return each[0]
    flat = supplied.ragged_inputs(config)
    if len(works) == 1 and not (flat or config["batch_input"]):
        return each[0]
    return supplied.batch_inputs(config, works) | {
        name: np.concatenate([arrays[name] for arrays in each], None if name in flat else 0)
        for name in each[0]
    }


def split_outputs(
    works: list[Work], outputs: Mapping[str, NDArray[Any]], config: Config
) -> list[Response]:
    if not config["max_batch_size"]:
        return [response_for(works[0], outputs)]
    sizes = [batch_size(work) for work in works]
    scattered = {
        name: _scatter(name, outputs[name], [supplied.shape_of(work, source) for work in works])
        for name, source in supplied.scattered_outputs(config).items()
        if name in outputs
    }
    for name, array in outputs.items():
        if name not in scattered and array.shape[:1] != (sum(sizes),):
            raise ValueError(
                f"output '{name}' has shape {list(array.shape)}, but the model has a "
                f"max_batch_size, so its first dimension must be the batch's {sum(sizes)}"
            )
    responses, start = [], 0
    for index, (work, size) in enumerate(zip(works, sizes, strict=True)):
        rows = {name: array[start : start + size] for name, array in outputs.items()}
        rows |= {name: parts[index] for name, parts in scattered.items()}
        responses.append(response_for(work, rows))
        start += size
    return responses


def _scatter(name: str, array: NDArray[Any], shapes: list[Shape]) -> list[NDArray[Any]]:
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    if array.size != ends[-1]:
        raise ValueError(f"output '{name}' has {array.size} elements; its source has {ends[-1]}")
    parts = np.split(array.ravel(), ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def response_for(
    work: Work, outputs: Mapping[str, NDArray[Any]], *, final: bool = True
) -> Response:
    wanted = [name for name in work.request.outputs if name in outputs]
    return Response([Tensor.from_numpy(name, outputs[name]) for name in wanted], final)


def batch_size(work: Work) -> int:
    return work.request.inputs[0].shape[0] if work.request.inputs else 1


def _decode_each(works: list[Work], each: list[Arrays], text: Collection[str], model: str) -> None:
    refusals = {}
    for work, arrays in zip(works, each, strict=True):
        try:
            arrays |= {name: decoded(arrays[name], name, model) for name in text if name in arrays}
        except InferenceError as error:
            refusals[work] = InferenceError(error.message)
    if refusals:
        raise BadInputs(refusals)


def decoded(array: NDArray[Any], name: str, model: str) -> NDArray[Any]:
    """Decode `bytes` to an array of `str` objects, since `np.str_` would pad and drop NULs."""
    try:
        return np.array([item.decode() for item in array.flat], object).reshape(array.shape)
    except UnicodeDecodeError as error:
        raise InferenceError(f"input '{name}' for model '{model}' is not UTF-8: {error}") from None
