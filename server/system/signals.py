"""Lets signals move a command from each phase of its run to the next."""

from collections.abc import AsyncIterator

import trio

MIN_FINALIZE = 5  # The seconds that models have to finalize, however short the exit timeout is.
NO_SIGNAL = 0  # A program that embeds the server sends this to stop it.
_REPEAT_WINDOW = 0.05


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
        """Act on each signal. Its repeats within `_REPEAT_WINDOW` count as the same signal.

        `timeout`, for one, signals both its child and the child's group. The phase is cancelled
        only after the window, so a signal that is sent in answer to the cancel always counts.
        """
        async for number in self._signals:
            with trio.move_on_after(0 if number == NO_SIGNAL else _REPEAT_WINDOW):
                async for other in self._signals:
                    if other != number:
                        self._cancel_phase()
            self._cancel_phase()

    def _cancel_phase(self) -> None:
        self._pending += self._phase.cancel_called
        self._phase.cancel()
