"""How signals move a command through the phases of its life."""

from collections.abc import AsyncIterator

import trio

MIN_FINALIZE = 5  # Seconds that models have to finalize, however short the exit timeout is.


class Stopper:
    """A signal cancels the phase that the command is in, and so moves it to the next."""

    def __init__(self, signals: AsyncIterator[int]) -> None:
        self._signals = signals
        self._phase = trio.CancelScope()
        self._unspent = 0

    def aim(self, phase: trio.CancelScope) -> trio.CancelScope:
        self._phase = phase
        if self._unspent:
            self._unspent -= 1
            phase.cancel()
        return phase

    async def listen(self) -> None:
        async for _ in self._signals:
            self._unspent += self._phase.cancel_called
            self._phase.cancel()
