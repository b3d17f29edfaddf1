"""What model.cu computes, in NumPy."""

import numpy as np
from numpy.typing import NDArray

SIDE = 224
MEAN = np.array([0.485, 0.456, 0.406])
DEVIATION = np.array([0.229, 0.224, 0.225])


async def infer(image: NDArray[np.uint8]) -> NDArray[np.float32]:
    (top, bottom, down), (left, right, across) = taps(image.shape[1]), taps(image.shape[2])
    down, across = down[:, None, None], across[:, None]
    upper, lower = (
        image[:, line[:, None], left] * (1 - across) + image[:, line[:, None], right] * across
        for line in (top, bottom)
    )
    pixels = ((upper * (1 - down) + lower * down) / 255 - MEAN) / DEVIATION
    return np.asarray(pixels.transpose(0, 3, 1, 2), np.float32)


def taps(size: int) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float64]]:
    position = np.maximum((np.arange(SIDE) + 0.5) * size / SIDE - 0.5, 0)
    near = position.astype(np.intp)
    return near, np.minimum(near + 1, size - 1), position - near
