"""The limits on a request, and the schedule of its reports."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

import tercet

MAX_PLATES = 256
MAX_SIDE = 128  # A plate of this size fills 64 KiB of shared memory.


def legs(plates: NDArray[np.float32], context: tercet.Context) -> Iterator[tuple[int, int, bool]]:
    """For each report: the steps to take, the steps taken by then, and whether it is the last."""
    count, height, width = plates.shape
    if not (1 <= count <= MAX_PLATES and 3 <= min(height, width) <= max(height, width) <= MAX_SIDE):
        raise tercet.InferenceError(
            f"input 'plates' must hold 1 to {MAX_PLATES} plates with sides of 3 to {MAX_SIDE}; "
            f"got shape {list(plates.shape)}"
        )
    if not (np.abs(plates) < 1e30).all():
        raise tercet.InferenceError("input 'plates' must hold numbers between -1e30 and 1e30")
    steps, every = _count(context, "steps", 10_000), _count(context, "report_every", 1000)
    return (
        (min(every, steps - done), min(done + every, steps), done + every >= steps)
        for done in range(0, steps, every)
    )


def _count(context: tercet.Context, name: str, default: int) -> int:
    value = context.parameters.get(name, default)
    if type(value) is not int or not 1 <= value < 2**31:
        raise tercet.InferenceError(
            f"parameter '{name}' must be from 1 to {2**31 - 1}; got {value!r}"
        )
    return value
