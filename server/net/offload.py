"""Keep long conversions off the event loop, where they would hold up cancels.

A conversion belongs to its request: it calls `check_cancelled` every few milliseconds, and the
request ends when the thread has stopped. It waits for a thread only behind others of its own size.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import TypeVar

import trio

from tercet.scheduler.conversions import cancel_check

T = TypeVar("T")

SHORT = 64 << 10  # Converting more bytes takes a millisecond.
BRIEF = 1 << 10  # This few bytes take no longer than the rest of their request.
_AT_ONCE = 2
_SLICE = 0.004  # One turn of the event loop gives short conversions this many seconds.
_REPAID_BY_TURN = 0.001


class Limiters:
    """Has a limiter for each class of size: up to 1 MiB, up to 16 MiB, and so on."""

    def __init__(self) -> None:
        self._limiters = defaultdict[int, trio.CapacityLimiter](
            lambda: trio.CapacityLimiter(_AT_ONCE)
        )

    def for_size(self, size: int) -> trio.CapacityLimiter:
        return self._limiters[((size - 1).bit_length() - 1) // 4]


_limiters = trio.lowlevel.RunVar[Limiters | None]("offload limiters", None)


class _ShortConversions:
    """Spreads short conversions over turns of the event loop.

    Trio runs every task that is ready before it looks for new input, so three hundred short
    conversions would delay a health check as one long one does.
    """

    def __init__(self) -> None:
        self._lock = trio.StrictFIFOLock()
        self._debt = 0.0  # It is their recent seconds, less half of the time between them.
        self._ended = 0.0

    async def run(self, function: Callable[..., T], *args: object) -> T:
        if self._is_in_debt():
            async with self._lock:
                while self._is_in_debt():
                    await trio.lowlevel.checkpoint()
                    self._debt -= _REPAID_BY_TURN
        try:
            return function(*args)
        finally:
            began, self._ended = self._ended, perf_counter()
            self._debt += self._ended - began

    def _is_in_debt(self) -> bool:
        began, self._ended = self._ended, perf_counter()
        self._debt = max(0, self._debt - (self._ended - began) / 2)
        return self._debt > _SLICE


_short_conversions = trio.lowlevel.RunVar[_ShortConversions | None]("short conversions", None)


async def convert(size: int, function: Callable[..., T], *args: object) -> T:
    """Call it as `offload` does, but make a short call wait its turn if many were just made."""
    if size <= BRIEF:
        return function(*args)
    if size > SHORT:
        return await offload(size, function, *args)
    if (short := _short_conversions.get()) is None:
        _short_conversions.set(short := _ShortConversions())
    return await short.run(function, *args)


async def offload(size: int, function: Callable[..., T], *args: object) -> T:
    """Convert `size` bytes in a thread. A short call is made directly, with no checkpoint."""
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
