"""The mean of each sentence's token vectors, scaled to length one."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray


async def infer(
    hidden: Annotated[NDArray[np.float32], -1, -1, 384], mask: Annotated[NDArray[np.int64], -1, -1]
) -> Annotated[NDArray[np.float32], -1, 384]:
    sums = np.einsum("std,st->sd", hidden, mask.astype(np.float32))
    lengths = np.linalg.norm(sums, axis=1, keepdims=True)
    return np.asarray(sums / np.maximum(lengths, 1e-12))
