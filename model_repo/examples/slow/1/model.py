"""This model waits as long as a request says. Hang up on it, and watch the server's output."""

from typing import Annotated

import numpy as np
import trio
from numpy.typing import NDArray


async def infer(seconds: Annotated[NDArray[np.float32], 1]) -> Annotated[NDArray[np.float32], 1]:
    start = trio.current_time()
    try:
        await trio.sleep(max(0, float(seconds[0])))
    except trio.Cancelled:
        print(f"slow: cancelled after {trio.current_time() - start:.3f} s")
        raise
    return seconds
