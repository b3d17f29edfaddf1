"""An output as its highest-scoring classes: `value:index`, and `:label` where there is one."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercet.scheduler.conversions import check_cancelled
from tercet.scheduler.ensemble import Ensemble
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.model import Model
from tercet.scheduler.tensors import Tensor, dtype_of, pack_strings

_MAX_ELEMENTS = 1_000_000  # Triton bounds a row by this, and we bound the answer too.
_SORTED_AT_ONCE = 64 << 10


def labels_of(model: Model, output: str) -> Sequence[str]:
    """Return an output's labels. An ensemble's default to those of the step that writes it."""
    if output not in model.spec.outputs:
        return ()
    if (labels := model.spec.outputs[output].labels) or not isinstance(model, Ensemble):
        return labels
    for step, inner in zip(model.spec.steps, model.models, strict=True):
        for name, target in step.outputs.items():
            if target == output:
                return labels_of(inner, name)
    return ()


def classify(tensor: Tensor, count: int, labels: Sequence[str], *, batched: bool) -> Tensor:
    """Rank scores, with ties by lower index and NaN last. Raises `InferenceError`."""
    if tensor.datatype in ("BOOL", "BYTES"):
        raise InferenceError(
            f"class result not available for output due to unsupported type '{tensor.datatype}'"
        )
    scores = np.frombuffer(tensor.data, dtype_of(tensor.datatype))
    batch = tensor.shape[:1] if batched else ()
    rows = max(batch, default=1)
    width = scores.size // max(rows, 1)
    count = min(count, width)
    if max(width, rows * count) > _MAX_ELEMENTS:
        raise InferenceError(f"classification output tensor too large: over {_MAX_ELEMENTS}")
    classes = _classes(scores.reshape(rows, width), count, labels, whole="INT" in tensor.datatype)
    return Tensor(tensor.name, "BYTES", (*batch, count), pack_strings(classes))


def _classes(
    scores: NDArray[Any], count: int, labels: Sequence[str], *, whole: bool
) -> Iterator[bytes]:
    for row in scores:
        row = row if whole else row.astype(float)
        for index in _first(~row if whole else -row, count).tolist():
            check_cancelled()
            label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
            yield f"{row[index]:{'d' if whole else 'f'}}:{index}{label}".encode()


def _first(keys: NDArray[Any], count: int) -> NDArray[Any]:
    """Return the indices of the lowest keys. It sorts in parts, so that it can be cancelled."""
    if len(keys) <= _SORTED_AT_ONCE:
        return np.argsort(keys, kind="stable")[:count]
    best = np.empty(0, np.intp)
    for start in range(0, len(keys), _SORTED_AT_ONCE):
        check_cancelled()
        both = np.concatenate([best, np.arange(start, min(start + _SORTED_AT_ONCE, len(keys)))])
        best = both[np.argsort(keys[both], kind="stable")[:count]]
    return best
