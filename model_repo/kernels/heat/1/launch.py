"""One launch for each report. The plates stay on the device in between."""

from collections.abc import AsyncIterator
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tercet
from tercet import cuda

from . import schedule

STRIP = 16  # As in model.cu.


async def infer(
    plates: NDArray[np.float32], context: tercet.Context
) -> AsyncIterator[dict[str, NDArray[Any]]]:
    legs = schedule.legs(plates, context)
    count, height, width = plates.shape
    temperatures, changes = await cuda.upload(plates), cuda.empty(count, np.float32)
    for steps, done, last in legs:
        await cuda.launch(
            "diffuse",
            *(temperatures, changes, height, width, steps, cuda.CANCEL),
            grid=count,
            block=(32 * ceil(width / 32), ceil(height / STRIP)),
            shared_bytes=4 * height * width,
        )
        wanted = {"change": changes} | ({"temperatures": temperatures} if last else {})
        arrived = await cuda.download(*wanted.values())
        yield {"step": np.array([done]), **dict(zip(wanted, arrived, strict=True))}
