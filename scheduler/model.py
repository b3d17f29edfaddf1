"""What every kind of model shares: how a call is admitted, run in its scope, and released."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.custom_metrics import Series
from tercet.scheduler.deadlocks import fail_if_deadlocked
from tercet.scheduler.events import Kind
from tercet.scheduler.limits import ByteBudget, Tokens
from tercet.scheduler.messages import Request, SequenceId
from tercet.scheduler.runtime import Runtime
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.state import WAITING, State
from tercet.scheduler.statistics import Counters, ModelStatistics

_MIN_GRACE_POLL = 0.01


class Model(ABC):
    """One version of a model, as the scheduler serves it."""

    def __init__(self, spec: ModelSpec, runtime: Runtime) -> None:
        self.spec = spec
        self.runtime = runtime
        # These two limits are for callers' requests. An ensemble's steps have their own.
        self.tokens = Tokens(runtime.limits.max_requests)
        self.budget = ByteBudget(runtime.limits.max_request_bytes)
        self.pauses: list[Callable[[], Awaitable[None]]] = []  # See `pause`.
        self.counters = Counters()
        self.live: dict[Call, None] = {}
        self.reshapes = any(tensor.reshape is not None for tensor in spec.outputs.values())
        self.ragged = frozenset(name for name, tensor in spec.inputs.items() if tensor.ragged)
        self.retired_at: int | None = None  # The number of the first request after its retirement.
        self.reloaded = False  # It is retired, and its own version has been loaded again.
        self.unloaded_by: Sequence[Call] = ()  # The requests that asked for the unload.
        self.closed = trio.Event()  # It is retired, and nothing needs it any more.
        self._load = next(runtime.loads)  # This keeps its cache entries apart from other loads'.

    # A call's life.

    def admit(self, call: Call) -> None:
        """Queue the call. This is not async, because Trio starts tasks in any order."""
        self.live[call] = None
        if call.parent is not None:
            call.parent.children[call] = None
        if self.runtime.record is not None:
            self._record_admission(call)
        if self.runtime.tracer is not None:
            self.runtime.tracer.admitted(call)
        if not (self.spec.cached and self._answer_from_cache(call)):
            self._enqueue(call)
        if call.depth and call.cause is None:
            fail_if_deadlocked(call)

    async def run(self, call: Call) -> None:
        """Run the call inside its own cancel scope, until it is answered.

        A caller must not wait for work that is still stopping. So a call with such work moves to a
        task in the engine's nursery, which owns it until its release.
        """
        try:
            with call.scope:
                await self._run(call)
        finally:
            if call.cause is None:
                call.cancel_for_scope()
            if call.instance is None and not call.children:
                self._release(call)
            else:
                self.runtime.nursery.start_soon(self._release_later, call, name=self.spec.name)

    async def _release_later(self, call: Call) -> None:
        grace = self.spec.cancel_grace
        with trio.CancelScope(shield=True):
            while call.instance is not None or call.children:
                is_enforced = grace is not None and call.scope.cancel_called
                with trio.move_on_after(
                    max(grace or 0, _MIN_GRACE_POLL) if is_enforced else math.inf
                ) as wait:
                    await call.wait_for_change()
                if wait.cancelled_caught and call.instance is not None:
                    call.instance.enforce(call, grace or 0)
        self._release(call)

    def _release(self, call: Call) -> None:
        if call.cancelled_at is not None:
            seconds = trio.current_time() - call.cancelled_at
            self.counters.observe_cancel(seconds)
            if call.recent is not None:
                call.recent.released_after = seconds
        call.move(State.RELEASED)
        if self.runtime.tracer is not None:
            self.runtime.tracer.released(call)
        call.request.inputs = []  # Its response may wait a long time for a reader.
        del self.live[call]
        if call.parent is not None:
            del call.parent.children[call]
            if not call.parent.children:
                call.parent.notify()
        call.notify()
        call.tokens.give_back()
        if call.footprint:
            self.budget.give_back(call.footprint)

    @abstractmethod
    def _enqueue(self, call: Call) -> None:
        """Give the call its place in the queue, or fail it."""

    @abstractmethod
    async def _run(self, call: Call) -> None:
        """Do the call's work or wait for it, until the call is answered."""

    @abstractmethod
    def withdraw(self, call: Call) -> None:
        """The call was cancelled or has failed: take it off its queue, or stop its running work."""

    def resume_stream(self, call: Call) -> None:
        """A call that is on no instance has been granted credit, so wake its task."""
        call.notify()

    # What the registry and the front ends ask.

    @property
    @abstractmethod
    def ready(self) -> bool: ...

    @property
    @abstractmethod
    def capacity(self) -> int:
        """How many requests the model can work on at once."""

    @property
    @abstractmethod
    def estimate(self) -> float:
        """The seconds that a request is likely to need without waiting, or 0 if that is unknown."""

    @property
    def leaves(self) -> Sequence[Model]:
        """The models that do this one's work on instances."""
        return (self,)

    def contains(self, other: Model) -> bool:
        """Whether the other model is one of this one's steps, at any depth."""
        return False

    @abstractmethod
    def may_call(self, other: Model) -> bool: ...

    def model_for(self, request: Request) -> Model:
        """Return this model, or the retired one that still holds the request's sequence."""
        return self

    def pause(self, wait_for_space: Callable[[], Awaitable[None]]) -> None:
        """Start no more requests until `resume`, because responses are waiting for readers.

        Each large response also stays in the model's process until `wait_for_space` returns.
        """
        for leaf in self.leaves:
            leaf.pauses.append(wait_for_space)

    def resume(self, wait_for_space: Callable[[], Awaitable[None]]) -> None:
        for leaf in self.leaves:
            leaf.pauses.remove(wait_for_space)
            if not leaf.pauses:
                leaf.dispatch_soon()

    def dispatch_soon(self) -> None:  # noqa: B027 - An ensemble has no instances.
        """Look at the queue again in the event loop's next turn."""

    async def wait_until_idle(self) -> None:
        while self.live:
            await next(reversed(self.live)).wait_until_released()

    def statistics(self) -> ModelStatistics:
        return ModelStatistics(
            name=self.spec.name,
            version=self.spec.version,
            live=len(self.live),
            pending=sum(call.state in WAITING and call.cause is None for call in self.live),
            tokens_held=self._tokens_held(),
            counters=deepcopy(self.counters),
            gauges=self._gauges(),
            series=self._series(),
        )

    def _tokens_held(self) -> int:
        return self.tokens.held

    def _gauges(self) -> dict[tuple[str, str], float]:
        return {}

    def _series(self) -> tuple[Series, ...]:
        return ()

    # What the searches for deadlocks and stalls ask.

    @abstractmethod
    def waits_for(self, call: Call) -> Sequence[Model]:
        """The leaves in which the call needs a slot to come free."""

    def slot_holders(self) -> list[list[Call]]:
        """For each slot, the child calls that were made there. It is empty if a slot is free."""
        return []

    @abstractmethod
    def obstacles(self, call: Call) -> list[Call] | None:
        """The streams that must move before this call can, or None if it can move by itself."""

    @abstractmethod
    def blockers(self) -> list[Call]:
        """The calls that other requests are waiting for, if a reader may be holding those up."""

    def _answer_from_cache(self, call: Call) -> bool:
        """On a miss, arrange for the call's response to be kept, and return False."""
        cache, began = self.runtime.cache, trio.current_time()
        if not cache.limit or self.spec.decoupled or any(m.spec.sequencing for m in self.leaves):
            return False
        key = cache.key(self._load, call.request)
        response = None if key is None else cache.get(key)
        self.counters.observe_lookup(trio.current_time() - began, hit=response is not None)
        if response is None:
            call.cache_key = key
            return False
        call.batch_size = 0  # As in Triton, a hit counts as no inference.
        call.move(State.CACHED)
        call.respond(response)
        return True

    def _record_admission(self, call: Call) -> None:
        deadline = round(call.deadline - self.runtime.opened_at, 6)
        sequence = call.request.parameters.get("sequence_id") if self.spec.sequencing else None
        shown: SequenceId | None = sequence if type(sequence) is int else None
        call.record(
            Kind.ADMITTED,
            version=self.spec.version,
            id=call.shown_id or None,
            deadline=None if deadline == math.inf else deadline,
            ensemble=bool(self.spec.steps),
            sequence=sequence[:128] if isinstance(sequence, str) else shown,
            cleanup=call.cleanup,
            bytes=call.request.size,
        )
