"""What launch.py and model.cu compute, in NumPy."""

from collections.abc import AsyncIterator
from typing import Any

import numpy as np
import trio
from numpy.typing import NDArray

import tercet

from . import schedule


async def infer(
    plates: NDArray[np.float32], context: tercet.Context
) -> AsyncIterator[dict[str, NDArray[Any]]]:
    inner = plates[:, 1:-1, 1:-1]
    for steps, done, last in schedule.legs(plates, context):
        for _ in range(steps):
            await trio.lowlevel.checkpoint()
            vertical = plates[:, :-2, 1:-1] + plates[:, 2:, 1:-1]
            mean = (vertical + (plates[:, 1:-1, :-2] + plates[:, 1:-1, 2:])) * np.float32(0.25)
            change = np.abs(mean - inner).max(axis=(1, 2))
            inner[:] = mean
        report = {"step": np.array([done]), "change": change}
        yield report | ({"temperatures": plates} if last else {})
