"""Keeps each turn of the event loop short, however many connections have work for it.

Trio runs every task that is ready before it looks for new input, so a thousand short steps delay a
health check as one long step does. Connections report the time that they use. Once that adds up to
a slice, they wait for a later turn, and one that has used and asks for little goes first.
"""

import heapq

import trio

_SLICE = 0.004  # One turn gives connections about this many seconds.
_MAX_DEBT = 10 * _SLICE  # A step may also have been long because the process was not running.
_BYTE_SECONDS = 1e-6  # A byte of a small frame or message takes this long.
_WAKES = 32  # This many tasks wake in each turn. Those that find the slice used up wait again.


class Pacer:
    def __init__(self) -> None:
        self.spent = 0.0  # This much of the current slice is used.
        self.slices = 0
        self.floor = 0.0  # A quiet connection's use counts as this, so that it cannot save up.
        self.first: TimeShare | None = None  # It may take one step even if the slice is used up.
        self.waiting: dict[TimeShare, None] = {}

    def enqueue(self, share: "TimeShare") -> None:
        if not self.waiting:
            trio.lowlevel.current_trio_token().run_sync_soon(self._next_turn)
        self.waiting[share] = None

    def _next_turn(self) -> None:
        self.spent = max(0, min(self.spent, _MAX_DEBT) - _SLICE)
        if self.spent < _SLICE:  # A long step is followed by turns that are left to other ports.
            shares = heapq.nsmallest(_WAKES, self.waiting, key=lambda share: share.due)
            self.first, self.floor = shares[0], max(self.floor, shares[0].used)
            for share in shares:
                share.tasks.unpark(count=_WAKES // len(shares))
                if not share.tasks:
                    del self.waiting[share]
        if self.waiting:
            trio.lowlevel.current_trio_token().run_sync_soon(self._next_turn)


class TimeShare:
    """One connection's use of the event loop."""

    def __init__(self, pacer: Pacer) -> None:
        self.pacer = pacer
        self.used = 0.0
        self._last_slice = -1  # Its last read was in this slice.
        self.due = 0.0  # It orders waiters, by what each may have used after its next slice.
        self.tasks = trio.lowlevel.ParkingLot()

    @property
    def must_wait(self) -> bool:
        return self.pacer.spent > _SLICE and self.pacer.first is not self

    def note_read(self) -> bool:
        """Return `must_wait`. A second read in a slice shows that the loop turned, and ends it."""
        pacer = self.pacer
        if self._last_slice == pacer.slices and pacer.spent < _SLICE and not pacer.waiting:
            pacer.spent, pacer.slices = 0, pacer.slices + 1
        self._last_slice = pacer.slices
        return pacer.spent > _SLICE and self.must_wait

    def spend(self, seconds: float) -> None:
        pacer = self.pacer
        pacer.spent += seconds
        self.used = (self.used if self.used > pacer.floor else pacer.floor) + seconds
        if pacer.first is self:
            pacer.first = None

    async def wait(self, backlog: int) -> None:
        """Return when it may take a step, after those of its tasks that are waiting already.

        `backlog` is how many bytes of input it has to work on.
        """
        while True:
            self.used = max(self.used, self.pacer.floor)
            self.due = self.used + min(_SLICE, backlog * _BYTE_SECONDS)
            self.pacer.enqueue(self)
            await self.tasks.park()
            if not self.must_wait:
                return
