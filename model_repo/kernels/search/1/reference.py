"""What launch.py and model.cu compute, in NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import tercet

from . import corpus

matrix = corpus.load()


async def infer(query: NDArray[np.float32], context: tercet.Context) -> dict[str, NDArray[Any]]:
    k = corpus.checked_k(query, context, *matrix.shape)
    with np.errstate(all="ignore"):
        scores = query @ matrix.T
    # Of equal scores the lower index comes first, and NaN comes last.
    indices = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return {"scores": np.take_along_axis(scores, indices, 1), "indices": indices.astype(np.int32)}
