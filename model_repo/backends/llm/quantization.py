"""Turn weights into 8-bit integers, with one scale for each row.

A few outliers in a row would leave its other values only a few levels. So both the weights and the
activations are first multiplied, block by block, by a Hadamard matrix, which spreads each outlier
over its block. That matrix is its own inverse, so the two rotations cancel in the product.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

Quantization = Literal["none", "int8"]
QUANTIZATIONS: tuple[str, ...] = get_args(Quantization)
LEVELS = 127  # This is the largest magnitude of a quantized value.
_BLOCK = 64


class Quantized(NamedTuple):
    """The rotated matrix is about `values * scales[:, None]`."""

    values: NDArray[np.int8]
    scales: NDArray[np.float32]


@cache
def rotation(width: int) -> NDArray[np.float32]:
    """Return the matrix that multiplies each block of a row of this width."""
    matrix = np.ones((1, 1))
    while len(matrix) < math.gcd(width, _BLOCK):
        matrix = np.kron(matrix, [[1, 1], [1, -1]]) / math.sqrt(2)
    return matrix.astype(np.float32)


def quantize(slices: Iterable[NDArray[np.float32]], height: int, width: int) -> Quantized:
    """Rotate and quantize a matrix, which comes a few rows at a time."""
    whole = Quantized(np.empty((height, width), np.int8), np.empty(height, np.float32))
    hadamard, end = rotation(width), 0
    for plain in slices:
        rows = (plain.reshape(-1, len(hadamard)) @ hadamard).reshape(plain.shape)
        # Without VNNI, x86 multiplies two neighbours by activations of up to 255, and adds them in
        # 16 bits. That sum cannot saturate if the sum of the two weights is in range too.
        pairs = rows[:, :-1:2] + rows[:, 1::2]
        largest = np.maximum(np.abs(rows).max(1), np.abs(pairs).max(1, initial=0))
        scales = np.maximum(largest / LEVELS, np.finfo(np.float32).tiny)
        start, end = end, end + len(rows)
        whole.values[start:end] = np.rint(rows / scales[:, None])
        whole.scales[start:end] = scales
    return whole
