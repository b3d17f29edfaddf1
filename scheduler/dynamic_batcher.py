"""A model that runs on instances: its waiting line, and who gets the next batch.

Work waits here, where it can still be cancelled or reordered, until an instance has a free slot.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

import trio

from tercet.scheduler.batching import WaitUntil, plan
from tercet.scheduler.call import Call
from tercet.scheduler.custom_metrics import UNREADY, Series, carry_over
from tercet.scheduler.deadlocks import Brood, refuse_cycle
from tercet.scheduler.errors import Code
from tercet.scheduler.events import Kind
from tercet.scheduler.instance import Instance
from tercet.scheduler.instance_state import InstanceState
from tercet.scheduler.messages import Response
from tercet.scheduler.model import Model
from tercet.scheduler.policies import Moment
from tercet.scheduler.queue import RequestQueue
from tercet.scheduler.runtime import Runtime
from tercet.scheduler.shedding import Shedder
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.statistics import Cause, Reason

_MIN_GRACE_POLL = 0.01
_MAX_ATTEMPTS = 3  # A request may be what kills its instances.


class DynamicBatcher(Model):
    def __init__(self, spec: ModelSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self.instance_state_numbers = count()
        self.limiter = runtime.rate_limiter if spec.rate_limits and not spec.remote else None
        self.calls_models = spec.calls_models
        self._plain = spec.batching is None and runtime.cancel_policy is None
        self._turn_numbers = count(1)
        self._instance_states: list[InstanceState] = []
        self._instance_state_of: dict[Call, InstanceState] = {}
        self._stopped: dict[Call, trio.Event] = {}  # Calls in the line or on a seat.
        self._outage: str | None = None
        self._door_closed_after = 0  # The number of the last request before the outage.
        self._alarm = trio.CancelScope()
        self._past_series: list[Series] = []
        # With `preserve_ordering`: calls in dispatch order, and the responses that came early.
        batching = spec.sequencing.batching if spec.sequencing else spec.batching
        self._ordered = batching is not None and batching.preserve_ordering
        self._turns: OrderedDict[Call, Response | None] = OrderedDict()
        self._line = RequestQueue(None if self._ordered else runtime.queue_order)
        self.shedder = Shedder(self._line)

    @property
    def ready(self) -> bool:
        if any(instance_state.gauges.get(UNREADY) for instance_state in self._instance_states):
            return False
        return self._outage is None and any(
            not instance_state.draining for instance_state in self._instance_states
        )

    @property
    def waiting(self) -> int:
        return len(self._line)

    @property
    def capacity(self) -> int:
        spec = self.spec
        batch = max(1, spec.max_batch_size) if spec.batching else 1
        return batch * spec.instances * spec.concurrency

    @property
    def estimate(self) -> float:
        return self.shedder.estimate

    @contextmanager
    def attach(self, instance: Instance, index: int | None = None) -> Iterator[InstanceState]:
        """Serve on the instance until the block ends, by when the instance must have stopped.

        What it may have started then fails, and the rest goes back to the head of the line.
        `index` is its place among the instances that the model's config lists.
        """
        instance_state = InstanceState(self, instance, next(self.instance_state_numbers))
        self._instance_states.append(instance_state)
        self._outage = None
        if index is not None and self.limiter is not None:
            instance_state.limiter, instance_state.rate_limit = (
                self.limiter,
                self.spec.rate_limits[index],
            )
            instance_state.limiter.add(instance_state)
        self.dispatch()
        try:
            yield instance_state
        finally:
            self._instance_states.remove(instance_state)
            if not self.spec.remote:  # A worker that comes back brings its totals again.
                self._past_series = carry_over(self._past_series, instance_state.series.values())
            self._vacate(instance_state)
            self.dispatch()
            if instance_state.limiter is not None:
                instance_state.limiter.remove(instance_state)
            self.refuse_cycles()

    def refuse_cycles(self) -> None:
        """An instance has left, and may have been the last that a waiting call could hope for."""
        if self.calls_models or self.limiter:
            for call in [call for call in self._stopped if call.depth]:
                if call.cause is None:
                    refuse_cycle(call)

    def close_door(self, reason: str) -> None:
        """Refuse new requests until an instance is attached. Earlier ones may still call it."""
        if self._outage is None:
            self._door_closed_after = self.runtime.admitted
        self._outage = f"model '{self.spec.name}' is not ready: {reason}"

    def report_outage(self, reason: str) -> None:
        """An instance could not come back. With none left, refuse work instead of holding it."""
        if not self._instance_states:
            self.close_door(reason)
            for call in [call for call in self._stopped if self._turns.get(call) is None]:
                call.fail(str(self._outage), Code.UNAVAILABLE)

    async def keep_time(self) -> None:
        """Dispatch whenever a queue delay ends, or a cancel has changed the head of the line."""
        while True:
            with self._alarm:
                await trio.sleep_forever()
            self._alarm = trio.CancelScope()
            self.dispatch()

    def dispatch(self) -> None:
        spec, line = self.spec, self._line
        while (waiting := len(line)) and self._instance_states:
            now = trio.current_time()
            if (instance_state := self._free_instance_state(now)) is None:
                return
            if spec.batching is None:
                batch = [next(iter(line))]
            elif isinstance(
                planned := plan(line, now, spec.batching, spec.max_batch_size), WaitUntil
            ):
                self._alarm.deadline = planned.time
                return
            else:
                batch = planned
            for call in batch:
                if call.deadline != math.inf or self.runtime.cancel_policy is not None:
                    self._drop_if_futile(call, now)
            if len(line) < waiting:
                continue
            for call in batch:
                line.remove(call)
            self._submit(batch, instance_state, now)

    def dispatch_soon(self) -> None:
        self._alarm.cancel()

    def finish(self, batch: list[Call]) -> None:
        """The batch's slot is free."""
        if not self._line:
            self.shedder.overloaded = False
        self.dispatch()

    def brood_of(self, call: Call) -> Brood:
        """Where the calls that the model makes for this request live."""
        if call.brood is None:
            call.brood = Brood()
            self._stopped[call].set()  # Its task wakes, and opens the nursery.
            self._stopped[call] = trio.Event()
        return call.brood

    def can_owner(self, call: Call) -> bool:
        return call in self._instance_state_of and not (call.scope.cancel_called or call.overdue)

    def may_call(self, other: Model) -> bool:
        return self.calls_models

    def waits_for(self, call: Call) -> Sequence[Model]:
        instance_state = self._instance_state_of.get(call)
        return (
            (self,)
            if call.started_at is None and (not instance_state or instance_state.is_ahead(call))
            else ()
        )

    def slot_holders(self) -> list[list[Call]]:
        holders = [
            instance_state.slot_holders()
            for instance_state in self._instance_states
            if not instance_state.draining
        ]
        can_wait = self.calls_models or self.limiter
        if not can_wait or len(self._instance_states) < self.spec.instances or not all(holders):
            return []
        return [children for slots in holders for children in slots]

    def deliver(self, call: Call, response: Response) -> None:
        if call in self._turns:
            self._turns[call] = response
            self._take_turns()
            if call in self._turns:
                call.note(Kind.HELD)
        else:
            call.respond(response)

    def release(self, call: Call, *, rescheduled: bool = False) -> None:
        """The call's work has stopped."""
        self._instance_state_of.pop(call, None)
        if self._turns.get(call) is None:
            self._stopped.pop(call).set()
            if call.cause is None:
                ran = "while running" if call.started_at is not None else "and may have started"
                message = f"an instance of model '{self.spec.name}' died {ran} the request"
                call.fail(message, Code.UNAVAILABLE, Reason.BACKEND)
        if call.children:  # As in any nursery, only a failure cancels them.
            held = self._turns.get(call)
            is_done = call.cause is Cause.DONE or (held is not None and held.error is None)
            call.leave_children(None if is_done else Cause.CLIENT_LEFT)

    def withdraw(self, call: Call) -> None:
        if call in self._turns:
            del self._turns[call]
            self._take_turns()
        if (instance_state := self._instance_state_of.get(call)) is not None:
            call.note(Kind.TOLD)
            instance_state.instance.cancel(instance_state.job_ids[call])
        elif call in self._stopped:
            if call in self._line:
                self._line.remove(call)
                if call.cancelled_at is not None and call.deadline != math.inf:
                    self.shedder.watch(call, call.cancelled_at)
                # Not `dispatch`: the next in line may be a sibling that is about to be cancelled.
                self._alarm.cancel()
            self._stopped.pop(call).set()

    def credit(self, call: Call, count: int, size: int) -> None:
        if (instance_state := self._instance_state_of.get(call)) is not None:
            instance_state.instance.credit(instance_state.job_ids[call], count, size)

    def obstacles(self, call: Call) -> list[Call] | None:
        if call.started_at is not None:
            if call.full:
                return []
            if self._turns.get(call) is not None:
                return [next(iter(self._turns))]
            if (instance_state := self._instance_state_of.get(call)) is None:
                return [] if call.brood is not None or call.children else None
            return instance_state.frozen_by() or instance_state.awaited_beside(call) or None
        blocked = [instance_state.blocked_by() for instance_state in self._instance_states]
        if not blocked or not all(blocked):
            return None
        return [stream for streams in blocked for stream in streams or ()]

    def blockers(self) -> list[Call]:
        blockers = []
        for instance_state in self._instance_states:
            calls = instance_state.blocked_by() or []
            if self.waiting or any(
                c.cause is None and c not in calls for c in instance_state.job_ids
            ):
                blockers += calls
        return blockers

    def _submit(
        self,
        batch: list[Call],
        instance_state: InstanceState,
        now: float,
        slots: Sequence[int] = (),
    ) -> None:
        for call in batch:
            self._instance_state_of[call] = instance_state
            if self._ordered and not call.depth:  # Its caller's turn may be the earlier.
                self._turns[call] = None
        instance_state.turn = next(self._turn_numbers)
        instance_state.submit(batch, now, slots)

    def _vacate(self, instance_state: InstanceState) -> None:
        for call in reversed(instance_state.job_ids):
            del self._instance_state_of[call]
            if call.cause is None and not instance_state.may_have_started(call):
                call.note(Kind.QUEUED)
            elif self._may_retry(call):
                call.leave_children(Cause.CLIENT_LEFT)
                call.attempts += 1
                call.note(Kind.QUEUED if call.started_at is None else Kind.REQUEUED)
                call.started_at = None
            else:
                self.release(call)
                continue
            self._line.add(call, self._level(call), first=True)

    def _may_retry(self, call: Call) -> bool:
        has_answered = call.cause is not None or call.has_streamed or self._turns.get(call)
        return self.spec.retry and not has_answered and call.attempts < _MAX_ATTEMPTS

    def _gauges(self) -> dict[tuple[str, str], float]:
        totals: dict[tuple[str, str], float] = defaultdict(int)
        for instance_state in self._instance_states:
            for gauge, value in instance_state.gauges.items():
                totals[gauge] += value
        return dict(totals)

    def _series(self) -> tuple[Series, ...]:
        return (
            *self._past_series,
            *(
                s
                for instance_state in self._instance_states
                for s in instance_state.series.values()
            ),
        )

    def _came_in_time(self, call: Call) -> bool:
        return bool(self._instance_states) and call.root.number <= self._door_closed_after

    def _accept(self, call: Call) -> None:
        level = self._level(call)
        limit = self.spec.batching.policy(level).max_size if self.spec.batching else 0
        if self._outage is not None and not self._came_in_time(call):
            call.fail(self._outage, Code.UNAVAILABLE)
        elif limit and self._line.waiting_at(level) >= limit:
            message = f"Exceeds maximum queue size ({limit}) of model '{self.spec.name}'"
            call.fail(message, Code.UNAVAILABLE, Reason.REJECTED)
        else:
            self._stopped[call] = trio.Event()
            if self.runtime.record is not None:
                call.note(Kind.QUEUED)
            # With nothing to wait for and nothing to weigh, it would only pass through the line.
            is_plain = self._plain and call.deadline == math.inf and not self._line
            if (
                is_plain
                and (instance_state := self._free_instance_state(call.admitted_at)) is not None
            ):
                self._submit([call], instance_state, call.admitted_at)
            else:
                self._line.add(call, level)
                self.dispatch()

    async def _run(self, call: Call) -> None:
        try:
            if call.brood is None and (stopped := self._stopped.get(call)) is not None:
                if self.spec.batching is not None or self.spec.sequencing is not None:
                    await self._time_queue(call, stopped)
                await stopped.wait()
        finally:
            if call.brood is not None:
                await self._run_with_children(call, call.brood)

    async def _run_with_children(self, call: Call, brood: Brood) -> None:
        async with brood.open():
            try:
                if (stopped := self._stopped.get(call)) is not None:
                    await stopped.wait()
            finally:
                await self._wind_down(call)

    async def _time_queue(self, call: Call, stopped: trio.Event) -> None:
        assert self.spec.batching is not None
        level = self._level(call)
        policy = self.spec.batching.policy(level)
        with trio.move_on_at(call.admitted_at + call.queue_timeout(policy)):
            await stopped.wait()
        if stopped.is_set() or call not in self._line:
            return
        if policy.delay_late:
            self._line.remove(call)
            self._line.add(call, level, late=True)
            self.dispatch()
        else:
            call.expire(self.spec.name)

    async def _stop(self, call: Call) -> None:
        grace = self.spec.cancel_grace
        period = math.inf if grace is None else max(grace, _MIN_GRACE_POLL)
        while (stopped := self._stopped.get(call)) is not None:
            with trio.move_on_after(period, shield=True):
                await stopped.wait()
            if (
                grace is not None
                and (instance_state := self._instance_state_of.get(call)) is not None
            ):
                instance_state.enforce(call, grace)
        while call.children:  # The tasks of those that it has adopted are in another's nursery.
            with trio.CancelScope(shield=True):
                await next(iter(call.children)).wait_until_released()

    def _drop_if_futile(self, call: Call, now: float) -> None:
        """Cancel a call that is about to be submitted, if it is no longer worth running."""
        if call.deadline != math.inf:
            self.shedder.watch(call, now)
        if call.deadline <= now:  # The deadline's own task has not had its turn yet.
            call.miss_deadline()
        elif (
            call.deadline != math.inf
            and self.shedder.should_shed(call, now)
            # The newest go regardless, as the probe that heals a wrong estimate.
            and call not in self._line.newest(self._room(call))
        ):
            call.miss_deadline(": shed, since it could not have finished in time")
        elif self.runtime.cancel_policy is not None:
            call.root.reconsider(Moment.BATCHING)

    def _room(self, call: Call) -> int:
        return max(1, self.spec.max_batch_size // call.batch_size) if self.spec.batching else 1

    def _free_instance_state(self, now: float) -> InstanceState | None:
        if len(self._instance_states) == 1 and not self._instance_states[0].draining:
            # Work goes ahead only where no batch, priority or other instance could have had it.
            spec = self.spec
            ahead = spec.batching is None and spec.instances == 1 and not spec.decoupled
            ahead = ahead and not (self.calls_models or self.limiter)
            return (
                self._instance_states[0]
                if self._instance_states[0].can_take(now, ahead=ahead)
                else None
            )
        free = [s for s in self._instance_states if not s.draining and s.can_take(now, ahead=False)]
        if self.limiter is not None and all(instance_state.limiter for instance_state in free):
            return min(free, key=self.limiter.rank, default=None)
        return self.runtime.routing.choose(free) if free else None

    def _level(self, call: Call) -> int:
        if self.spec.batching is None:
            return 0
        return self.spec.batching.level(call.priority)

    def _take_turns(self) -> None:
        while self._turns:
            call, response = next(iter(self._turns.items()))
            if response is None:
                return
            del self._turns[call]
            call.respond(response)
            if call not in self._instance_state_of:
                self.release(call)
