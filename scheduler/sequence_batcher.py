"""A model whose requests come in sequences. Each sequence keeps one slot of one instance.

A sequence has one request on its instance at a time. It ends with its last request. It ends early
when it has been idle too long, when one of its requests is cancelled, or when its instance dies.
Its next request is then refused with the reason, so a sequence never goes on with empty state.

Models keep their state by id, so a sequence waits until any earlier one with its id has gone.
"""

import math
from collections import OrderedDict, deque
from itertools import count, takewhile

import msgspec
import trio

from tercet.scheduler.batching import WaitUntil, plan, plan_rows
from tercet.scheduler.call import Call
from tercet.scheduler.deadlocks import fail_if_behind_ancestor
from tercet.scheduler.desertion import ask_policy
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.instance_state import InstanceState
from tercet.scheduler.messages import Request, Response, SequenceId
from tercet.scheduler.policies import Moment
from tercet.scheduler.runtime import Runtime
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.state import WAITING, State
from tercet.scheduler.statistics import Cause, Reason
from tercet.scheduler.tensors import Tensor
from tercet.scheduler.validation import sequence_flags

_REMEMBERED = 1024  # This many early endings are kept, to tell a late request why it is refused.
_OPEN = ("tercet_sequences_open", "Sequences that hold a slot or wait for one")
# The key is what the model is told, and the value is what a late request is told.
_ENDINGS = {
    "timeout": "it was idle for longer than max_sequence_idle_microseconds",
    "cancelled": "one of its requests was cancelled",
    "unloaded": "its model was unloaded",
    "lost": "its instance died, and its state was lost",
}


class _Sequence:
    instance: InstanceState | None = None
    slot = 0
    running: Call | None = None  # While this is set, the next request may not be submitted.
    in_batch = False  # The batch of `running` has not finished.
    begun = False  # The model may have seen it.
    ending: str | None = None  # Why it ends early, once its queue is empty.

    def __init__(self, sequence_id: SequenceId) -> None:
        self.id = sequence_id
        self.queue: deque[Call] = deque()
        self.states: dict[str, Tensor] = {}


class SequenceBatcher(DynamicBatcher):
    def __init__(self, spec: ModelSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        assert spec.sequencing is not None
        self._rules = spec.sequencing
        self._has_policies = True  # Any request may bring a timeout.
        self._ids = count(1 << 30)  # These are for iterative requests that bring no id.
        self._open: dict[SequenceId, _Sequence] = {}  # The sequences that take more requests.
        # All sequences by id, oldest first. Only the first has a slot or is in the backlog.
        self._by_id: dict[SequenceId, OrderedDict[_Sequence, None]] = {}
        self._backlog: OrderedDict[_Sequence, None] = OrderedDict()  # These wait for a slot.
        self._slots: dict[InstanceState, dict[int, _Sequence]] = {}
        self._idle: OrderedDict[_Sequence, float] = OrderedDict()  # Each has its timeout.
        self._ended: OrderedDict[SequenceId, str] = OrderedDict()
        # Each call's sequence, and its request as it came, before the state tensors were added.
        self._members: dict[Call, tuple[_Sequence, Request]] = {}
        self._slot_freed = trio.Event()
        self._draining = False  # The model is retired, and only its sequences keep it.

    @property
    def capacity(self) -> int:
        return self._rules.slots * self.spec.instances

    @property
    def waiting(self) -> int:
        return len(self._members) - sum(len(instance.job_ids) for instance in self._instances)

    def is_open(self, sequence_id: SequenceId) -> bool:
        return sequence_id in self._open

    def _gauges(self) -> dict[tuple[str, str], float]:
        return super()._gauges() | {_OPEN: len(self._by_id)}

    # From a request's arrival to its instance.

    def _enqueue(self, call: Call) -> None:
        request = call.request
        if self._rules.iterative and not request.parameters.get("sequence_id"):
            made: SequenceId = next(self._ids)
            made = str(made) if self._rules.id_type == "BYTES" else made
            request.parameters = request.parameters | {"sequence_id": made, "sequence_start": True}
        try:
            sequence = self._find_or_start(call)
        except InferenceError as error:
            call.fail(error.message, error.code)
            return
        self._members[call] = sequence, request
        sequence.queue.append(call)
        self._idle.pop(sequence, None)
        call.move(State.QUEUED)
        self.dispatch()
        if call.depth and call in sequence.queue:
            first = next(iter(self._by_id[sequence.id]))
            ahead = [first.running] if first.running else []
            if first.running in self._in_order:
                ahead += takewhile(lambda other: other is not first.running, self._in_order)
            if first.instance is not None and first.instance.instance.concurrency == 1:
                ahead += [other for batch in first.instance.batches.values() for other in batch]
            fail_if_behind_ancestor(call, ahead)

    def _find_or_start(self, call: Call) -> _Sequence:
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
            if self._outage is not None and not self._came_before_outage(call):
                raise InferenceError(self._outage, Code.UNAVAILABLE)
            self._ended.pop(sequence_id, None)
            for old in self._predecessors():  # Or a later request might go on with the old state.
                if sequence_id in old._open:
                    old._close(old._open[sequence_id], "unloaded")
            sequence = self._open[sequence_id] = _Sequence(sequence_id)
            if not self._by_id.setdefault(sequence_id, OrderedDict()):
                self._backlog[sequence] = None
            self._by_id[sequence_id][sequence] = None
        elif self._rules.iterative:
            message = f"sequence {sequence_id} of model '{self.spec.name}' is still iterating"
            raise InferenceError(message, Code.ALREADY_EXISTS)
        if ends and not self._rules.iterative:
            del self._open[sequence_id]
        return sequence

    def _queue_timeout(self, call: Call) -> float:
        """As in Triton, a request's `timeout` bounds its sequence's wait for a slot."""
        return call.admitted_at + (int(call.request.parameters.get("timeout", 0)) / 1e6 or math.inf)

    def _time_out(self, call: Call) -> None:
        sequence = self._members[call][0] if call in self._members else None
        if sequence is not None and sequence.instance is None and not sequence.begun:
            message = "timeout of the corresponding sequence has been expired"
            for member in reversed(list(sequence.queue)):
                member.fail(message, Code.UNAVAILABLE, Reason.REJECTED)

    def dispatch(self) -> None:
        now = trio.current_time()
        while self._idle and next(iter(self._idle.values())) <= now:
            self._close(self._idle.popitem(last=False)[0], "timeout", dispatch=False)
        wake_at = next(iter(self._idle.values()), math.inf)
        while self._backlog and (free := self._instances_with_a_slot()):
            self._take_slot(self._backlog.popitem(last=False)[0], self.runtime.routing.choose(free))
        for instance, slots in self._slots.items():
            wake_at = min(wake_at, self._submit_batches(instance, slots, now))
        self._timer.deadline = wake_at

    def _instances_with_a_slot(self) -> list[InstanceState]:
        return [
            each for each in self._instances if each.usable and each.sequences < self._rules.slots
        ]

    def _take_slot(self, sequence: _Sequence, instance: InstanceState) -> None:
        slots = self._slots.setdefault(instance, {})
        sequence.instance = instance
        sequence.slot = next(slot for slot in count() if slot not in slots)
        slots[sequence.slot] = sequence
        instance.sequences += 1
        instance.turn = next(self._turns)

    def _submit_batches(
        self, instance: InstanceState, slots: dict[int, _Sequence], now: float
    ) -> float:
        """Submit all that the instance can take. Return when to look again."""
        rules = self._rules
        while instance.can_take(now):
            for sequence in list(slots.values()):
                if sequence.queue and sequence.queue[0].deadline <= now:
                    sequence.queue[0].miss_deadline()
                elif sequence.queue and not sequence.running and self.runtime.cancel_policy:
                    ask_policy(sequence.queue[0].root, Moment.BATCHING)
            ready = [s for s in slots.values() if s.queue and not s.running]
            # A rescheduled stream waits here for its reader, so that the model need not.
            ready = [
                s for s in ready if not (s.queue[0].responses.has_streamed and s.queue[0].full)
            ]
            if not (heads := {self._next_with_state(sequence): sequence for sequence in ready}):
                break
            calls = sorted(heads, key=lambda call: (call.admitted_at, call.number))
            if rules.batching is None:
                batch = plan_rows(calls, now, rules)
            else:
                if rules.iterative:  # Each request goes to the back of the queue after a step.
                    calls.sort(key=lambda call: call.attempts)
                batch = plan(calls, now, rules.batching, max(1, self.spec.max_batch_size))
            if isinstance(batch, WaitUntil):
                return batch.time
            if rules.batching is None:
                batch.sort(key=lambda call: heads[call].slot)
            for call in batch:
                heads[call].running, heads[call].in_batch = heads[call].queue.popleft(), True
                call.attempts += 1
            self._submit(
                batch, instance, now, () if rules.batching else [heads[c].slot for c in batch]
            )
        return math.inf

    def _next_with_state(self, sequence: _Sequence) -> Call:
        """Add the sequence's state tensors to its next request, and return that."""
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

    def resume_stream(self, call: Call) -> None:
        if self._rules.iterative:
            self.dispatch_soon()

    def obstacles(self, call: Call) -> list[Call] | None:
        if call.full:
            return []
        if call.state in WAITING and call in self._members:
            sequence = next(iter(self._by_id.get(self._members[call][0].id, ())), None)
            if sequence is not None and sequence.running not in (None, call):
                return [sequence.running]
            if sequence is not None and sequence.instance is not None:
                return sequence.instance.blocked_by()
        return super().obstacles(call)

    # What instances report.

    def deliver(self, call: Call, response: Response) -> None:
        sequence, request = self._members[call]
        if self._rules.states and response.outputs:
            for tensor in response.outputs:
                if (first := self._rules.states.get(tensor.name)) is not None:
                    sequence.states[tensor.name] = tensor.viewed(first.name, tensor.shape)
            response.outputs = [t for t in response.outputs if t.name in request.outputs]
        super().deliver(call, response)

    def work_stopped(self, call: Call, *, rescheduled: bool = False) -> None:
        sequence, request = self._members[call]
        is_running = call.cause is None and call.state is State.STARTED
        if rescheduled and is_running and self._rules.iterative:
            parameters = request.parameters | {"sequence_start": False, "sequence_end": False}
            self._members[call] = sequence, msgspec.structs.replace(request, parameters=parameters)
            self._in_order.pop(call, None)
            call.instance = None
            call.requeue()
            sequence.queue.appendleft(call)
            sequence.begun = True
        elif self._in_order.get(call) is not None:  # This runs again when its response is sent.
            super().work_stopped(call)
        else:
            del self._members[call]
            if call.cause is None:  # Its instance has died, and `withdraw` will not know that.
                self._close(sequence, "lost")
            super().work_stopped(call)
            if self._rules.iterative and self._open.get(sequence.id) is sequence:
                del self._open[sequence.id]
        if sequence.running is call and not sequence.in_batch:
            self._advance(sequence)
            self.dispatch_soon()

    def batch_finished(self, batch: list[Call]) -> None:
        for slots in self._slots.values():
            for sequence in [s for s in slots.values() if s.running in batch]:
                sequence.in_batch = False
                self._advance(sequence)
        self.dispatch()

    def _advance(self, sequence: _Sequence) -> None:
        """The running request's batch has finished, so let the next go once it has its state."""
        assert sequence.running is not None
        owes_state = sequence.running.instance and (self._rules.states or self._rules.iterative)
        if not owes_state and sequence.running not in self._in_order:
            sequence.running, sequence.begun = None, True
            self._settle(sequence)

    # How a sequence ends.

    def withdraw(self, call: Call) -> None:
        """A cancel ends the sequence, so the requests behind this one are cancelled too."""
        if call not in self._members:
            super().withdraw(call)
            return
        sequence, _ = self._members[call]
        later: list[Call] = []
        while sequence.queue and (last := sequence.queue.pop()) is not call:
            later.append(last)
        for dropped in (call, *later):
            if dropped.instance is None:
                del self._members[dropped]
        super().withdraw(call)
        if sequence.running is call and not sequence.in_batch and call.instance is None:
            sequence.running, sequence.begun = None, True  # Only its held response was left.
        self._close(sequence, "cancelled")
        if call.cause is not Cause.SHUTDOWN:
            for dropped in reversed(later):
                dropped.cancel(Cause.SEQUENCE_ENDED)

    def end_sequence(self, sequence_id: SequenceId) -> None:
        """One of the sequence's requests was cancelled in an ensemble, on its way here."""
        if sequence_id in self._open:
            self._close(self._open[sequence_id], "cancelled")

    def _close(self, sequence: _Sequence, why: str, *, dispatch: bool = True) -> None:
        """The sequence takes no more requests. Those that it has still run."""
        if self._open.get(sequence.id) is sequence:
            del self._open[sequence.id]
            self._ended[sequence.id] = why
            if len(self._ended) > _REMEMBERED:
                self._ended.popitem(last=False)
        sequence.ending = sequence.ending or why
        self._settle(sequence)
        if dispatch:  # This waits a turn, because the next request may be about to be cancelled.
            self.dispatch_soon()

    def _settle(self, sequence: _Sequence) -> None:
        """If the sequence has nothing left to run, start its idle time or free its slot."""
        if sequence.queue or sequence.running:
            return
        if self._open.get(sequence.id) is sequence:
            self._idle[sequence] = trio.current_time() + self._rules.idle
            return
        self._idle.pop(sequence, None)
        self._backlog.pop(sequence, None)
        if (instance := sequence.instance) is not None:
            if sequence.ending and sequence.begun and instance in self._instances:
                instance.instance.end_sequence(sequence.id, sequence.ending)
            self._free_slot(sequence, instance)
        if sequence in (same_id := self._by_id.get(sequence.id, OrderedDict())):
            del same_id[sequence]
            if not same_id:
                del self._by_id[sequence.id]
            elif (following := next(iter(same_id))).instance is None:
                self._backlog[following] = None

    def _free_slot(self, sequence: _Sequence, instance: InstanceState) -> None:
        del self._slots[instance][sequence.slot]
        sequence.instance = None
        instance.sequences -= 1
        instance.check_drained()
        self._slot_freed.set()

    def _recover_work(self, instance: InstanceState) -> None:
        for sequence in reversed(list(self._slots.get(instance, {}).values())):
            first, sequence.running, sequence.in_batch = sequence.running, None, False
            if sequence.begun or (first and (instance.may_have_started(first) or first.cause)):
                self._close(sequence, "lost")
                message = f"sequence {sequence.id} of model '{self.spec.name}' has ended: "
                for call in reversed(list(sequence.queue)):
                    call.fail(message + _ENDINGS["lost"], Code.UNAVAILABLE, Reason.BACKEND)
                continue
            if first is not None:  # No model has seen the sequence, so it can start anywhere.
                del instance.job_ids[first]
                self._in_order.pop(first, None)
                first.instance = None
                first.move(State.QUEUED)
                sequence.queue.appendleft(first)
            self._free_slot(sequence, instance)
            self._backlog[sequence] = None
            self._backlog.move_to_end(sequence, last=False)
        for call in instance.job_ids:
            self.work_stopped(call)
        self._respond_in_order()
        self._slots.pop(instance, None)

    # Reloads.

    def model_for(self, request: Request) -> "SequenceBatcher":
        sequence_id = request.parameters.get("sequence_id")
        if not request.parameters.get("sequence_start") and sequence_id not in self._open:
            for old in self._predecessors():
                if sequence_id in old._open and old.spec.inputs == self.spec.inputs:
                    return old
        return self

    def end_all_sequences(self) -> None:
        # A predecessor that still has callers does this for itself, once they have finished.
        for model in (self, *(old for old in self._predecessors() if old._draining)):
            for sequence in list(model._open.values()):
                model._close(sequence, "unloaded")

    async def wait_until_idle(self) -> None:
        self._draining = True
        while self.live or any(self._slots.values()):
            await super().wait_until_idle()
            if any(self._slots.values()):
                self._slot_freed = trio.Event()
                await self._slot_freed.wait()

    def _predecessors(self) -> list["SequenceBatcher"]:
        """The retired models that this one has replaced, which are finishing their sequences."""
        name, retired = self.spec.name, self.runtime.retired
        loads = [m for m in retired if isinstance(m, SequenceBatcher) and m.spec.name == name]
        return [m for m in loads if m.spec.version == self.spec.version or not m.reloaded]
