"""Delays a cancel for a bounded time, where an engine would be left holding KV if it came now."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio


class Shield:
    """It can be raised once. Unlike a deadline, its time limit cancels nothing by itself."""

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self._timer = trio.CancelScope(shield=True)

    def raise_for(self, seconds: float) -> None:
        self.scope.shield = True
        self._timer.deadline = trio.current_time() + seconds

    def lower(self) -> None:
        self.scope.shield = False
        self._timer.cancel()

    async def lower_in_time(self) -> None:
        with self._timer:
            await trio.sleep_forever()
        self.lower()


@asynccontextmanager
async def open_shield() -> AsyncIterator[Shield]:
    shield, failure = Shield(), None
    async with trio.open_nursery() as nursery:
        nursery.start_soon(shield.lower_in_time)
        try:
            with shield.scope:
                yield shield
        except Exception as error:  # The nursery would put it in a group.
            failure = error
        finally:
            shield.lower()
    if failure is not None:
        raise failure
