"""The scheduler's record of one instance: what it holds, and whether it can take more."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count, islice
from typing import TYPE_CHECKING

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.custom_metrics import Key, Series, keep
from tercet.scheduler.events import Kind
from tercet.scheduler.instance import Instance
from tercet.scheduler.messages import Job, Response
from tercet.scheduler.spec import RateLimit
from tercet.scheduler.tensors import LARGE

if TYPE_CHECKING:
    from tercet.scheduler.dynamic_batcher import DynamicBatcher
    from tercet.scheduler.rate_limiter import RateLimiter

# A model whose calls are this short is sent work ahead, so that it never waits for the server.
SHORT_CALL = 0.001
MAX_AHEAD = 32
# An interrupted model has at least this long to unwind before its process is replaced.
MIN_UNWIND = 0.25


class InstanceState:
    def __init__(self, dispatcher: DynamicBatcher, instance: Instance, number: int) -> None:
        self.number = number
        self.instance = instance
        self.job_ids: dict[Call, int] = {}  # Submitted and not yet released.
        self.batches: dict[int, list[Call]] = {}  # Not yet finished, by their first ticket.
        self.turn = 0
        self.sequences = 0
        self.gauges: dict[tuple[str, str], float] = {}
        self.series: dict[Key, Series] = {}
        self.draining = False
        self.cut_off = False  # Its last reports may have been lost on their way.
        self.limiter: RateLimiter | None = None
        self.rate_limit = RateLimit()
        self._drained = trio.Event()
        self._blocking_call: Call | None = None
        self.dispatcher = dispatcher
        self._calls: dict[int, Call] = {}
        self._next_job_id = count(1)
        self._short_calls = False
        self._large_responses = False  # Work sent ahead could not be paused.
        self._last_start = 0.0
        self._overdue: dict[Call, None] = {}
        self._interrupted_at: float | None = None
        self._terminated = False
        self._send_blocked_by: Call | None = None

    @property
    def load(self) -> int:
        return len(self.job_ids) + self.sequences

    @property
    def idle(self) -> bool:
        return not (self.job_ids or self.batches or self.sequences)

    @property
    def usable(self) -> bool:
        return not (self._overdue or self._terminated or self.draining)

    def drain(self) -> trio.Event:
        """Give it nothing more, but for its sequences' requests. The event says when it is idle."""
        self.draining = True
        self.dispatcher.refuse_cycles()
        self.check_drained()
        return self._drained

    def check_drained(self) -> None:
        if self.draining and self.idle:
            self._drained.set()

    def can_take(self, now: float, *, ahead: bool) -> bool:
        if self._overdue or self._terminated or self._blocking_call or self.dispatcher.pauses:
            return False
        slots = self.instance.concurrency
        if ahead and slots == 1 and self._short_calls and now - self._last_start < 10 * SHORT_CALL:
            slots += MAX_AHEAD
        return len(self.batches) < slots and (self.limiter is None or self.limiter.allows(self))

    def may_have_started(self, call: Call) -> bool:
        return call.started_at is not None or self.cut_off

    def submit(self, batch: list[Call], now: float, slots: Sequence[int] = ()) -> None:
        jobs = []
        for call in batch:
            job_id = self.job_ids[call] = next(self._next_job_id)
            self._calls[job_id] = call
            jobs.append(Job(job_id, call.request, call.room, call.room_bytes, call.deadline - now))
        if slots:
            for job, slot in zip(jobs, slots, strict=True):
                job.slot = slot
        self.batches[jobs[0].job_id] = batch
        if self.limiter is not None:
            self.limiter.take(self, jobs[0].job_id, batch)
        if self.dispatcher.runtime.record is not None:
            for call in batch:
                call.note(Kind.SUBMITTED, instance=self.number, batch=jobs[0].job_id)
        self.instance.submit(jobs)

    def enforce(self, call: Call, grace: float) -> None:
        """Take the next step against a call that has outstayed its grace, if it hurts no other."""
        now = trio.current_time()
        self._overdue[call] = None
        for other in self.job_ids:
            if other.started_at is not None and (
                other.cause is None or (other.cancelled_at or 0) + grace > now
            ):
                return
        if self._interrupted_at is None:
            self._interrupted_at = now
            call.note(Kind.INTERRUPTED)
            self.instance.interrupt()
            return
        patience = max(grace, MIN_UNWIND)
        if self.sequences and (sequencing := self.dispatcher.spec.sequencing):
            patience = max(patience, sequencing.idle)  # By when each of them has timed out.
        if now >= self._interrupted_at + patience and not self._terminated:
            self._terminated = True
            call.note(Kind.KILLED)
            self.instance.terminate()

    def frozen_by(self) -> list[Call] | None:
        """The stream or the call that the instance's only thread waits for, if there is one."""
        if self._blocking_call is not None:
            return [self._blocking_call]
        jam = self._send_blocked_by
        return [jam] if jam is not None and jam.full else None

    def blocked_by(self) -> list[Call] | None:
        """The calls that keep it from starting anything, or None if a slot will come free."""
        if frozen := self.frozen_by():
            return frozen
        waits = [[c for c in batch if c.full] + _awaited(batch) for batch in self._in_the_way()]
        if not waits or not all(waits):
            return None
        return [call for calls in waits for call in calls]

    def awaited_beside(self, call: Call) -> list[Call]:
        """The calls that the model is waiting for, in this request's batch."""
        return _awaited(next((batch for batch in self.batches.values() if call in batch), [call]))

    def slot_holders(self) -> list[list[Call]]:
        """For each slot, the calls that its model has made there. Empty if a slot is free."""
        if self._blocking_call is not None:
            return [[self._blocking_call]]
        return [[c for call in batch for c in call.children] for batch in self._in_the_way()]

    def _in_the_way(self) -> list[list[Call]]:
        """The batches of which one must finish before it can start another."""
        if len(self.batches) >= (slots := self.instance.concurrency):
            return list(islice(self.batches.values(), slots))
        return [] if self.limiter is None else self.limiter.holders(self)

    def is_ahead(self, call: Call) -> bool:
        """Whether the call was sent ahead, and so waits for a slot here."""
        return any(
            call in b for b in islice(self.batches.values(), self.instance.concurrency, None)
        )

    def owners(self, job_ids: list[int], *, cleanup: bool = False) -> list[Call]:
        """The requests with these tickets that still want their work. For a clean-up, all do."""
        calls = [self._calls[job_id] for job_id in job_ids if job_id in self._calls]
        if cleanup:
            return calls
        for call in calls:
            if call.cause is None and call.overdue:  # Or the refusal could become its answer.
                call.miss_deadline()
        present = [call for call in calls if self.dispatcher.can_owner(call)]
        return [call for call in present if call.cause is None] or present

    def block_on(self, child: Call | None) -> None:
        """The instance's only thread waits for this call's first response, or no longer does."""
        self._blocking_call = child
        if child is None:
            self.dispatcher.dispatch()

    # The instance's reports.

    def measured(self, name: str, description: str, value: float) -> None:
        self.gauges[name, description] = value

    def recorded(self, series: Series) -> None:
        keep(self.series, series)

    def started(self, job_ids: list[int]) -> None:
        self._last_start = now = self.dispatcher.runtime.now()
        self.dispatcher.counters.executions += 1
        for job_id in job_ids:
            call = self._calls[job_id]
            call.started_at = now
            if self.dispatcher.runtime.record is not None:
                call.note(Kind.STARTED)

    def responded(self, job_id: int, response: Response) -> None:
        call = self._calls[job_id]
        if call is self._send_blocked_by:
            self._send_blocked_by = None
        self._large_responses = response.size >= LARGE
        self.dispatcher.deliver(call, response)

    def send_blocked(self, job_id: int) -> None:
        """The model is waiting to send on this job, and does nothing else meanwhile."""
        self._send_blocked_by = self._calls[job_id]

    def released(self, job_id: int, *, rescheduled: bool = False) -> None:
        call = self._calls.pop(job_id)
        del self.job_ids[call]
        self.dispatcher.release(call, rescheduled=rescheduled)
        if self.draining:
            self.check_drained()
        if call is self._send_blocked_by:
            self._send_blocked_by = None
        if self._overdue:
            self._overdue.pop(call, None)
            if not self._overdue:
                self._interrupted_at = None
                self.dispatcher.dispatch()

    def finished(self, first_job_id: int, seconds: float | None) -> None:
        """`seconds` is how long the model ran, or None if the whole batch was cancelled first."""
        batch = self.batches.pop(first_job_id)
        if seconds is not None:
            self._short_calls = seconds < SHORT_CALL and not self._large_responses
            size, cut_short = 0, True
            for call in batch:
                size += call.batch_size
                cut_short &= call.cancelled_at is not None
            self.dispatcher.counters.observe_batch(size, seconds)
            if not self.dispatcher.spec.decoupled:  # A stream's length says little of the next.
                self.dispatcher.shedder.observe(seconds, cut_short=cut_short)
        self.dispatcher.finish(batch)
        if self.limiter is not None:  # By now it has joined those that wait, if it has more work.
            self.limiter.give_back(self, first_job_id)
        if self.draining:
            self.check_drained()


def _awaited(batch: list[Call]) -> list[Call]:
    return [child for call in batch for child in call.children if child.awaited]
