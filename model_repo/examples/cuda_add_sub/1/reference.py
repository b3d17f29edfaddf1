"""What model.cu computes, in NumPy."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


async def infer(INPUT0: Floats, INPUT1: Floats) -> dict[str, Floats]:
    with np.errstate(all="ignore"):  # A GPU, too, overflows in silence.
        return {"OUTPUT0": INPUT0 + INPUT1, "OUTPUT1": INPUT0 - INPUT1}
