"""A model that runs on instances: its waiting line, and who gets the next batch.

Work waits here, where it can still be cancelled or reordered, until an instance has a free slot.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import trio

from tercet.scheduler.batching import WaitUntil, plan
from tercet.scheduler.call import Call
from tercet.scheduler.errors import Code
from tercet.scheduler.events import Kind
from tercet.scheduler.instance import Instance
from tercet.scheduler.line import Line
from tercet.scheduler.messages import Response
from tercet.scheduler.model import Model
from tercet.scheduler.policies import Moment
from tercet.scheduler.runtime import Runtime
from tercet.scheduler.seat import Seat
from tercet.scheduler.shedding import ServiceTimes
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.statistics import Cause, Reason

_MIN_GRACE_POLL = 0.01


class Dispatcher(Model):
    def __init__(self, spec: ModelSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self.service_times = ServiceTimes()
        self._seat_numbers = count()
        self._seats: list[Seat] = []
        self._seat_of: dict[Call, Seat] = {}
        self._stopped: dict[Call, trio.Event] = {}  # Calls in the line or on a seat.
        self._outage: str | None = None
        self._alarm = trio.CancelScope()
        # With `preserve_ordering`: calls in dispatch order, and the responses that came early.
        self._ordered = spec.batching is not None and spec.batching.preserve_ordering
        self._turns: OrderedDict[Call, Response | None] = OrderedDict()
        self._line = Line(None if self._ordered else runtime.queue_order)

    @property
    def ready(self) -> bool:
        return bool(self._seats)

    @property
    def capacity(self) -> int:
        spec = self.spec
        batch = max(1, spec.max_batch_size) if spec.batching else 1
        return batch * spec.instances * spec.concurrency

    @property
    def estimate(self) -> float:
        return self.service_times.estimate

    @contextmanager
    def attach(self, instance: Instance) -> Iterator[Seat]:
        """Serve on the instance until the block ends, by when the instance must have stopped.

        What it had started then fails, and the rest goes back to the head of the line.
        """
        seat = Seat(self, instance, next(self._seat_numbers))
        self._seats.append(seat)
        self._outage = None
        self.dispatch()
        try:
            yield seat
        finally:
            self._seats.remove(seat)
            for call in reversed(seat.tickets):
                del self._seat_of[call]
                if call.cause is None and call.started_at is None:
                    self._line.add(call, self._level(call), first=True)
                    call.note(Kind.QUEUED)
                else:
                    self.release(call)
            self.dispatch()

    def report_outage(self, reason: str) -> None:
        """An instance could not come back. With none left, refuse work instead of holding it."""
        if not self._seats:
            self._outage = f"model '{self.spec.name}' is not ready: {reason}"
            for call in list(self._line):
                call.fail(self._outage, Code.UNAVAILABLE)

    async def keep_time(self) -> None:
        """Dispatch whenever a queue delay ends, or a cancel has changed the head of the line."""
        while True:
            with self._alarm:
                await trio.sleep_forever()
            self._alarm = trio.CancelScope()
            self.dispatch()

    def dispatch(self) -> None:
        spec, line = self.spec, self._line
        while (waiting := len(line)) and self._seats:
            now = trio.current_time()
            if (seat := self._free_seat(now)) is None:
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
                self._seat_of[call] = seat
                if self._ordered:
                    self._turns[call] = None
            seat.submit(batch)

    def deliver(self, call: Call, response: Response) -> None:
        if call in self._turns:
            self._turns[call] = response
            self._take_turns()
            if call in self._turns:
                call.note(Kind.HELD)
        else:
            call.respond(response)

    def release(self, call: Call) -> None:
        """The call's work has stopped."""
        self._seat_of.pop(call, None)
        if self._turns.get(call) is None:
            self._stopped.pop(call).set()
            if call.cause is None:
                message = f"an instance of model '{self.spec.name}' died while running the request"
                call.fail(message, Code.UNAVAILABLE, Reason.BACKEND)

    def withdraw(self, call: Call) -> None:
        if call in self._turns:
            del self._turns[call]
            self._take_turns()
        if (seat := self._seat_of.get(call)) is not None:
            call.note(Kind.TOLD)
            seat.instance.cancel(seat.tickets[call])
        elif call in self._stopped:
            if call in self._line:
                self._line.remove(call)
                # Not `dispatch`: the next in line may be a sibling that is about to be cancelled.
                self._alarm.cancel()
            self._stopped.pop(call).set()

    def credit(self, call: Call, count: int, size: int) -> None:
        if (seat := self._seat_of.get(call)) is not None:
            seat.instance.credit(seat.tickets[call], count, size)

    def obstacles(self, call: Call) -> list[Call] | None:
        if call.started_at is not None:
            seat = self._seat_of.get(call)
            return [] if call.full else seat.frozen_by() if seat else None
        blocked = [seat.blocked_by() for seat in self._seats]
        if not blocked or not all(blocked):
            return None
        return [stream for streams in blocked for stream in streams or ()]

    def _accept(self, call: Call) -> None:
        level = self._level(call)
        limit = self.spec.batching.policy(level).max_size if self.spec.batching else 0
        if self._outage is not None:
            call.fail(self._outage, Code.UNAVAILABLE)
        elif limit and self._line.waiting_at(level) >= limit:
            message = f"Exceeds maximum queue size ({limit}) of model '{self.spec.name}'"
            call.fail(message, Code.UNAVAILABLE, Reason.REJECTED)
        else:
            self._stopped[call] = trio.Event()
            self._line.add(call, level)
            if self.runtime.record is not None:
                call.note(Kind.QUEUED)
            self.dispatch()

    async def _run(self, call: Call) -> None:
        if (stopped := self._stopped.get(call)) is None:
            return
        if self.spec.batching is not None:
            await self._time_queue(call, stopped)
        await stopped.wait()

    async def _time_queue(self, call: Call, stopped: trio.Event) -> None:
        assert self.spec.batching is not None
        level = self._level(call)
        policy = self.spec.batching.policy(level)
        with trio.move_on_at(call.admitted_at + call.queue_timeout(policy)):
            await stopped.wait()
        if call not in self._line:
            return
        if policy.delay_late:
            self._line.remove(call)
            self._line.add(call, level, late=True)
            self.dispatch()
        else:
            call.expire()

    async def _stop(self, call: Call) -> None:
        grace = self.spec.cancel_grace
        period = math.inf if grace is None else max(grace, _MIN_GRACE_POLL)
        while (stopped := self._stopped.get(call)) is not None:
            with trio.move_on_after(period, shield=True):
                await stopped.wait()
            if grace is not None and (seat := self._seat_of.get(call)) is not None:
                seat.enforce(call, grace)

    def _drop_if_futile(self, call: Call, now: float) -> None:
        """Cancel a call that is about to be submitted, if it is no longer worth running."""
        if call.deadline <= now:  # The deadline's own task has not had its turn yet.
            call.root.cancel(Cause.DEADLINE)
        elif (
            call.deadline != math.inf
            and self.service_times.is_hopeless(call, now)
            # The newest go regardless, as the probe that heals a wrong estimate.
            and call not in self._line.newest(self._room(call))
        ):
            call.root.cancel(Cause.DEADLINE, ": shed, since it could not have finished in time")
        elif self.runtime.cancel_policy is not None:
            call.root.reconsider(Moment.BATCHING)

    def _room(self, call: Call) -> int:
        return max(1, self.spec.max_batch_size // call.batch_size) if self.spec.batching else 1

    def _free_seat(self, now: float) -> Seat | None:
        if len(self._seats) == 1:
            # Work goes ahead only where no batch, priority or other instance could have had it.
            spec = self.spec
            ahead = spec.batching is None and spec.instances == 1 and not spec.decoupled
            return self._seats[0] if self._seats[0].can_take(now, ahead=ahead) else None
        free = [seat for seat in self._seats if seat.can_take(now, ahead=False)]
        return min(free, key=lambda seat: len(seat.tickets), default=None)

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
            if call not in self._seat_of:
                self.release(call)
