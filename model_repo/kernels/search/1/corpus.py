"""The matrix that is searched, and the limits on a query."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import tercet

MAX_K = 128
MAX_WIDTH = 1536  # Eight queries of this width fill 48 KiB of shared memory.


def load() -> NDArray[np.float32]:
    """`embeddings.npy` from beside this file, or else 10,000 random unit vectors."""
    path = Path(__file__).with_name("embeddings.npy")
    if not path.exists():
        sample = np.random.default_rng(0).standard_normal((10_000, 384), np.float32)
        return np.asarray(sample / np.linalg.norm(sample, axis=1, keepdims=True))
    matrix = np.asarray(np.load(path), np.float32)
    if matrix.ndim != 2 or not matrix.size or matrix.shape[1] > MAX_WIDTH:
        raise ValueError(f"{path} must have rows of 1 to {MAX_WIDTH} numbers; got {matrix.shape}")
    if not np.isfinite(matrix).all():
        raise ValueError(f"{path} holds a NaN or an infinity")
    return matrix


def checked_k(query: NDArray[np.float32], context: tercet.Context, count: int, width: int) -> int:
    if query.shape[1] != width:
        raise tercet.InferenceError(f"a query must have {width} numbers; got {query.shape[1]}")
    most = min(MAX_K, count)
    k = context.parameters.get("k", min(10, count))
    if type(k) is not int or not 1 <= k <= most:
        raise tercet.InferenceError(f"parameter 'k' must be from 1 to {most}; got {k!r}")
    return k
