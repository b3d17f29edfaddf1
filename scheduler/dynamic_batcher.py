"""A model that runs on instances: its queue, and which instance gets the next batch.

Requests wait here, where they can still be cancelled or reordered, until an instance has a free
slot. A model without `dynamic_batching` is served the same way, in batches of one.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

import trio

from tercet.scheduler.batching import WaitUntil, plan
from tercet.scheduler.call import Call
from tercet.scheduler.children import leave_children
from tercet.scheduler.custom_metrics import UNREADY, Series, carry_over
from tercet.scheduler.deadlocks import fail_if_deadlocked
from tercet.scheduler.desertion import ask_policy
from tercet.scheduler.errors import Code
from tercet.scheduler.instance import Instance
from tercet.scheduler.instance_state import InstanceState
from tercet.scheduler.messages import Response
from tercet.scheduler.model import Model
from tercet.scheduler.policies import Moment
from tercet.scheduler.queue import RequestQueue, expire, priority_level, timeout_at
from tercet.scheduler.runtime import Runtime
from tercet.scheduler.shedding import Shedder
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.state import WAITING, State
from tercet.scheduler.statistics import Cause, Reason

_MAX_ATTEMPTS = 3  # A request may be what kills its instances.


class DynamicBatcher(Model):
    def __init__(self, spec: ModelSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self.instance_numbers = count()
        self.calls_models = spec.calls_models
        self.limiter = runtime.rate_limiter if spec.rate_limits and not spec.remote else None
        self._instances: list[InstanceState] = []
        self._turns = count(1)
        self._timer = trio.CancelScope()
        self._outage: str | None = None
        self._last_before_outage = 0  # The number of the last request that came in time.
        self._past_series: list[Series] = []
        batching = spec.sequencing.batching if spec.sequencing else spec.batching
        self._preserves_order = batching is not None and batching.preserve_ordering
        # To preserve order: the calls as they were submitted, each with its response if it is held.
        self._in_order: OrderedDict[Call, Response | None] = OrderedDict()
        self._queue = RequestQueue(None if self._preserves_order else runtime.queue_order)
        self.shedder = Shedder(self._queue.calls)
        self._has_policies = batching is not None and batching.has_policies
        # A busy instance is sent work ahead only if the work would gain nothing by waiting.
        self.sends_ahead = spec.instances == 1 and not (
            spec.batching or spec.decoupled or self.limiter
        )
        self._lacks_instance = False  # If so, a dispatch is sure to follow when one comes free.

    @property
    def ready(self) -> bool:
        if any(instance.gauges.get(UNREADY) for instance in self._instances):
            return False
        return self._outage is None and any(not each.draining for each in self._instances)

    @property
    def outage(self) -> str | None:
        """The error that new requests get while no instance can be started."""
        return self._outage

    @property
    def waiting(self) -> int:
        return len(self._queue.calls)

    @property
    def capacity(self) -> int:
        spec = self.spec
        batch = max(1, spec.max_batch_size) if spec.batching else 1
        return batch * spec.instances * spec.concurrency

    @property
    def estimate(self) -> float:
        return self.shedder.estimate

    def may_call(self, other: Model) -> bool:
        return self.calls_models

    # From the queue to an instance.

    def _enqueue(self, call: Call) -> None:
        batching, level, limit = self.spec.batching, 0, 0
        if self._has_policies and batching:
            level = priority_level(call, batching)
            limit = batching.policy(level).max_size
        if self._outage is not None and not self._came_before_outage(call):
            call.fail(self._outage, Code.UNAVAILABLE)
        elif limit and self._queue.waiting_at(level) >= limit:
            message = f"Exceeds maximum queue size ({limit}) of model '{self.spec.name}'"
            call.fail(message, Code.UNAVAILABLE, Reason.REJECTED)
        else:
            call.move(State.QUEUED)
            now, is_first = call.admitted_at, not self._queue.calls
            # A call that has no batch to join, and would not be shed, need not enter the queue.
            may_skip = is_first and not (batching or self.runtime.cancel_policy)
            if may_skip and now < call.deadline and (free := self._free_instance(now)):
                if call.parent is not None and call.deadline != math.inf:
                    self.shedder.watch(call, now)
                self._submit([call], free, now)
            else:
                self._queue.add(call, level)
                if is_first or not self._lacks_instance:
                    self.dispatch()

    async def _run(self, call: Call) -> None:
        if self._has_policies and (timeout := self._queue_timeout(call)) != math.inf:
            with trio.move_on_at(timeout):
                while call.cause is None:
                    await call.wait_for_change()
            self._time_out(call)
        while call.cause is None:
            await call.wait_for_change()

    def _queue_timeout(self, call: Call) -> float:
        return math.inf if self.spec.batching is None else timeout_at(call, self.spec.batching)

    def _time_out(self, call: Call) -> None:
        if call in self._queue.calls and (batching := self.spec.batching):
            level = priority_level(call, batching)
            if batching.policy(level).delay_late:
                self._queue.remove(call)
                self._queue.add(call, level, late=True)
                self.dispatch()
            else:
                expire(call, self.spec)

    def dispatch(self) -> None:
        """Submit batches from the head of the queue while an instance can take them."""
        spec, queue = self.spec, self._queue
        self._lacks_instance = False
        while (waiting := len(queue.calls)) and self._instances:
            now = self.runtime.now()
            if (instance := self._free_instance(now)) is None:
                self._lacks_instance = self.limiter is None
                return
            if spec.batching is None:
                batch: list[Call] | WaitUntil = [next(iter(queue))]
            else:
                batch = plan(queue, now, spec.batching, spec.max_batch_size)
            if isinstance(batch, WaitUntil):
                self._timer.deadline = batch.time
                return
            for call in batch:
                if call.deadline != math.inf or self.runtime.cancel_policy is not None:
                    self._cancel_if_futile(call, now)
            if len(queue.calls) == waiting:  # Otherwise a call was cancelled, so plan again.
                for call in batch:
                    queue.remove(call)
                self._submit(batch, instance, now)

    def dispatch_soon(self) -> None:
        self._timer.cancel()

    async def run_timer(self) -> None:
        """Dispatch whenever a batch's delay ends, or `dispatch_soon` asks."""
        while True:
            with self._timer:
                await trio.sleep_forever()
            self._timer = trio.CancelScope()
            self.dispatch()

    def _free_instance(self, now: float) -> InstanceState | None:
        instances = self._instances
        if len(instances) == 1 and not (only := instances[0]).draining:
            return only if only.can_take(now, self.sends_ahead and not self.calls_models) else None
        free = [each for each in instances if not each.draining and each.can_take(now)]
        if self.limiter is not None and all(each.limiter for each in free):
            return min(free, key=self.limiter.rank, default=None)
        return self.runtime.routing.choose(free) if free else None

    def _cancel_if_futile(self, call: Call, now: float) -> None:
        """Cancel a call that is about to be submitted, if it is no longer worth running."""
        if call.deadline != math.inf:
            self.shedder.watch(call, now)
        if call.deadline <= now:  # The call's own task has not yet woken to its deadline.
            call.miss_deadline()
        elif self.shedder.should_shed(call, now) and not self._is_among_newest(call):
            call.miss_deadline(": shed, since it could not have finished in time")
        elif self.runtime.cancel_policy is not None:
            ask_policy(call.root, Moment.BATCHING)

    def _is_among_newest(self, call: Call) -> bool:
        """The newest batch is never shed, so that a wrong estimate gets corrected."""
        size = self.spec.max_batch_size // call.batch_size if self.spec.batching else 1
        return call in self._queue.newest(max(1, size))

    def _submit(
        self, batch: list[Call], instance: InstanceState, now: float, slots: Sequence[int] = ()
    ) -> None:
        if self._preserves_order:  # A child call is exempt, since its parent may come before it.
            self._in_order.update((call, None) for call in batch if not call.depth)
        instance.turn = next(self._turns)
        instance.submit(batch, now, slots)

    def withdraw(self, call: Call) -> None:
        if call in self._in_order:
            del self._in_order[call]
            self._respond_in_order()
        if call.instance is not None:
            call.instance.cancel(call)
        elif call in self._queue.calls:
            self._queue.remove(call)
            if call.cancelled_at is not None and call.deadline != math.inf:
                self.shedder.watch(call, call.cancelled_at)
            # The next in the queue may be a sibling that is about to be cancelled too.
            self.dispatch_soon()

    # What instances report.

    def deliver(self, call: Call, response: Response) -> None:
        if call not in self._in_order:
            call.respond(response)
        elif call.state is State.STARTED:
            self._in_order[call] = response
            self._respond_in_order()
            if call in self._in_order:
                call.move(State.HELD)

    def _respond_in_order(self) -> None:
        while self._in_order:
            call, response = next(iter(self._in_order.items()))
            if response is None:
                return
            del self._in_order[call]
            call.respond(response)
            if call.instance is None:
                self.work_stopped(call)

    def work_stopped(self, call: Call, *, rescheduled: bool = False) -> None:
        """The instance has let go of the call. If the call is still unanswered, it fails."""
        call.instance = None
        call.notify()
        if call.cause is not None and not call.children:
            return
        held = self._in_order.get(call)
        if call.cause is None and held is None:
            ran = "while running" if call.state is State.STARTED else "and may have started"
            message = f"an instance of model '{self.spec.name}' died {ran} the request"
            call.fail(message, Code.UNAVAILABLE, Reason.BACKEND)
        if call.children:  # As in any nursery, only a failure cancels the children.
            is_done = call.cause is Cause.DONE or (held is not None and held.error is None)
            leave_children(call, None if is_done else Cause.CLIENT_LEFT)

    def batch_finished(self, batch: list[Call]) -> None:
        if self._queue.calls:
            self.dispatch()
        else:
            self.shedder.overloaded = False

    # Instances that come and go.

    @contextmanager
    def attach(self, instance: Instance, index: int | None = None) -> Iterator[InstanceState]:
        """Serve on the instance until the block ends, by when the instance must have stopped.

        What it may have started then fails, and the rest goes back to the head of the queue.
        `index` is its place among the instances that the model's config lists.
        """
        state = InstanceState(self, instance, next(self.instance_numbers))
        self._instances.append(state)
        self._outage = None
        if index is not None and self.limiter is not None:
            state.limiter, state.rate_limit = self.limiter, self.spec.rate_limits[index]
            state.limiter.add(state)
        self.dispatch()
        if state.limiter is not None:  # A waiting child call may need its own caller's resources.
            self.fail_deadlocked_calls()
        try:
            yield state
        finally:
            self._instances.remove(state)
            if not self.spec.remote:  # A worker that comes back brings its totals again.
                self._past_series = carry_over(self._past_series, state.series.values())
            self._recover_work(state)
            self.dispatch()
            if state.limiter is not None:
                state.limiter.remove(state)
            self.fail_deadlocked_calls()

    def _recover_work(self, instance: InstanceState) -> None:
        for call in reversed(instance.job_ids):
            call.instance = None
            if call.cause is None and not instance.may_have_started(call):
                call.move(State.QUEUED)
            elif self._may_retry(call):
                leave_children(call, Cause.CLIENT_LEFT)
                call.attempts += 1
                call.requeue()
            else:
                self.work_stopped(call)
                continue
            self._queue.add(call, priority_level(call, self.spec.batching), first=True)

    def _may_retry(self, call: Call) -> bool:
        has_answered = call.cause or call.responses.has_streamed or call.state is State.HELD
        return self.spec.retry and not has_answered and call.attempts < _MAX_ATTEMPTS

    def refuse_new_requests(self, reason: str) -> None:
        """This lasts until an instance is attached. Earlier requests may still call the model."""
        if self._outage is None:
            self._last_before_outage = self.runtime.admitted
        self._outage = f"model '{self.spec.name}' is not ready: {reason}"

    def report_outage(self, reason: str) -> None:
        """An instance could not be restarted. If no other is left, fail the waiting requests."""
        if not self._instances:
            self.refuse_new_requests(reason)
            for call in [call for call in self.live if call.state in WAITING]:
                call.fail(str(self._outage), Code.UNAVAILABLE)

    def _came_before_outage(self, call: Call) -> bool:
        return bool(self._instances) and call.root.number <= self._last_before_outage

    def _gauges(self) -> dict[tuple[str, str], float]:
        totals: dict[tuple[str, str], float] = defaultdict(int)
        for instance in self._instances:
            for gauge, value in instance.gauges.items():
                totals[gauge] += value
        return dict(totals)

    def _series(self) -> tuple[Series, ...]:
        return (*self._past_series, *(s for each in self._instances for s in each.series.values()))

    # Who waits for whom.

    def fail_deadlocked_calls(self) -> None:
        """Look again after losing an instance, which a waiting child call may have counted on."""
        if self.calls_models or self.limiter:
            for call in [call for call in self.live if call.depth]:
                if call.cause is None:
                    fail_if_deadlocked(call)

    def waits_for(self, call: Call) -> Sequence[Model]:
        has_slot = call.instance is not None and not call.instance.was_sent_ahead(call)
        return (self,) if call.state in WAITING and not has_slot else ()

    def slot_holders(self) -> list[list[Call]]:
        holders = [each.slot_holders() for each in self._instances if not each.draining]
        can_wait = self.calls_models or self.limiter
        if not can_wait or len(self._instances) < self.spec.instances or not all(holders):
            return []
        # A draining instance takes no call but its sequences', and stays until its own have ended.
        if not holders and (
            not self.spec.sequencing or all(each.slot_holders() for each in self._instances)
        ):
            calls = [call for each in self._instances for call in each.job_ids]
            children = [child for call in calls for child in call.children]
            return [children] if children else []
        return [children for slots in holders for children in slots]

    def obstacles(self, call: Call) -> list[Call] | None:
        if call.state in WAITING:
            blocked = [instance.blocked_by() for instance in self._instances]
            if not blocked or not all(blocked):
                return None
            return [stream for streams in blocked for stream in streams or ()]
        if call.full:
            return []
        if self._in_order.get(call) is not None:
            return [next(iter(self._in_order))]
        if call.instance is None:
            return [] if call.children else None
        return call.instance.thread_waits_for() or call.instance.awaited_in_batch(call) or None

    def blockers(self) -> list[Call]:
        blockers = []
        for instance in self._instances:
            calls = instance.blocked_by() or []
            if self.waiting or any(c.cause is None and c not in calls for c in instance.job_ids):
                blockers += calls
        return blockers
