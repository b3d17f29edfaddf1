"""For backends that take a batch as one array for each input, and return it likewise."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercet.model_repo.host.session import Work
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Response
from tercet.scheduler.tensors import Tensor

Arrays = dict[str, NDArray[Any]]


def join_inputs(works: list[Work]) -> Arrays:
    """The batcher joins only requests with the same inputs in the same shapes."""
    if len(works) == 1:
        return {tensor.name: tensor.to_numpy() for tensor in works[0].request.inputs}
    each = [join_inputs([work]) for work in works]
    return {name: np.concatenate([arrays[name] for arrays in each]) for name in each[0]}


def split_outputs(
    works: list[Work], outputs: Mapping[str, NDArray[Any]], *, batched: bool
) -> list[Response]:
    if not batched:
        return [response_for(works[0], outputs)]
    sizes = [batch_size(work) for work in works]
    for name, array in outputs.items():
        if array.shape[:1] != (sum(sizes),):
            raise ValueError(
                f"output '{name}' has shape {list(array.shape)}, but the model has a "
                f"max_batch_size, so its first dimension must be the batch's {sum(sizes)}"
            )
    responses, start = [], 0
    for work, size in zip(works, sizes, strict=True):
        rows = {name: array[start : start + size] for name, array in outputs.items()}
        responses.append(response_for(work, rows))
        start += size
    return responses


def response_for(
    work: Work, outputs: Mapping[str, NDArray[Any]], *, final: bool = True
) -> Response:
    wanted = [name for name in work.request.outputs if name in outputs]
    return Response([Tensor.from_numpy(name, outputs[name]) for name in wanted], final)


def batch_size(work: Work) -> int:
    return work.request.inputs[0].shape[0] if work.request.inputs else 1


def as_text(array: NDArray[Any], name: str, model: str) -> NDArray[Any]:
    """An array of `bytes` as one of `str`. It holds objects: `np.str_` pads, and drops NULs."""
    try:
        return np.array([item.decode() for item in array.flat], object).reshape(array.shape)
    except UnicodeDecodeError as error:
        raise InferenceError(f"input '{name}' for model '{model}' is not UTF-8: {error}") from None
