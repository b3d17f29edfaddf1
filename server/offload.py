"""Keep long conversions off the event loop, where they would hold up cancels."""

from collections.abc import Callable
from typing import TypeVar

import trio

T = TypeVar("T")

_limiter = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("offload limiter", None)
_THREADS = 2  # This also bounds how many bodies are being decompressed at once.


async def offload(is_long: bool, function: Callable[..., T], *args: object) -> T:
    """A short call is made in place, and is not a checkpoint."""
    if not is_long:
        return function(*args)
    if (limiter := _limiter.get()) is None:
        _limiter.set(limiter := trio.CapacityLimiter(_THREADS))
    return await trio.to_thread.run_sync(function, *args, limiter=limiter)
