"""A model made of other models, and the limits on what is in flight inside it.

Each step has a channel of tokens, which all requests share. That alone would let a fast step pile
its large outputs up before a slow one. So requests also pass a *gate*, which admits only as many as
the steps could hold between them. The rest wait outside, holding only their own inputs.

The tokens cannot deadlock. A step takes one only when its inputs are complete, and an ordinary step
gives it back whether or not its response has been read. A streaming step may hold its token for as
long as its reader waits, so the gate never admits more requests than such a step has tokens.

Two kinds of request skip these shared limits, because the tokens' holders may be waiting for them:
the next request of a sequence that holds a slot, and a child call to an ensemble whose own steps
call models. Each of those gets tokens of its own.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.deadlocks import fail_if_behind_ancestor
from tercet.scheduler.ensemble_run import EnsembleRun, Step
from tercet.scheduler.graph import CALLER, Graph
from tercet.scheduler.limits import Tokens
from tercet.scheduler.messages import Request, SequenceId
from tercet.scheduler.model import Model
from tercet.scheduler.queue import RequestQueue, expire, priority_level, timeout_at
from tercet.scheduler.runtime import Runtime
from tercet.scheduler.sequence_batcher import SequenceBatcher
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.state import State
from tercet.scheduler.statistics import Cause

# A step's default limit is at least this. It is higher for a model that can hold more requests.
DEFAULT_INFLIGHT = 16
DEFAULT_INFLIGHT_STREAMS = 256


class Ensemble(Model):
    def __init__(self, spec: ModelSpec, runtime: Runtime, models: Sequence[Model]) -> None:
        """`models` has one entry for each step. Raises `GraphError`."""
        super().__init__(spec, runtime)
        self.models = tuple(models)
        self._graph = Graph(spec, [model.spec for model in models])
        self._route = lru_cache(64)(self._graph.route)
        self._steps = [
            Step.of(step, model, Tokens(spec.max_inflight or _default_limit(model)))
            for step, model in zip(spec.steps, models, strict=True)
        ]
        limits = [step.tokens.limit for step in self._steps if step.model.spec.decoupled]
        self._gate = Tokens(min(limits, default=sum(step.tokens.limit for step in self._steps)))
        # The gate has a queue of its own, because tasks would reach its channel in any order.
        self._queue = RequestQueue(runtime.queue_order)
        self._runs: dict[Call, EnsembleRun] = {}  # The requests that have passed the gate.
        self._exempt: set[Call] = set()  # The running requests that skip the shared limits.
        self._leaves = list(dict.fromkeys(leaf for model in models for leaf in model.leaves))
        self._stateful = [leaf for leaf in self._leaves if isinstance(leaf, SequenceBatcher)]
        # Steps run in any order, so the requests of a sequence pass through one at a time.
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
        return all(model.ready for model in self.models)

    @property
    def capacity(self) -> int:
        return self._gate.limit

    @property
    def estimate(self) -> float:
        estimates = [model.estimate for model in self.models]
        return self._route(tuple(self.spec.outputs)).time_after(estimates)[CALLER]

    @property
    def leaves(self) -> Sequence[Model]:
        return self._leaves

    def contains(self, other: Model) -> bool:
        return any(model is other or model.contains(other) for model in self.models)

    def may_call(self, other: Model) -> bool:
        return any(model is other or model.may_call(other) for model in self.models)

    def _tokens_held(self) -> int:
        return self.tokens.held + self._gate.held + sum(step.tokens.held for step in self._steps)

    # A request's life.

    def _enqueue(self, call: Call) -> None:
        first = call
        if key := self._sequence_id(call):
            self._sequences.setdefault(key, deque()).append(call)
            first = self._sequences[key][0]
        if first is not call or not self._try_gate(call, key):
            call.move(State.QUEUED)
            if first is not call and call.depth:
                fail_if_behind_ancestor(call, [first])

    def _try_gate(self, call: Call, key: SequenceId | None) -> bool:
        """Start the request, or else put it in the gate's queue. Return whether it has started."""
        holds_slot = key and any(model.is_open(key) for model in self._models_of_sequence(key))
        if holds_slot or (call.depth and self.may_call(self)):
            self._exempt.add(call)
        elif not self._gate.try_take():
            # A request that waits here waits for the steps, so their priority levels apply.
            levels = (priority_level(call, model.spec.batching) for model in self.models)
            self._queue.add(call, next(filter(None, levels), 0))
            return False
        self._start(call)
        return True

    def _start(self, call: Call) -> None:
        call.start(self.runtime.now())
        call.notify()
        self.counters.executions += 1
        steps = self._steps
        if call in self._exempt:
            steps = [replace(step, tokens=Tokens(step.tokens.limit)) for step in steps]
        self._runs[call] = EnsembleRun(call, self._graph, self._route(call.request.outputs), steps)

    async def _run(self, call: Call) -> None:
        if _is_outside(call):
            await self._wait_at_gate(call)
        if call.cause is None:
            await self._runs[call].run()

    async def _wait_at_gate(self, call: Call) -> None:
        """A first step's queue timeout applies here, if that step is why the request waits."""
        route, timeouts = self._route(call.request.outputs), []
        for index in route.steps:
            model = self.models[index]
            batching = model.spec.batching if route.sources[index] == (CALLER,) else None
            if batching and not batching.policy(priority_level(call, batching)).delay_late:
                timeouts.append((timeout_at(call, batching), model))
        for timeout, model in sorted(timeouts, key=lambda pair: pair[0]):
            with trio.move_on_at(timeout):
                while _is_outside(call):
                    await call.wait_for_change()
            if call in self._queue.calls:
                at_step = sum(run.is_at(model) for run in self._runs.values())
                if 2 * at_step > self._gate.limit:
                    expire(call, model.spec)
        while _is_outside(call):
            await call.wait_for_change()

    def withdraw(self, call: Call) -> None:
        key = self._sequence_id(call)
        if key and _ends_sequence(call) and self._sequences[key][0] is call:
            self._end_sequence(key)
        if call in self._queue.calls:  # For a started one, its scope and children are enough.
            self._queue.remove(call)

    def _release(self, call: Call) -> None:
        had_started = self._runs.pop(call, None) is not None
        if call.cause is Cause.DONE and call.started_at is not None:
            self.counters.observe_batch(call.batch_size, self.runtime.now() - call.started_at)
        if call in self._exempt:
            self._exempt.remove(call)
        elif had_started and self._queue.calls:  # Its token passes to the first in the queue.
            first = next(iter(self._queue))
            self._queue.remove(first)
            self._start(first)
        elif had_started:
            self._gate.give_back()
        if key := self._sequence_id(call):
            self._leave_sequence(call, key)
        super()._release(call)

    # Sequences.

    def model_for(self, request: Request) -> Model:
        """A sequence's requests stay in order, so they follow those that an old version holds."""
        if self._stateful and (key := request.parameters.get("sequence_id")):
            for old in self.runtime.retired:
                alike = old.spec.name == self.spec.name and old.spec.inputs == self.spec.inputs
                if alike and isinstance(old, Ensemble) and key in old._sequences:
                    return old
        return self

    def _sequence_id(self, call: Call) -> SequenceId | None:
        """The request's sequence, if any step has sequences."""
        key = call.request.parameters.get("sequence_id") if self._stateful else None
        return key if isinstance(key, int | str) else None

    def _models_of_sequence(self, key: SequenceId) -> list[SequenceBatcher]:
        request = Request([], parameters={"sequence_id": key})
        return [leaf.model_for(request) for leaf in self._stateful]

    def _end_sequence(self, key: SequenceId) -> None:
        for model in self._models_of_sequence(key):
            model.end_sequence(key)

    def _leave_sequence(self, call: Call, key: SequenceId) -> None:
        """A cancel ends the sequence, but only after the requests that came before it."""
        calls = self._sequences[key]
        position = calls.index(call)
        del calls[position]
        if _ends_sequence(call) or call in self._last_of_sequence:
            self._last_of_sequence.discard(call)
            if position:
                self._last_of_sequence.add(calls[position - 1])
            else:
                self._end_sequence(key)
        if not calls:
            del self._sequences[key]
        elif not position and _is_outside(calls[0]):
            self._try_gate(calls[0], key)

    # Who waits for whom.

    def waits_for(self, call: Call) -> Sequence[Model]:
        if _is_outside(call):
            return self._leaves
        waiting = self._runs[call].waiting_for_tokens if call in self._runs else ()
        return [leaf for model in waiting for leaf in model.leaves]

    def obstacles(self, call: Call) -> list[Call] | None:
        if _is_outside(call):
            if call not in self._queue.calls and (key := self._sequence_id(call)):
                return [self._sequences[key][0]]
            return self._token_holders() if self.spec.decoupled or self.may_call(self) else None
        if (run := self._runs.get(call)) is None:
            return None
        if run.waiting_for_tokens:  # A step that calls no model always gives its token back.
            return self._token_holders() if self.may_call(self) else None
        return []

    def blockers(self) -> list[Call]:
        return self._token_holders() if len(self.live) > len(self._runs) else []

    def _token_holders(self) -> list[Call]:
        return [call for call in self._runs if call not in self._exempt]


def _is_outside(call: Call) -> bool:
    return call.state is State.QUEUED and call.cause is None


def _ends_sequence(call: Call) -> bool:
    """A cancel ends the request's sequence, but another step's error does not."""
    return call.cancelled_at is not None and call.cause is not Cause.SIBLING_FAILED


def _default_limit(model: Model) -> int:
    least = DEFAULT_INFLIGHT_STREAMS if model.spec.decoupled else DEFAULT_INFLIGHT
    # A queue with a size must be able to fill, or it would never refuse a request.
    queued = 0
    if (batching := model.spec.batching) is not None:
        queued = sum(p.max_size for p in (batching.default_policy, *batching.policies.values()))
    return max(least, 2 * model.capacity + queued)
