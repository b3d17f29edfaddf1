"""A model made of other models, and the limits on what is in flight inside it.

Each step has a channel of tokens, shared by all requests. That alone would let a fast step pile
its large outputs up before a slow one, so requests also pass a gate, which admits only as many as
the steps could hold between them. The rest wait outside, in their small form.

No token can deadlock. A step takes one only when its inputs are complete, and an ordinary step
gives it back whether or not its response has been read. A streaming step may hold its token for as
long as its reader waits, so the gate never admits more requests than such a step has tokens.

Two kinds of request may be what the tokens' holders are waiting for, and so are guests, who pass
the gate and bring tokens of their own: the next of a sequence that holds a slot, and a model's
call to an ensemble whose own steps call models.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.deadlocks import refuse_own_turn
from tercet.scheduler.ensemble_run import EnsembleRun, Step
from tercet.scheduler.events import Kind
from tercet.scheduler.graph import CALLER, Graph
from tercet.scheduler.limits import Tokens
from tercet.scheduler.messages import Request, SequenceId
from tercet.scheduler.model import Model
from tercet.scheduler.queue import RequestQueue
from tercet.scheduler.runtime import Runtime
from tercet.scheduler.sequence_batcher import SequenceBatcher
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.statistics import Cause

# A step's limit where the config gives none, unless its model can run more than half of it.
DEFAULT_INFLIGHT = 16
DEFAULT_INFLIGHT_STREAMS = 256


class Ensemble(Model):
    def __init__(self, spec: ModelSpec, runtime: Runtime, models: Sequence[Model]) -> None:
        """`models` has one entry for each step. Raises `GraphError`."""
        super().__init__(spec, runtime)
        self.graph = graph = Graph(spec, [model.spec for model in models])
        self._route = lru_cache(64)(graph.route)
        self._steps = [
            Step(step, model, Tokens(spec.max_inflight or _default_limit(model)))
            for step, model in zip(spec.steps, models, strict=True)
        ]
        limits = [step.tokens.limit for step in self._steps if step.model.spec.decoupled]
        self._gate = Tokens(min(limits, default=sum(step.tokens.limit for step in self._steps)))
        # To wait at the gate is to wait for the steps, so their priorities hold.
        self._batchings = [model.spec.batching for model in models if model.spec.batching]
        # The gate keeps a line of its own, because tasks would reach its channel in any order.
        self._line = RequestQueue(runtime.queue_order)
        self._outside: dict[Call, trio.Event] = {}
        self._inside: dict[Call, EnsembleRun] = {}
        self._guests: set[Call] = set()
        self.models = tuple(models)
        self._leaves = list(dict.fromkeys(leaf for model in models for leaf in model.leaves))
        # Steps run in any order, so the requests of a sequence pass through one at a time.
        self._stateful = [leaf for leaf in self._leaves if isinstance(leaf, SequenceBatcher)]
        self._sequences: dict[SequenceId, deque[Call]] = {}
        self._last_of_sequence: set[Call] = set()  # A later request of each was cancelled.

    @property
    def outgrown(self) -> bool:
        """Whether a step's model has gained more instances than its limit was set for."""
        return not self.spec.max_inflight and any(
            step.tokens.limit < _default_limit(step.model) for step in self._steps
        )

    @property
    def ready(self) -> bool:
        return all(step.model.ready for step in self._steps)

    @property
    def capacity(self) -> int:
        return self._gate.limit

    @property
    def estimate(self) -> float:
        estimates = [step.model.estimate for step in self._steps]
        return self._route(tuple(self.spec.outputs)).time_after(estimates)[CALLER]

    @property
    def leaves(self) -> Sequence[Model]:
        return self._leaves

    def holds(self, other: Model) -> bool:
        return any(model is other or model.holds(other) for model in self.models)

    def may_call(self, other: Model) -> bool:
        return any(model is other or model.may_call(other) for model in self.models)

    def waits_for(self, call: Call) -> Sequence[Model]:
        if call in self._outside:
            return self._leaves
        waiting = self._inside[call].waiting_for_tokens if call in self._inside else ()
        return [leaf for model in waiting for leaf in model.leaves]

    def home_of(self, request: Request) -> Model:
        """A sequence's requests stay in order, so they follow those that an old version holds."""
        if self._stateful and (key := request.parameters.get("sequence_id")):
            for old in self.runtime.retired:
                alike = old.spec.name == self.spec.name and old.spec.inputs == self.spec.inputs
                if alike and isinstance(old, Ensemble) and key in old._sequences:
                    return old
        return self

    def withdraw(self, call: Call) -> None:
        key = self._key(call)
        if key and call.ends_sequence and self._sequences[key][0] is call:
            self._end_sequence(key)
        # Once it is inside, its scope and its children are enough.
        if self._outside.pop(call, None) is not None and call in self._line:
            self._line.remove(call)

    def credit(self, call: Call, count: int, size: int) -> None:
        pass  # Its passage waits on the call itself.

    def obstacles(self, call: Call) -> list[Call] | None:
        if call in self._outside:
            if call not in self._line and (key := self._key(call)):
                return [self._sequences[key][0]]
            return self._holders() if self.spec.decoupled or self.may_call(self) else None
        if (passage := self._inside.get(call)) is None:
            return None
        if passage.waiting_for_tokens:  # A step that calls no model always gives its token back.
            return self._holders() if self.may_call(self) else None
        return []

    def blockers(self) -> list[Call]:
        return self._holders() if self._outside else []

    def _holders(self) -> list[Call]:
        return [call for call in self._inside if call not in self._guests]

    def _accept(self, call: Call) -> None:
        if key := self._key(call):
            self._sequences.setdefault(key, deque()).append(call)
        has_turn = not key or self._sequences[key][0] is call
        if not (has_turn and self._approach(call)):
            self._outside[call] = trio.Event()
            call.note(Kind.QUEUED)
            if key and not has_turn and call.depth:
                refuse_own_turn(call, [self._sequences[key][0]])

    def _approach(self, call: Call) -> bool:
        """Enter, or else join the line. Return whether it has entered."""
        key = self._key(call)
        if (call.depth and self.may_call(self)) or (
            key and any(home.is_open(key) for home in self._homes(key))
        ):
            self._guests.add(call)
        elif not self._gate.try_take():
            levels = (batching.level(call.priority) for batching in self._batchings)
            self._line.add(call, next(filter(None, levels), 0))
            return False
        self._enter(call)
        return True

    async def _run(self, call: Call) -> None:
        if call in self._outside:
            await self._wait_at_gate(call, self._outside[call])
        if call in self._inside:
            await self._inside[call].run()

    async def _wait_at_gate(self, call: Call, entered: trio.Event) -> None:
        """A first step's queue timeout applies here, if that step is why the request waits."""
        route, timeouts = self._route(call.request.outputs), []
        for index in route.steps:
            model = self._steps[index].model
            if route.sources[index] == (CALLER,) and (batching := model.spec.batching):
                policy = batching.policy(batching.level(call.priority))
                if not policy.delay_late:
                    timeouts.append((call.queue_timeout(policy), model))
        for timeout, model in sorted(timeouts, key=lambda pair: pair[0]):
            with trio.move_on_at(call.admitted_at + timeout):
                await entered.wait()
                return
            at_step = sum(passage.is_at(model) for passage in self._inside.values())
            if call in self._line and 2 * at_step > self._gate.limit:
                call.expire(model.spec.name)
        await entered.wait()

    def _key(self, call: Call) -> SequenceId | None:
        """Its sequence, if a step cares."""
        key = call.request.parameters.get("sequence_id") if self._stateful else None
        return key if isinstance(key, int | str) else None

    def _homes(self, key: SequenceId) -> list[SequenceBatcher]:
        request = Request([], parameters={"sequence_id": key})
        return [leaf.home_of(request) for leaf in self._stateful]

    def _end_sequence(self, key: SequenceId) -> None:
        for home in self._homes(key):
            home.end_sequence(key)

    async def _stop(self, call: Call) -> None:
        was_inside = self._inside.pop(call, None) is not None
        if call.cause is Cause.DONE and call.started_at is not None:
            self.counters.observe_batch(call.batch_size, trio.current_time() - call.started_at)
        if call in self._guests:
            self._guests.remove(call)
        elif was_inside and self._line:  # The token passes to the first in line.
            first = next(iter(self._line))
            self._line.remove(first)
            self._enter(first)
        elif was_inside:
            self._gate.give_back()
        if key := self._key(call):
            self._leave_sequence(call, key)

    def _leave_sequence(self, call: Call, key: SequenceId) -> None:
        """A cancel ends the sequence, but only after the requests that came before it."""
        calls = self._sequences[key]
        place = calls.index(call)
        del calls[place]
        if call.ends_sequence or call in self._last_of_sequence:
            self._last_of_sequence.discard(call)
            if place:
                self._last_of_sequence.add(calls[place - 1])
            else:
                self._end_sequence(key)
        if not calls:
            del self._sequences[key]
        elif not place and calls[0] in self._outside:
            self._approach(calls[0])

    def _enter(self, call: Call) -> None:
        if call in self._outside:
            self._outside.pop(call).set()
        call.started_at = trio.current_time()
        call.note(Kind.STARTED)
        self.counters.executions += 1
        route = self._route(call.request.outputs)
        steps = self._steps
        if call in self._guests:
            steps = [replace(step, tokens=Tokens(step.tokens.limit)) for step in steps]
        self._inside[call] = EnsembleRun(call, self.graph, route, steps)

    def _tokens_held(self) -> int:
        steps = sum(step.tokens.held for step in self._steps)
        return super()._tokens_held() + self._gate.held + steps


def _default_limit(model: Model) -> int:
    least = DEFAULT_INFLIGHT_STREAMS if model.spec.decoupled else DEFAULT_INFLIGHT
    # A queue with a size must be able to fill, or it would never refuse.
    queued = 0
    if (batching := model.spec.batching) is not None:
        queued = sum(p.max_size for p in (batching.default_policy, *batching.policies.values()))
    return max(least, 2 * model.capacity + queued)
