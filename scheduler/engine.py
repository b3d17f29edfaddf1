"""The scheduler's entrance. It validates each request, takes a token for it and returns a `Call`.

A nursery owns every call. A call with one response can run in its caller's own task. Any other has
a task in the engine's nursery. So does a call that is answered while its work is still stopping.
"""

import heapq
import math
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import msgspec
import trio

from tercet.scheduler.call import Call
from tercet.scheduler.children import MAX_DEPTH
from tercet.scheduler.desertion import cancel_deserted
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.events import Event
from tercet.scheduler.instance_state import InstanceState
from tercet.scheduler.messages import Request
from tercet.scheduler.model import Model
from tercet.scheduler.policies import CallOrder, CancelPolicy
from tercet.scheduler.registry import ModelRegistry
from tercet.scheduler.routing import Routing
from tercet.scheduler.runtime import Limits, Runtime, Tracer
from tercet.scheduler.state import WAITING
from tercet.scheduler.statistics import (
    Cause,
    EngineStatistics,
    LiveRequest,
    ModelStatistics,
    Reason,
    RecentCancel,
)
from tercet.scheduler.validation import Prepared, prepare
from tercet.scheduler.window import WINDOW


class Engine(ModelRegistry):
    _stopping = False

    def infer(
        self,
        model: Model,
        request: Request | Prepared,
        deadline: float = math.inf,
        *,
        in_callers_task: bool = False,
        ordered: bool = False,
        window: int = WINDOW,
    ) -> Call:
        """Admit a request at once, or raise `InferenceError`. Use the result in a `with` block.

        With `in_callers_task` the call gets no task of its own, so the caller must read it at once.
        `ordered` marks one of a stream of requests, which no queue order may rearrange.
        """
        if model.retired_at is not None:  # It was replaced while the request was being read.
            model, request = self._redirect(model, request)
        call = self._new_call(model, request, None, deadline, window, ordered)
        call.model.admit(call)
        if not in_callers_task or call.model.spec.decoupled:  # A stream runs as its caller writes.
            call.start_task()
        return call

    def call_from_model(
        self,
        owners: Sequence[Call],
        name: str,
        version: int | None,
        request: Request,
        *,
        stream: bool,
        blocks: InstanceState | None = None,
        cleanup: bool = False,
    ) -> Call:
        """Admit a child call, which a model makes for the requests that it is running.

        `owners` are those requests. With none, as while a model loads, the call stands alone.
        `blocks` is an instance that can do nothing until the first response. A `cleanup` call runs
        although its owners are cancelled. Raises `InferenceError`.
        """
        model = self._callee(name, version, owners)
        if model.spec.decoupled and not stream:
            raise InferenceError(
                f"Model {name} is using the decoupled transaction policy, so its responses must be "
                "read as a stream: use `exec(decoupled=True)`, or `context.stream`",
                Code.INTERNAL,
            )
        if not owners:
            return self.infer(model, request)
        parent = max(owners, key=lambda owner: owner.deadline)
        if parent.depth >= MAX_DEPTH:
            message = f"model '{parent.model.spec.name}' cannot call '{name}': calls between models"
            raise InferenceError(f"{message} are nested more than {MAX_DEPTH} deep", Code.INTERNAL)
        assert isinstance(parent.model, DynamicBatcher)
        parent.model.calls_models = True
        deadline = math.inf if cleanup else parent.deadline
        call = self._new_call(model, request, parent, deadline, WINDOW, False)
        call.owners, call.depth, call.cleanup = owners, parent.depth + 1, cleanup
        if blocks is not None:
            blocks.block_on(call)
        call.model.admit(call)
        # It may outlive any one of its owners, so it lives in the engine's nursery.
        call.start_task()
        if self._runtime.rate_limiter is not None:
            self._runtime.rate_limiter.wake()
        return call

    def end_cancel_policy(self) -> None:
        """Cancel the requests whose callers have left, and each later one as its caller leaves."""
        self._runtime.cancel_policy = None
        cancel_deserted(self.live_calls())

    def shut_down(self) -> None:
        """Cancel every request, and refuse any more."""
        self._stopping = True
        for call in list(self.live_calls()):
            call.root.cancel(Cause.SHUTDOWN)

    def set_tracer(self, tracer: Tracer | None) -> None:
        """A tracer that is set while calls are live sees their releases too."""
        self._runtime.tracer = tracer

    def statistics(self) -> EngineStatistics:
        """A version that is still draining counts with the one that replaced it."""
        merged: dict[tuple[str, int], ModelStatistics] = {}
        for model in self._all_models():
            key, counted = (model.spec.name, model.spec.version), model.statistics()
            merged[key] = merged[key].plus(counted) if key in merged else counted
        return EngineStatistics(tuple(merged.values()))

    def live_calls(self) -> Iterator[Call]:
        return (call for model in self._all_models() for call in model.live)

    def live_requests(self, most: int) -> list[LiveRequest]:
        """The oldest requests that are not yet released, each with its steps."""
        roots = (call for call in self.live_calls() if call.parent is None)
        return list(map(_snapshot, heapq.nsmallest(most, roots, key=lambda call: call.number)))

    def recent_cancels(self) -> list[RecentCancel]:
        """Return copies, newest first."""
        return [replace(cancel) for cancel in reversed(self._runtime.recent_cancels)]

    def _new_call(
        self,
        model: Model,
        request: Request | Prepared,
        parent: Call | None,
        deadline: float,
        window: int,
        ordered: bool,
    ) -> Call:
        """Validate a request, and count it against its model's limits until its release."""
        prepared = request if isinstance(request, Prepared) else prepare(model.spec, request)
        if (allowed := prepared.request.parameters.get("deadline_ms")) is not None:
            deadline = min(deadline, trio.current_time() + float(allowed) / 1000)
        model, size = model.model_for(prepared.request), prepared.request.footprint
        if self._stopping:
            raise InferenceError("Server is stopping", Code.UNAVAILABLE)
        if not model.tokens.try_take():
            limit = f"{model.tokens.limit} requests (--max-requests)"
        elif not model.budget.try_take(size):
            model.tokens.give_back()
            limit = f"{model.budget.limit} bytes of inputs (--max-request-bytes)"
        else:
            return Call(model, prepared, model.tokens, size, parent, deadline, window, ordered)
        model.counters.observe_failure(Reason.REJECTED, trio.current_time())
        raise InferenceError(
            f"Exceeds maximum queue size: model '{model.spec.name}' holds at most {limit}",
            Code.UNAVAILABLE,
        )

    def _redirect(
        self, old: Model, request: Request | Prepared
    ) -> tuple[Model, Request | Prepared]:
        """Find a retired model's replacement. If their tensors differ, validate again."""
        name, version = old.spec.name, old.spec.version
        model = self.model(name, version if version in self.versions(name) else None)
        if isinstance(request, Prepared):
            before, after = old.spec, model.spec
            if (before.inputs, before.outputs.keys()) != (after.inputs, after.outputs.keys()):
                outputs = request.request.outputs if request.request.named_outputs else ()
                return model, msgspec.structs.replace(request.request, outputs=outputs)
        return model, request


class _EngineWithPolicy(Engine):
    """A request may outlive its caller's task here, so each has a task of its own."""

    def infer(self, *arguments: Any, **options: Any) -> Call:
        call = super().infer(*arguments, **options)
        call.start_task()
        return call


def _snapshot(call: Call) -> LiveRequest:
    now, spec, waits = trio.current_time(), call.model.spec, call.state in WAITING
    state = "queued" if waits else "blocked" if call.full else "running"
    return LiveRequest(
        request=call.number,
        id=call.shown_id,
        model=spec.name,
        version=spec.version,
        state=state if call.cause is None else "stopping",
        cause=call.cause,
        age=now - call.admitted_at,
        deadline=None if call.deadline == math.inf else call.deadline - now,
        # Each call holds its model's token or its step's. A started ensemble holds its gate's too.
        tokens=2 if spec.steps and not waits else 1,
        steps=tuple(map(_snapshot, call.children)),
    )


@asynccontextmanager
async def open_engine(
    limits: Limits | None = None,
    *,
    record: Callable[[Event], object] | None = None,
    tracer: Tracer | None = None,
    cancel_policy: CancelPolicy | None = None,
    queue_order: CallOrder | None = None,
    routing: Routing = Routing.LEAST_LOADED,
) -> AsyncIterator[Engine]:
    """Leaving the block cancels every request, and waits until each is released.

    `record` is called with each event, and must not block. With no cancel policy, work stops as
    soon as its caller leaves. With no queue order, queues are first in, first out.
    """
    async with trio.open_nursery() as nursery:
        runtime = Runtime(
            nursery, limits or Limits(), record, cancel_policy, queue_order, routing, tracer
        )
        nursery.start_soon(runtime.stalls.sweep)
        engine = Engine(runtime) if cancel_policy is None else _EngineWithPolicy(runtime)
        try:
            yield engine
        finally:
            engine.shut_down()
            nursery.cancel_scope.cancel()
            # A call in a task outside this block needs the nursery until it is released.
            with trio.CancelScope(shield=True):
                for call in [call for call in engine.live_calls() if call.in_callers_task]:
                    await call.wait_until_released()
