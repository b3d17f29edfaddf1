"""The scheduler's record of one instance: what it holds, and whether it can take more."""

from __future__ import annotations

from itertools import count
from typing import TYPE_CHECKING

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.events import Kind
from tercet.scheduler.instance import Instance
from tercet.scheduler.messages import Job, Response

if TYPE_CHECKING:
    from tercet.scheduler.dispatcher import Dispatcher

# A model whose calls are this short is sent work ahead, so that it never waits for the server.
SHORT_CALL = 0.001
MAX_AHEAD = 32
# An interrupted model has at least this long to unwind before its process is replaced.
MIN_UNWIND = 0.25


class Seat:
    def __init__(self, dispatcher: Dispatcher, instance: Instance, number: int) -> None:
        self.number = number
        self.instance = instance
        self.tickets: dict[Call, int] = {}  # Submitted and not yet released.
        self.batches: dict[int, list[Call]] = {}  # Not yet finished, by their first ticket.
        self._dispatcher = dispatcher
        self._calls: dict[int, Call] = {}
        self._next_ticket = count(1)
        self._short_calls = False
        self._last_start = 0.0
        self._overdue: dict[Call, None] = {}
        self._interrupted_at: float | None = None
        self._terminated = False
        self._jammed_by: Call | None = None

    def can_take(self, now: float, *, ahead: bool) -> bool:
        if self._overdue or self._terminated:
            return False
        slots = self.instance.concurrency
        if ahead and slots == 1 and self._short_calls and now - self._last_start < 10 * SHORT_CALL:
            slots += MAX_AHEAD
        return len(self.batches) < slots

    def submit(self, batch: list[Call]) -> None:
        jobs = []
        for call in batch:
            ticket = self.tickets[call] = next(self._next_ticket)
            self._calls[ticket] = call
            jobs.append(Job(ticket, call.request, call.room, call.room_bytes))
        self.batches[jobs[0].ticket] = batch
        if self._dispatcher.runtime.record is not None:
            for call in batch:
                call.note(Kind.SUBMITTED, instance=self.number, batch=jobs[0].ticket)
        self.instance.submit(jobs)

    def enforce(self, call: Call, grace: float) -> None:
        """Take the next step against a call that has outstayed its grace, if it hurts no other."""
        now = trio.current_time()
        self._overdue[call] = None
        for other in self.tickets:
            if other.started_at is not None and (
                other.cause is None or (other.cancelled_at or 0) + grace > now
            ):
                return
        if self._interrupted_at is None:
            self._interrupted_at = now
            call.note(Kind.INTERRUPTED)
            self.instance.interrupt()
        elif now >= self._interrupted_at + max(grace, MIN_UNWIND) and not self._terminated:
            self._terminated = True
            call.note(Kind.KILLED)
            self.instance.terminate()

    def frozen_by(self) -> list[Call] | None:
        """The stream that the instance's only thread is waiting to send on, if there is one."""
        jam = self._jammed_by
        return [jam] if jam is not None and jam.full else None

    def blocked_by(self) -> list[Call] | None:
        """The streams that keep it from starting anything, or None if a slot will come free."""
        if frozen := self.frozen_by():
            return frozen
        full = [[call for call in batch if call.full] for batch in self.batches.values()]
        if len(full) < self.instance.concurrency or not all(full):
            return None
        return [call for calls in full for call in calls]

    # The instance's reports.

    def started(self, tickets: list[int]) -> None:
        self._last_start = now = trio.current_time()
        self._dispatcher.tally.executions += 1
        for ticket in tickets:
            call = self._calls[ticket]
            call.started_at = now
            if self._dispatcher.runtime.record is not None:
                call.note(Kind.STARTED)

    def responded(self, ticket: int, response: Response) -> None:
        call = self._calls[ticket]
        if call is self._jammed_by:
            self._jammed_by = None
        self._dispatcher.deliver(call, response)

    def jammed(self, ticket: int) -> None:
        """The model is waiting to send on this job, and does nothing else meanwhile."""
        self._jammed_by = self._calls[ticket]

    def released(self, ticket: int) -> None:
        call = self._calls.pop(ticket)
        del self.tickets[call]
        self._dispatcher.release(call)
        if call is self._jammed_by:
            self._jammed_by = None
        if self._overdue:
            self._overdue.pop(call, None)
            if not self._overdue:
                self._interrupted_at = None
                self._dispatcher.dispatch()

    def finished(self, first_ticket: int, seconds: float | None) -> None:
        """`seconds` is how long the model ran, or None if the whole batch was cancelled first."""
        batch = self.batches.pop(first_ticket)
        if seconds is not None:
            self._short_calls = seconds < SHORT_CALL
            if not self._dispatcher.spec.decoupled:  # A stream's length says little of the next.
                cut_short = all(call.cancelled_at is not None for call in batch)
                self._dispatcher.service_times.observe(seconds, cut_short=cut_short)
        self._dispatcher.dispatch()
