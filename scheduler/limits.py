"""Inflight limits."""

import trio


class Tokens:
    """A bounded memory channel that holds one token for each piece of work in flight.

    To take a token is to put one in, so a full channel makes the taker wait, first come first
    served. A channel of the work itself would not do: it frees a place when the work is received,
    not when it has stopped, and it cannot drop an item that was cancelled.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._put, remove = trio.open_memory_channel[None](limit)
        self.give_back = remove.receive_nowait

    @property
    def held(self) -> int:
        return self._put.statistics().current_buffer_used

    def try_take(self) -> bool:
        try:
            self._put.send_nowait(None)
        except trio.WouldBlock:
            return False
        return True

    async def take(self) -> None:
        """Not a checkpoint while a token is free: to yield would let later callers overtake."""
        if not self.try_take():
            await self._put.send(None)


class ByteBudget:
    """A bound on bytes held. One oversized item passes when nothing else is held."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0

    def try_take(self, size: int) -> bool:
        if self.held and self.held + size > self.limit:
            return False
        self.held += size
        return True

    def give_back(self, size: int) -> None:
        self.held -= size
