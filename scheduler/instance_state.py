"""The scheduler's record of one instance: what it is running, and whether it can take more."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from operator import attrgetter
from typing import TYPE_CHECKING

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.custom_metrics import Key, Series, keep
from tercet.scheduler.events import Kind
from tercet.scheduler.instance import Instance
from tercet.scheduler.messages import Job, Response
from tercet.scheduler.spec import RateLimit
from tercet.scheduler.state import WAITING, State
from tercet.scheduler.tensors import LARGE

if TYPE_CHECKING:
    from tercet.scheduler.dynamic_batcher import DynamicBatcher
    from tercet.scheduler.rate_limiter import RateLimiter

# A model whose calls are this short is sent work ahead, so that it never waits for the server.
SHORT_CALL = 0.001
MAX_AHEAD = 32
_MAX_LARGE_AHEAD = 2  # What is sent ahead cannot be paused when responses fill the memory budget.
# An interrupted model has at least this long to unwind before its process is replaced.
MIN_UNWIND = 0.25
_batch_size, _cancelled_at = attrgetter("batch_size"), attrgetter("cancelled_at")


class InstanceState:
    def __init__(self, batcher: DynamicBatcher, instance: Instance, number: int) -> None:
        self.batcher = batcher
        self.instance = instance
        self.number = number
        self.job_ids: dict[Call, int] = {}  # The calls that are submitted and not yet released.
        self.batches: dict[int, list[Call]] = {}  # The unfinished ones, by their first job's id.
        self.turn = 0  # This is higher for an instance that was chosen more recently.
        self.sequences = 0
        self.gauges: dict[tuple[str, str], float] = {}
        self.series: dict[Key, Series] = {}
        self.draining = False
        self.cut_off = False  # Its last reports may have been lost on their way.
        self.limiter: RateLimiter | None = None
        self.rate_limit = RateLimit()
        self._calls: dict[int, Call] = {}
        self._last_job_id = 0
        self._drained = trio.Event()
        self._awaited_child: Call | None = None  # Its only thread waits for this child call.
        self._blocked_stream: Call | None = None  # Its only thread waits to send on this stream.
        self._short_calls = False
        self._most_ahead = MAX_AHEAD
        self._last_start = 0.0
        self._overdue: dict[Call, None] = {}  # Cancelled calls whose grace period has ended.
        self._interrupted_at: float | None = None
        self._terminated = False

    @property
    def load(self) -> int:
        return len(self.job_ids) + self.sequences

    @property
    def idle(self) -> bool:
        return not (self.job_ids or self.batches or self.sequences)

    @property
    def usable(self) -> bool:
        return not (self._overdue or self._terminated or self.draining)

    def can_take(self, now: float, ahead: bool = False) -> bool:
        if self._overdue or self._terminated or self._awaited_child or self.batcher.pauses:
            return False
        if len(self.batches) < (slots := self.instance.concurrency):
            return self.limiter is None or self.limiter.allows(self)
        is_quick = self._short_calls and now - self._last_start < 10 * SHORT_CALL
        return ahead and is_quick and slots == 1 and len(self.batches) <= self._most_ahead

    async def wait_for_space(self) -> None:
        """Return when the server has space for a large response of this instance."""
        for wait_for_space in list(self.batcher.pauses):
            await wait_for_space()

    def may_have_started(self, call: Call) -> bool:
        return call.state not in WAITING or self.cut_off

    def owners(self, job_ids: list[int], *, cleanup: bool = False) -> list[Call]:
        """Return the requests among these jobs for which the model may still make a child call."""
        calls = [self._calls[job_id] for job_id in job_ids if job_id in self._calls]
        if cleanup:
            return calls
        for call in calls:
            if call.cause is None and call.overdue:  # Or the refusal could become its answer.
                call.miss_deadline()
        present = [call for call in calls if call.wants_work]
        return [call for call in present if call.cause is None] or present

    # What the scheduler sends to the instance.

    def submit(self, batch: list[Call], now: float, slots: Sequence[int] = ()) -> None:
        jobs, first = [], self._last_job_id + 1
        for call in batch:
            self._last_job_id = self.job_ids[call] = job_id = self._last_job_id + 1
            self._calls[job_id] = call
            call.instance = self
            call.move(State.SUBMITTED, self.number, first)
            credit, credit_bytes = call.responses.window.credit
            slot = slots[job_id - first] if slots else None
            jobs.append(Job(job_id, call.request, credit, credit_bytes, call.deadline - now, slot))
        self.batches[first] = batch
        if self.limiter is not None:
            self.limiter.take(self, first, batch)
        self.instance.submit(jobs)

    def cancel(self, call: Call) -> None:
        call.record(Kind.TOLD)
        self.instance.cancel(self.job_ids[call])

    def credit(self, call: Call, count: int, size: int) -> None:
        self.instance.credit(self.job_ids[call], count, size)

    def enforce(self, call: Call, grace: float) -> None:
        """Interrupt, and later kill, a call that ignores its cancel, if that hurts no other."""
        now = trio.current_time()
        self._overdue[call] = None
        for other in self.job_ids:
            is_wanted = other.cause is None or (other.cancelled_at or 0) + grace > now
            if is_wanted and other.state not in WAITING:
                return
        if self._interrupted_at is None:
            self._interrupted_at = now
            call.record(Kind.INTERRUPTED)
            self.instance.interrupt()
            return
        delay = max(grace, MIN_UNWIND)
        if self.sequences and (sequencing := self.batcher.spec.sequencing):
            delay = max(delay, sequencing.idle)  # By then each of its sequences has timed out.
        if now >= self._interrupted_at + delay and not self._terminated:
            self._terminated = True
            call.record(Kind.KILLED)
            self.instance.terminate()

    def drain(self) -> trio.Event:
        """Send it nothing more but its sequences' requests. The event is set when it is idle."""
        self.draining = True
        self.batcher.fail_deadlocked_calls()
        self.check_drained()
        return self._drained

    def check_drained(self) -> None:
        if self.draining and self.idle:
            self._drained.set()

    # The instance's reports.

    def started(self, job_ids: list[int]) -> None:
        self._last_start = now = self.batcher.runtime.now()
        self.batcher.counters.executions += 1
        for job_id in job_ids:
            self._calls[job_id].start(now)

    def responded(self, job_id: int, response: Response) -> None:
        call = self._calls[job_id]
        if call is self._blocked_stream:
            self._blocked_stream = None
        if self.batcher.sends_ahead:
            self._most_ahead = MAX_AHEAD if response.size < LARGE else _MAX_LARGE_AHEAD
        self.batcher.deliver(call, response)

    def send_blocked(self, job_id: int) -> None:
        """The model is waiting for credit on this job, and does nothing else meanwhile."""
        self._blocked_stream = self._calls[job_id]

    def block_on(self, child: Call | None) -> None:
        """The instance's only thread waits for this call's first response, or no longer does."""
        self._awaited_child = child
        if child is None:
            self.batcher.dispatch()

    def released(self, job_id: int, rescheduled: bool = False) -> None:
        call = self._calls.pop(job_id)
        del self.job_ids[call]
        self.batcher.work_stopped(call, rescheduled=rescheduled)
        if self.draining:
            self.check_drained()
        if call is self._blocked_stream:
            self._blocked_stream = None
        if self._overdue:
            self._overdue.pop(call, None)
            if not self._overdue:
                self._interrupted_at = None
                self.batcher.dispatch()

    def finished(self, first_job_id: int, seconds: float | None) -> None:
        """`seconds` is how long the model ran, or None if the whole batch was cancelled first."""
        batch = self.batches.pop(first_job_id)
        if seconds is not None:
            self._short_calls = seconds < SHORT_CALL
            self.batcher.counters.observe_batch(sum(map(_batch_size, batch)), seconds)
            if not self.batcher.spec.decoupled:  # A stream's length says little of the next.
                self.batcher.shedder.observe(
                    seconds, cut_short=None not in map(_cancelled_at, batch)
                )
        self.batcher.batch_finished(batch)
        if self.limiter is not None:  # If it has more work, it now competes with those that wait.
            self.limiter.give_back(self, first_job_id)
        if self.draining:
            self.check_drained()

    def measured(self, name: str, description: str, value: float) -> None:
        self.gauges[name, description] = value

    def recorded(self, series: Series) -> None:
        keep(self.series, series)

    # What it is waiting for.

    def thread_waits_for(self) -> list[Call] | None:
        """The stream or the child call that the instance's only thread waits for, if any."""
        if self._awaited_child is not None:
            return [self._awaited_child]
        stream = self._blocked_stream
        return [stream] if stream is not None and stream.full else None

    def blocked_by(self) -> list[Call] | None:
        """The calls that keep it from starting anything, or None if a slot will come free."""
        if calls := self.thread_waits_for():
            return calls
        waits = [[c for c in batch if c.full] + _awaited(batch) for batch in self._in_the_way()]
        return [call for calls in waits for call in calls] if waits and all(waits) else None

    def awaited_in_batch(self, call: Call) -> list[Call]:
        """The child calls that the model is waiting for, in this request's batch."""
        return _awaited(next((batch for batch in self.batches.values() if call in batch), [call]))

    def slot_holders(self) -> list[list[Call]]:
        """For each slot, the child calls that were made there. It is empty if a slot is free."""
        if self._awaited_child is not None:
            return [[self._awaited_child]]
        return [[c for call in batch for c in call.children] for batch in self._in_the_way()]

    def was_sent_ahead(self, call: Call) -> bool:
        waiting = islice(self.batches.values(), self.instance.concurrency, None)
        return any(call in batch for batch in waiting)

    def _in_the_way(self) -> list[list[Call]]:
        """The batches of which one must finish before the instance can start another."""
        if len(self.batches) >= (slots := self.instance.concurrency):
            return list(islice(self.batches.values(), slots))
        return [] if self.limiter is None else self.limiter.holders(self)


def _awaited(batch: list[Call]) -> list[Call]:
    return [child for call in batch for child in call.children if child.responses.awaited]
