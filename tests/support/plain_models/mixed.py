from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Scaled(NamedTuple):
    points: Annotated[NDArray[np.float32], -1, 2]
    count: int


def infer(points: Annotated[NDArray[np.float32], -1, 2], by: float = 2) -> Scaled:
    with np.errstate(all="ignore"):
        return Scaled(points * np.float32(by), len(points))
