"""A model whose requests come in sequences: each keeps one slot of one instance, and its order.

A sequence has one request on its instance at a time. It ends with its last request, or when it has
been idle too long, or when one of its requests is cancelled, or with its instance. After any of the
last three its next request is refused, with the reason: it never goes on with empty state.

Models keep their state by id, so a sequence waits until any earlier one with its id has gone.
"""

import math
from collections import OrderedDict, deque
from itertools import count, takewhile

import msgspec
import trio

from tercet.scheduler.batching import WaitUntil, plan, plan_rows
from tercet.scheduler.call import Call
from tercet.scheduler.deadlocks import refuse_own_turn
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.events import Kind
from tercet.scheduler.instance_state import InstanceState
from tercet.scheduler.messages import Request, Response, SequenceId
from tercet.scheduler.policies import Moment
from tercet.scheduler.runtime import Runtime
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.statistics import Cause, Reason
from tercet.scheduler.tensors import Tensor
from tercet.scheduler.validation import sequence_flags

_REMEMBERED = 1024  # Sequences that ended early, so that a late request can be told why.
_OPEN = ("tercet_sequences_open", "Sequences that hold a slot or wait for one")
# What the model is told, and what a late request is.
_ENDINGS = {
    "timeout": "it was idle for longer than max_sequence_idle_microseconds",
    "cancelled": "one of its requests was cancelled",
    "unloaded": "its model was unloaded",
    "lost": "its instance died, and its state was lost",
}


class _Sequence:
    instance_state: InstanceState | None = None
    slot = 0
    running: Call | None = None  # Submitted, and the next request may not go yet.
    in_batch = False  # The batch of `running` has not finished.
    begun = False  # The model may have seen it.
    ending: str | None = None  # Why it ends early, once its queue is empty.

    def __init__(self, sequence_id: SequenceId) -> None:
        self.id = sequence_id
        self.queue: deque[Call] = deque()
        self.states: dict[str, Tensor] = {}

    @property
    def waits(self) -> bool:
        """Whether it has yet to get a slot."""
        return self.instance_state is None and not self.begun


class SequenceBatcher(DynamicBatcher):
    def __init__(self, spec: ModelSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        assert spec.sequencing is not None
        self._rules = spec.sequencing
        self._ids = count(1 << 30)  # For iterative requests that bring none.
        self._open: dict[SequenceId, _Sequence] = {}  # Those that take more requests.
        # All that have not gone, oldest first. Only the first has a slot or is in the backlog.
        self._namesakes: dict[SequenceId, OrderedDict[_Sequence, None]] = {}
        self._backlog: OrderedDict[_Sequence, None] = OrderedDict()
        self._slots: dict[InstanceState, dict[int, _Sequence]] = {}
        self._idle: OrderedDict[_Sequence, float] = OrderedDict()  # With when each times out.
        self._ended: OrderedDict[SequenceId, str] = OrderedDict()
        # Each call's sequence, and its request as it came: the model gets more inputs and outputs.
        self._members: dict[Call, tuple[_Sequence, Request]] = {}
        self._one_ended = trio.Event()
        self._draining = False  # It is retired, and only its sequences keep it.

    @property
    def capacity(self) -> int:
        return self._rules.slots * self.spec.instances

    @property
    def waiting(self) -> int:
        return len(self._stopped) - len(self._instance_state_of)

    def home_of(self, request: Request) -> "SequenceBatcher":
        sequence = request.parameters.get("sequence_id")
        if request.parameters.get("sequence_start") or sequence in self._open:
            return self
        for old in self._forerunners():
            if sequence in old._open and old.spec.inputs == self.spec.inputs:
                return old
        return self

    def is_open(self, sequence: SequenceId) -> bool:
        return sequence in self._open

    def end_sequence(self, sequence: SequenceId) -> None:
        if sequence in self._open:
            self._close(self._open[sequence], "cancelled")

    def end_all(self) -> None:
        # An older one that still has callers does this for itself, once they have finished.
        for model in (self, *(old for old in self._forerunners() if old._draining)):
            for sequence in list(model._open.values()):
                model._close(sequence, "unloaded")

    async def wait_until_idle(self) -> None:
        self._draining = True
        while self.live or any(self._slots.values()):
            await super().wait_until_idle()
            if any(self._slots.values()):
                self._one_ended = trio.Event()
                await self._one_ended.wait()

    def dispatch(self) -> None:
        now = trio.current_time()
        while self._idle and next(iter(self._idle.values())) <= now:
            self._close(self._idle.popitem(last=False)[0], "timeout", wake=False)
        alarm = next(iter(self._idle.values()), math.inf)
        while self._backlog and (instance_state := self._instance_state_with_room()) is not None:
            self._place(self._backlog.popitem(last=False)[0], instance_state)
        for instance_state, slots in self._slots.items():
            alarm = min(alarm, self._feed(instance_state, slots, now))
        self._alarm.deadline = alarm

    def deliver(self, call: Call, response: Response) -> None:
        sequence, request = self._members[call]
        if self._rules.states and response.outputs:
            for tensor in response.outputs:
                if (first := self._rules.states.get(tensor.name)) is not None:
                    sequence.states[tensor.name] = tensor.viewed(first.name, tensor.shape)
            response.outputs = [t for t in response.outputs if t.name in request.outputs]
        super().deliver(call, response)

    def finish(self, batch: list[Call]) -> None:
        for slots in self._slots.values():
            for sequence in [s for s in slots.values() if s.running in batch]:
                sequence.in_batch = False
                self._advance(sequence)
        self.dispatch()

    def release(self, call: Call, *, rescheduled: bool = False) -> None:
        sequence, request = self._members[call]
        if rescheduled and call.cause is None and self._rules.iterative:
            del self._instance_state_of[call]
            parameters = request.parameters | {"sequence_start": False, "sequence_end": False}
            self._members[call] = sequence, msgspec.structs.replace(request, parameters=parameters)
            call.started_at = None
            call.note(Kind.REQUEUED)
            sequence.queue.appendleft(call)
            sequence.begun = True
        elif self._turns.get(call) is not None:  # It is released again when its turn comes.
            super().release(call)
        else:
            del self._members[call]
            if call.cause is None:  # Its instance has died, and `withdraw` will not know it.
                self._close(sequence, "lost")
            super().release(call)
            if self._rules.iterative and self._open.get(sequence.id) is sequence:
                del self._open[sequence.id]
        if sequence.running is call and not sequence.in_batch:
            self._advance(sequence)
            self._alarm.cancel()

    def withdraw(self, call: Call) -> None:
        if call not in self._members:
            return
        sequence, _ = self._members[call]
        later: list[Call] = []
        if call in sequence.queue:
            while (last := sequence.queue.pop()) is not call:
                later.append(last)
        else:
            later += reversed(sequence.queue)
            sequence.queue.clear()
        for dropped in (call, *later):
            if dropped not in self._instance_state_of:
                del self._members[dropped]
        super().withdraw(call)
        if sequence.running is call and not (sequence.in_batch or call in self._instance_state_of):
            sequence.running, sequence.begun = None, True  # Its response was waiting for its turn.
        self._close(sequence, "cancelled")
        for dropped in reversed(later):
            super().withdraw(dropped)
            if call.cause is not Cause.SHUTDOWN:
                dropped.cancel(Cause.SEQUENCE_ENDED)

    def credit(self, call: Call, count: int, size: int) -> None:
        super().credit(call, count, size)
        if self._rules.iterative and call not in self._instance_state_of:
            self._alarm.cancel()

    def obstacles(self, call: Call) -> list[Call] | None:
        if call.full:
            return []
        if call.started_at is None and call in self._members:
            sequence = next(iter(self._namesakes.get(self._members[call][0].id, ())), None)
            if sequence is not None and sequence.running not in (None, call):
                return [sequence.running]
            if sequence is not None and sequence.instance_state is not None:
                return sequence.instance_state.blocked_by()
        return super().obstacles(call)

    def _forerunners(self) -> list["SequenceBatcher"]:
        """What this model has replaced, and is still finishing its sequences."""
        name, retired = self.spec.name, self.runtime.retired
        loads = [m for m in retired if isinstance(m, SequenceBatcher) and m.spec.name == name]
        return [m for m in loads if m.spec.version == self.spec.version or not m.reloaded]

    def _sequence_of(self, call: Call) -> SequenceId | None:
        sequence = call.request.parameters.get("sequence_id")
        if isinstance(sequence, str):
            return sequence[:128]
        return sequence if type(sequence) is int else None

    def _gauges(self) -> dict[tuple[str, str], float]:
        return super()._gauges() | {_OPEN: len(self._namesakes)}

    def _accept(self, call: Call) -> None:
        request = call.request
        if self._rules.iterative and not request.parameters.get("sequence_id"):
            made: SequenceId = next(self._ids)
            made = str(made) if self._rules.id_type == "BYTES" else made
            request.parameters = request.parameters | {"sequence_id": made, "sequence_start": True}
        try:
            sequence = self._join(call)
        except InferenceError as error:
            call.fail(error.message, error.code)
            return
        self._stopped[call] = trio.Event()
        self._members[call] = sequence, request
        sequence.queue.append(call)
        self._idle.pop(sequence, None)
        call.note(Kind.QUEUED)
        self.dispatch()
        if call.depth and call in sequence.queue:
            first = next(iter(self._namesakes[sequence.id]))
            ahead = [first.running] if first.running else []
            if first.running in self._turns:
                ahead += takewhile(lambda other: other is not first.running, self._turns)
            if first.instance_state is not None and first.instance_state.instance.concurrency == 1:
                ahead += [c for batch in first.instance_state.batches.values() for c in batch]
            refuse_own_turn(call, ahead)

    def _join(self, call: Call) -> _Sequence:
        sequence_id, starts, ends = sequence_flags(self.spec, call.request, call.batch_size)
        sequence = self._open.get(sequence_id)
        if sequence is None and not starts:
            why = self._ended.get(sequence_id)
            raise InferenceError(
                f"inference request for sequence {sequence_id} to model '{self.spec.name}' must "
                "specify the START flag on the first request of the sequence"
                + (f". A sequence with this id has ended: {_ENDINGS[why]}" if why else ""),
                Code.UNAVAILABLE if why == "lost" else Code.INVALID_ARG,
            )
        if sequence is None:
            if self._outage is not None and not self._came_in_time(call):
                raise InferenceError(self._outage, Code.UNAVAILABLE)
            self._ended.pop(sequence_id, None)
            for old in self._forerunners():  # Or a later request might go on with its state.
                if sequence_id in old._open:
                    old._close(old._open[sequence_id], "unloaded")
            sequence = self._open[sequence_id] = _Sequence(sequence_id)
            namesakes = self._namesakes.setdefault(sequence_id, OrderedDict())
            if not namesakes:
                self._backlog[sequence] = None
            namesakes[sequence] = None
        elif self._rules.iterative:
            message = f"sequence {sequence_id} of model '{self.spec.name}' is still iterating"
            raise InferenceError(message, Code.ALREADY_EXISTS)
        if ends and not self._rules.iterative:
            del self._open[sequence_id]
        return sequence

    async def _time_queue(self, call: Call, stopped: trio.Event) -> None:
        """As in Triton, a request's `timeout` bounds its sequence's wait for a slot."""
        if timeout := int(call.request.parameters.get("timeout", 0)):
            with trio.move_on_at(call.admitted_at + timeout / 1e6):
                await stopped.wait()
            if call in self._members and (sequence := self._members[call][0]).waits:
                message = "timeout of the corresponding sequence has been expired"
                for member in reversed(list(sequence.queue)):
                    member.fail(message, Code.UNAVAILABLE, Reason.REJECTED)

    def _instance_state_with_room(self) -> InstanceState | None:
        free = [
            instance_state
            for instance_state in self._instance_states
            if instance_state.usable and instance_state.sequences < self._rules.slots
        ]
        return self.runtime.routing.choose(free) if free else None

    def _place(self, sequence: _Sequence, instance_state: InstanceState) -> None:
        slots = self._slots.setdefault(instance_state, {})
        sequence.instance_state, sequence.slot = (
            instance_state,
            next(slot for slot in count() if slot not in slots),
        )
        slots[sequence.slot] = sequence
        instance_state.sequences += 1
        instance_state.turn = next(self._turn_numbers)

    def _feed(
        self, instance_state: InstanceState, slots: dict[int, _Sequence], now: float
    ) -> float:
        """Submit all that the instance can take. Return when to look again."""
        rules = self._rules
        while instance_state.can_take(now, ahead=False):
            for sequence in list(slots.values()):
                if sequence.queue and sequence.queue[0].deadline <= now:
                    sequence.queue[0].miss_deadline()
                elif sequence.queue and not sequence.running and self.runtime.cancel_policy:
                    sequence.queue[0].root.reconsider(Moment.BATCHING)
            # A rescheduled stream waits here for its reader, so that the model need not.
            ready = [s for s in slots.values() if s.queue and not s.running]
            ready = [s for s in ready if not (s.queue[0].has_streamed and s.queue[0].full)]
            heads = {self._dress(sequence): sequence for sequence in ready}
            if not heads:
                break
            line = sorted(heads, key=lambda call: (call.admitted_at, call.number))
            if rules.batching is None:
                batch = plan_rows(line, now, rules)
            else:
                if rules.iterative:  # Each goes to the back of the line after a step.
                    line.sort(key=lambda call: call.attempts)
                batch = plan(line, now, rules.batching, max(1, self.spec.max_batch_size))
            if isinstance(batch, WaitUntil):
                return batch.time
            if rules.batching is None:
                batch.sort(key=lambda call: heads[call].slot)
            for call in batch:
                sequence = heads[call]
                sequence.running, sequence.in_batch = sequence.queue.popleft(), True
                call.attempts += 1
            self._submit(
                batch, instance_state, now, () if rules.batching else [heads[c].slot for c in batch]
            )
        return math.inf

    def _dress(self, sequence: _Sequence) -> Call:
        """Give the sequence's next request its state."""
        call, first = sequence.queue[0], self._rules.states
        request = call.request = self._members[call][1]
        if first:
            states = first if request.parameters.get("sequence_start") else sequence.states
            call.request = msgspec.structs.replace(
                request,
                inputs=[*request.inputs, *(states.get(name, first[name]) for name in first)],
                outputs=tuple(dict.fromkeys([*request.outputs, *first])),
            )
            sequence.states = dict(states)
        return call

    def _advance(self, sequence: _Sequence) -> None:
        """Its running request's batch has finished. The next needs its state too, if any."""
        if sequence.running in self._instance_state_of and (
            self._rules.states or self._rules.iterative
        ):
            return
        if sequence.running in self._turns:
            return
        sequence.running, sequence.begun = None, True
        self._settle(sequence)

    def _close(self, sequence: _Sequence, why: str, *, wake: bool = True) -> None:
        """It takes no more requests. Those that it has still run."""
        if self._open.get(sequence.id) is sequence:
            del self._open[sequence.id]
            self._ended[sequence.id] = why
            if len(self._ended) > _REMEMBERED:
                self._ended.popitem(last=False)
        sequence.ending = sequence.ending or why
        self._settle(sequence)
        if wake:  # Not `dispatch`: the next in line may be about to be cancelled too.
            self._alarm.cancel()

    def _settle(self, sequence: _Sequence) -> None:
        """If it has nothing left to run, start its idle time or free its slot."""
        if sequence.queue or sequence.running:
            return
        if self._open.get(sequence.id) is sequence:
            self._idle[sequence] = trio.current_time() + self._rules.idle
            return
        self._idle.pop(sequence, None)
        self._backlog.pop(sequence, None)
        if (instance_state := sequence.instance_state) is not None:
            if sequence.ending and sequence.begun and instance_state in self._instance_states:
                instance_state.instance.end_sequence(sequence.id, sequence.ending)
            self._unplace(sequence, instance_state)
        if sequence in (namesakes := self._namesakes.get(sequence.id, OrderedDict())):
            del namesakes[sequence]
            if not namesakes:
                del self._namesakes[sequence.id]
            elif (heir := next(iter(namesakes))).instance_state is None:
                self._backlog[heir] = None

    def _unplace(self, sequence: _Sequence, instance_state: InstanceState) -> None:
        del self._slots[instance_state][sequence.slot]
        sequence.instance_state = None
        instance_state.sequences -= 1
        instance_state.check_drained()
        self._one_ended.set()

    def _vacate(self, instance_state: InstanceState) -> None:
        for sequence in reversed(list(self._slots.get(instance_state, {}).values())):
            first, sequence.running, sequence.in_batch = sequence.running, None, False
            if not sequence.begun and not (
                first and (instance_state.may_have_started(first) or first.cause)
            ):
                if first is not None:  # No model has seen it, so it can start anywhere.
                    del self._instance_state_of[first], instance_state.job_ids[first]
                    self._turns.pop(first, None)
                    sequence.queue.appendleft(first)
                    first.note(Kind.QUEUED)
                self._unplace(sequence, instance_state)
                self._backlog[sequence] = None
                self._backlog.move_to_end(sequence, last=False)
                continue
            self._close(sequence, "lost")
            message = f"sequence {sequence.id} of model '{self.spec.name}' has ended: "
            for call in reversed(list(sequence.queue)):
                call.fail(message + _ENDINGS["lost"], Code.UNAVAILABLE, Reason.BACKEND)
        for call in instance_state.job_ids:
            self.release(call)
        self._take_turns()
        self._slots.pop(instance_state, None)
