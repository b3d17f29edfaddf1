"""A model made of other models, and the limits on what is in flight inside it.

Each step has a channel of tokens, shared by all requests. That alone would let a fast step pile
its large outputs up before a slow one, so requests also pass a gate, which admits only as many as
the steps could hold between them. The rest wait outside, in their small form.

No token can deadlock. A step takes one only when its inputs are complete, and an ordinary step
gives it back whether or not its response has been read. A streaming step may hold its token for as
long as its reader waits, so the gate never admits more requests than such a step has tokens.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.events import Kind
from tercet.scheduler.graph import CALLER, Graph
from tercet.scheduler.line import Line
from tercet.scheduler.messages import Request
from tercet.scheduler.model import Model
from tercet.scheduler.passage import Passage, Step
from tercet.scheduler.runtime import Runtime
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.tokens import Tokens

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
        # To wait at the gate is to wait for the steps, so their priorities and timeouts hold.
        self._batchings = [model.spec.batching for model in models if model.spec.batching]
        # The gate keeps a line of its own, because tasks would reach its channel in any order.
        self._line = Line(runtime.queue_order)
        self._outside: dict[Call, trio.Event] = {}
        self._inside: dict[Call, Passage] = {}
        self.models = tuple(models)
        self._leaves = list(dict.fromkeys(leaf for model in models for leaf in model.leaves))
        # Steps run in any order, so the requests of a sequence pass through one at a time.
        self._stateful = [leaf for leaf in self._leaves if leaf.spec.sequencing is not None]
        self._sequences: dict[object, list[Call]] = {}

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

    def withdraw(self, call: Call) -> None:
        if call.cancelled_at is not None and isinstance(key := self._key(call), int | str):
            for leaf in self._stateful:
                leaf.home_of(Request([], parameters={"sequence_id": key})).end_sequence(key)
        # Once it is inside, its scope and its children are enough.
        if self._outside.pop(call, None) is not None:
            self._line.remove(call)

    def credit(self, call: Call, count: int, size: int) -> None:
        pass  # Its passage waits on the call itself.

    def obstacles(self, call: Call) -> list[Call] | None:
        if call in self._outside:
            return list(self._inside) if self.spec.decoupled else None
        passage = self._inside.get(call)
        return None if passage is None or passage.waiting_for_tokens else []

    def _accept(self, call: Call) -> None:
        if key := self._key(call):
            self._sequences.setdefault(key, []).append(call)
        if self._gate.try_take():
            self._enter(call)
        else:
            self._outside[call] = trio.Event()
            levels = (batching.level(call.priority) for batching in self._batchings)
            self._line.add(call, 0 if key else next(filter(None, levels), 0))
            call.note(Kind.QUEUED)

    async def _run(self, call: Call) -> None:
        if call in self._outside:
            policies = [
                batching.policy(batching.level(call.priority)) for batching in self._batchings
            ]
            timeouts = [call.queue_timeout(policy) for policy in policies if not policy.delay_late]
            with trio.move_on_at(call.admitted_at + min(timeouts, default=math.inf)):
                await self._outside[call].wait()
        if call in self._outside:
            call.expire()
        if call in self._inside:
            if key := self._key(call):
                while (first := self._sequences[key][0]) is not call:
                    await first.wait_until_released()
            await self._inside[call].run()

    def _key(self, call: Call) -> object:
        """Its sequence, if a step cares."""
        return self._stateful and call.request.parameters.get("sequence_id")

    async def _stop(self, call: Call) -> None:
        if key := self._key(call):
            self._sequences[key].remove(call)
            if not self._sequences[key]:
                del self._sequences[key]
        if self._inside.pop(call, None) is None:
            return
        if self._outside:  # The token passes to the first in line.
            first = next(iter(self._line))
            self._line.remove(first)
            self._outside.pop(first).set()
            self._enter(first)
        else:
            self._gate.give_back()

    def _enter(self, call: Call) -> None:
        call.started_at = trio.current_time()
        call.note(Kind.STARTED)
        self.tally.executions += 1
        route = self._route(call.request.outputs)
        self._inside[call] = Passage(call, self.graph, route, self._steps)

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
