"""Lets signals move a command from each phase of its run to the next."""

from collections.abc import AsyncIterator

import trio

MIN_FINALIZE = 5  # The seconds that models have to finalize, however short the exit timeout is.


class StopSignals:
    """Each signal cancels the scope of one phase, such as loading, serving or draining."""

    def __init__(self, signals: AsyncIterator[int]) -> None:
        self._signals = signals
        self._phase = trio.CancelScope()
        self._pending = 0  # These signals came while the phase was already cancelled.

    def cancels(self, phase: trio.CancelScope) -> trio.CancelScope:
        """Make `phase` the scope that the next signal cancels, and return it."""
        self._phase = phase
        if self._pending:
            self._pending -= 1
            phase.cancel()
        return phase

    async def run(self) -> None:
        async for _ in self._signals:
            self._pending += self._phase.cancel_called
            self._phase.cancel()
