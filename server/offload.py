"""Keep long conversions off the event loop, where they would hold up cancels.

A conversion belongs to its request: it calls `check_cancelled` every few milliseconds, and the
request ends when the thread has stopped. It waits for a thread only behind others of its own size.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import trio

from tercet.scheduler.conversions import cancel_check

T = TypeVar("T")

SHORT = 64 << 10  # To convert more bytes takes a millisecond.
_AT_ONCE = 2


class Limiters:
    """One for each class of size: up to 1 MiB, up to 16 MiB, up to 256 MiB, and so on."""

    def __init__(self) -> None:
        self._limiters = defaultdict[int, trio.CapacityLimiter](
            lambda: trio.CapacityLimiter(_AT_ONCE)
        )

    def for_size(self, size: int) -> trio.CapacityLimiter:
        return self._limiters[((size - 1).bit_length() - 1) // 4]


_limiters = trio.lowlevel.RunVar[Limiters | None]("offload limiters", None)


async def offload(size: int, function: Callable[..., T], *args: object) -> T:
    """`size` is how many bytes it converts. A short call is made in place, with no checkpoint."""
    if size <= SHORT:
        return function(*args)
    if (limiters := _limiters.get()) is None:
        _limiters.set(limiters := Limiters())
    # An exception that Trio carries out of a thread is left in a cycle. That would keep every frame
    # that it passes, with their bodies and tensors, until the next full collection.
    results: list[T] = []
    errors: list[Exception] = []

    def run() -> None:
        cancel_check.set(trio.from_thread.check_cancelled)  # Each call has a context of its own.
        try:
            with suppress(trio.Cancelled):
                results.append(function(*args))
        except Exception as error:
            errors.append(error)

    await trio.to_thread.run_sync(run, limiter=limiters.for_size(size))
    if errors:
        raise errors.pop()
    if not results:
        await trio.sleep_forever()  # This raises the cancel that stopped the thread.
    return results.pop()
