"""What every kind of model shares: each of its calls has a task, which ends at release."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from copy import deepcopy
from typing import Any, Protocol

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.custom_metrics import Series
from tercet.scheduler.deadlocks import refuse_cycle
from tercet.scheduler.events import Kind
from tercet.scheduler.limits import ByteBudget, Tokens
from tercet.scheduler.messages import Request, SequenceId
from tercet.scheduler.runtime import Runtime
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.statistics import Cause, Counters, LiveRequest, ModelStatistics


class Owner(Protocol):
    """A nursery, or what stands for one that is about to open."""

    def start_soon(
        self, task: Callable[..., Coroutine[Any, Any, None]], /, *args: Any, name: object
    ) -> None: ...


class Model(ABC):
    """One version of a model, as the scheduler serves it."""

    def __init__(self, spec: ModelSpec, runtime: Runtime) -> None:
        self.spec = spec
        self.runtime = runtime
        # These two bound the front door. Ensemble steps have their own.
        self.tokens = Tokens(runtime.limits.max_requests)
        self.budget = ByteBudget(runtime.limits.max_request_bytes)
        self.pauses = 0  # While there are any, its queued requests stay in the queue.
        self.counters = Counters()
        self.live: dict[Call, None] = {}
        self.reshapes = any(tensor.reshape is not None for tensor in spec.outputs.values())
        self.ragged = frozenset(name for name, tensor in spec.inputs.items() if tensor.ragged)
        self._load = next(runtime.loads)  # Its entries in the cache are no other load's.
        self._acts_on_cancel = bool(spec.steps or spec.sequencing) or spec.cancel_grace is not None
        self.retired_at: int | None = None  # Requests with lower numbers came before.
        self.reloaded = False  # It is retired, and its own version has been loaded again.
        self.spared: Sequence[Call] = ()  # Those of them that asked for it.
        self.closed = trio.Event()  # It is retired, and nothing needs it any more.

    @property
    @abstractmethod
    def ready(self) -> bool: ...

    @property
    @abstractmethod
    def capacity(self) -> int:
        """How many requests it can work on at once."""

    @property
    @abstractmethod
    def estimate(self) -> float:
        """The seconds that a request is likely to need without waiting, or 0 if that is unknown."""

    @property
    def leaves(self) -> Sequence[Model]:
        """The models that do its work on instances."""
        return (self,)

    def holds(self, other: Model) -> bool:
        """Whether the other is one of its steps, at any depth."""
        return False

    @abstractmethod
    def may_call(self, other: Model) -> bool: ...

    @abstractmethod
    def waits_for(self, call: Call) -> Sequence[Model]:
        """The leaves in which the call needs a slot to come free."""

    def slot_holders(self) -> list[list[Call]]:
        """For each slot, the calls that its model has made there. Empty if a slot is free."""
        return []

    def can_owner(self, call: Call) -> bool:
        """Whether an instance is working on the call, which still wants that work."""
        return False

    def home_of(self, request: Request) -> Model:
        """The model that should take the request: this, or the one that holds its sequence."""
        return self

    def end_sequence(self, sequence: SequenceId) -> None:  # noqa: B027 - Most have none.
        """One of the sequence's requests was cancelled on its way here."""

    def pause(self) -> None:
        """Start no more requests until `resume`, because responses are waiting for readers."""
        for leaf in self.leaves:
            leaf.pauses += 1

    def resume(self) -> None:
        for leaf in self.leaves:
            leaf.pauses -= 1
            if not leaf.pauses:
                leaf.dispatch_soon()

    def dispatch_soon(self) -> None:  # noqa: B027 - An ensemble has no queue of this kind.
        """Look at the queue again in the event loop's next turn."""

    async def wait_until_idle(self) -> None:
        while self.live:
            await next(reversed(self.live)).wait_until_released()

    @abstractmethod
    def withdraw(self, call: Call) -> None:
        """The call was answered early: start no more of its work, and tell what is running."""

    @abstractmethod
    def credit(self, call: Call, count: int, size: int) -> None:
        """The call's window has grown by so many responses and bytes."""

    @abstractmethod
    def obstacles(self, call: Call) -> list[Call] | None:
        """The streams that must move before this call can, or None if it needs none to."""

    @abstractmethod
    def blockers(self) -> list[Call]:
        """The calls that other requests are waiting for, if those calls may be held up."""

    @abstractmethod
    def _accept(self, call: Call) -> None:
        """Give the call its place. This runs in arrival order, which tasks do not."""

    @abstractmethod
    async def _run(self, call: Call) -> None:
        """Do the work. This is cancelled with the call."""

    @abstractmethod
    async def _stop(self, call: Call) -> None:
        """Wait, whatever is cancelled, until the call's work has stopped."""

    def launch(self, call: Call, nursery: Owner, on_release: Callable[[], None]) -> None:
        self.live[call] = None
        if call.parent is not None:
            call.parent.children[call] = None
        if self.runtime.record is not None:
            self._note_admission(call)
        if self.runtime.tracer is not None:
            self.runtime.tracer.admitted(call)
        if not (self.spec.cached and self._recall(call)):
            self._accept(call)
        if call.depth and call.cause is None:
            refuse_cycle(call)
        nursery.start_soon(self._own, call, on_release, name=self.spec.name)

    def statistics(self) -> ModelStatistics:
        pending = sum(call.started_at is None and call.cause is None for call in self.live)
        spec, counters = self.spec, deepcopy(self.counters)
        live, held = len(self.live), self._tokens_held()
        measures = self._gauges(), self._series()
        return ModelStatistics(spec.name, spec.version, live, pending, held, counters, *measures)

    def snapshot(self, call: Call) -> LiveRequest:
        now = trio.current_time()
        if call.cause is not None:
            state = "stopping"
        else:
            state = "queued" if call.started_at is None else "blocked" if call.full else "running"
        return LiveRequest(
            request=call.number,
            id=call.shown_id,
            model=self.spec.name,
            version=self.spec.version,
            state=state,
            cause=call.cause,
            age=now - call.admitted_at,
            deadline=None if call.deadline == math.inf else call.deadline - now,
            # One from the front door or from its step, and an ensemble's from its gate.
            tokens=1 + bool(self.spec.steps and call.started_at is not None),
            steps=tuple(child.model.snapshot(child) for child in call.children),
        )

    def _recall(self, call: Call) -> bool:
        """Answer from the cache, or else have the call fill it."""
        cache, began = self.runtime.cache, trio.current_time()
        if not cache.limit or self.spec.decoupled or any(m.spec.sequencing for m in self.leaves):
            return False
        key = cache.key(self._load, call.request)
        response = None if key is None else cache.get(key)
        self.counters.observe_lookup(trio.current_time() - began, hit=response is not None)
        if response is None:
            call.cache_key = key
        else:
            call.recall(response)
        return response is not None

    def _note_admission(self, call: Call) -> None:
        deadline = round(call.deadline - self.runtime.opened_at, 6)
        call.note(
            Kind.ADMITTED,
            version=self.spec.version,
            id=call.shown_id or None,
            deadline=None if deadline == math.inf else deadline,
            ensemble=bool(self.spec.steps),
            sequence=self._sequence_of(call),
            cleanup=call.cleanup,
            bytes=call.request.size,
        )

    def _sequence_of(self, call: Call) -> SequenceId | None:
        return None

    def _gauges(self) -> dict[tuple[str, str], float]:
        return {}

    def _series(self) -> tuple[Series, ...]:
        return ()

    def _tokens_held(self) -> int:
        return self.tokens.held

    async def _wind_down(self, call: Call) -> None:
        # A call that gets here unanswered was cancelled by Trio: its deadline, or the engine.
        if call.cause is None:
            if call.overdue:
                call.miss_deadline()
            else:
                call.root.cancel(Cause.SHUTDOWN)
            call.cancel(Cause.DEADLINE if call.overdue else Cause.SHUTDOWN)
        await self._stop(call)

    async def _own(self, call: Call, on_release: Callable[[], None]) -> None:
        try:
            # An instance's work is waited for even after a cancel, so most need no scope.
            if call.deadline == math.inf and not self._acts_on_cancel:
                await self._run(call)
            else:
                with call.scope:
                    await self._run(call)
        finally:
            await self._wind_down(call)
            if call.cancelled_at is not None:
                seconds = trio.current_time() - call.cancelled_at
                self.counters.observe_cancel(seconds)
                if call.recent is not None:
                    call.recent.released_after = seconds
            if self.runtime.record is not None:
                call.note(Kind.RELEASED)
            if self.runtime.tracer is not None:
                self.runtime.tracer.released(call)
            call.request.inputs = []  # Its response may wait a long time for a reader.
            del self.live[call]
            if call.parent is not None:
                del call.parent.children[call]
            call.mark_released()
            on_release()
