"""The front door: every request enters here, and lives in the engine's nursery until released."""

import heapq
import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

import msgspec
import trio

from tercet.scheduler.call import WINDOW, Call
from tercet.scheduler.deadlocks import MAX_DEPTH
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.events import Event
from tercet.scheduler.instance_state import InstanceState
from tercet.scheduler.messages import Request
from tercet.scheduler.model import Model
from tercet.scheduler.policies import CancelPolicy, QueueOrder
from tercet.scheduler.registry import ModelRegistry
from tercet.scheduler.routing import Routing
from tercet.scheduler.runtime import Limits, Runtime, Tracer
from tercet.scheduler.statistics import (
    Cause,
    EngineStatistics,
    LiveRequest,
    ModelStatistics,
    Reason,
    RecentCancel,
)
from tercet.scheduler.validation import Prepared, prepare


class Engine(ModelRegistry):
    def __init__(self, nursery: trio.Nursery, runtime: Runtime) -> None:
        super().__init__(nursery, runtime)
        self._stopping = False
        nursery.start_soon(runtime.stalls.sweep)

    def infer(
        self,
        model: Model,
        request: Request | Prepared,
        deadline: float = math.inf,
        *,
        ordered: bool = False,
        window: int = WINDOW,
    ) -> Call:
        """Admit a request at once, or raise `InferenceError`. Use the result in a `with` block.

        `ordered` is for one of a stream of requests, which no queue order may rearrange.
        """
        if model.retired_at is not None:  # While the request was being read.
            model, request = self._redirect(model, request)
        call, on_release = self._admit(model, request, deadline, None, window, ordered)
        call.model.launch(call, self._nursery, on_release)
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
        """Admit what a model asks of another, for the requests that it is running.

        With none, as while it loads, the call is a request of its own. `blocks` is an instance
        that can do nothing until the first response. A `cleanup` call runs although those requests
        are cancelled. Raises `InferenceError`.
        """
        parent = max(owners, key=lambda owner: owner.deadline, default=None)
        model = self._callee(name, version, owners)
        if model.spec.decoupled and not stream:
            raise InferenceError(
                f"Model {name} is using the decoupled transaction policy, so its responses must be "
                "read as a stream: use `exec(decoupled=True)`, or `context.stream`",
                Code.INTERNAL,
            )
        if parent is None:
            return self.infer(model, request)
        if parent.depth >= MAX_DEPTH:
            message = f"model '{parent.model.spec.name}' cannot call '{name}': calls between models"
            raise InferenceError(f"{message} are nested more than {MAX_DEPTH} deep", Code.INTERNAL)
        assert isinstance(parent.model, DynamicBatcher)
        call, on_release = self._admit(
            model, request, math.inf if cleanup else parent.deadline, parent, cleanup=cleanup
        )
        call.owners, call.depth = owners, parent.depth + 1
        if blocks is not None:
            blocks.block_on(call)
        parent.model.calls_models = True
        # A clean-up call cannot live in its parent's nursery, whose scope may have been left.
        owner = self._nursery if cleanup else parent.model.brood_of(parent)
        call.model.launch(call, owner, on_release)
        if self._runtime.rate_limiter is not None:
            self._runtime.rate_limiter.wake()
        return call

    def shut_down(self) -> None:
        """Cancel every request, and refuse any more."""
        self._stopping = True
        for model in self._all_models():
            for call in list(model.live):
                call.root.cancel(Cause.SHUTDOWN)

    def statistics(self) -> EngineStatistics:
        """A version that is still draining counts with the one that replaced it."""
        merged: dict[tuple[str, int], ModelStatistics] = {}
        for model in self._all_models():
            key, counted = (model.spec.name, model.spec.version), model.statistics()
            merged[key] = merged[key].plus(counted) if key in merged else counted
        return EngineStatistics(tuple(merged.values()))

    def live_requests(self, most: int) -> list[LiveRequest]:
        """The oldest requests that are not yet released, each with its steps."""
        roots = (c for model in self._all_models() for c in model.live if c.parent is None)
        oldest = heapq.nsmallest(most, roots, key=lambda call: call.number)
        return [call.model.snapshot(call) for call in oldest]

    def recent_cancels(self) -> list[RecentCancel]:
        """Copies, newest first."""
        return [replace(cancel) for cancel in reversed(self._runtime.recent_cancels)]

    def _admit(
        self,
        model: Model,
        request: Request | Prepared,
        deadline: float,
        parent: Call | None,
        window: int = WINDOW,
        ordered: bool = False,
        cleanup: bool = False,
    ) -> tuple[Call, Callable[[], None]]:
        """The call, and what gives its token back."""
        request, batch_size = (
            request if isinstance(request, Prepared) else prepare(model.spec, request)
        )
        if "deadline_ms" in request.parameters:
            allowed = float(request.parameters["deadline_ms"]) / 1000
            deadline = min(deadline, trio.current_time() + allowed)
        model, size = model.home_of(request), request.footprint
        self._take_token(model, size)

        def on_release() -> None:
            model.tokens.give_back()
            model.budget.give_back(size)

        call = Call(model, request, batch_size, parent, deadline, window, ordered, cleanup)
        return call, on_release

    def _redirect(
        self, old: Model, request: Request | Prepared
    ) -> tuple[Model, Request | Prepared]:
        name, version = old.spec.name, old.spec.version
        model = self.model(name, version if version in self.versions(name) else None)
        if isinstance(request, Prepared):
            before, after = old.spec, model.spec
            if (before.inputs, before.outputs.keys()) != (after.inputs, after.outputs.keys()):
                outputs = request.request.outputs if request.request.insists else ()
                return model, msgspec.structs.replace(request.request, outputs=outputs)
        return model, request

    def _take_token(self, model: Model, size: int) -> None:
        if self._stopping:
            raise InferenceError("Server is stopping", Code.UNAVAILABLE)
        if not model.tokens.try_take():
            limit = f"{model.tokens.limit} requests (--max-requests)"
        elif not model.budget.try_take(size):
            model.tokens.give_back()
            limit = f"{model.budget.limit} bytes of inputs (--max-request-bytes)"
        else:
            return
        model.counters.failures[Reason.REJECTED] += 1
        raise InferenceError(
            f"Exceeds maximum queue size: model '{model.spec.name}' holds at most {limit}",
            Code.UNAVAILABLE,
        )


@asynccontextmanager
async def open_engine(
    limits: Limits | None = None,
    *,
    record: Callable[[Event], object] | None = None,
    tracer: Tracer | None = None,
    cancel_policy: CancelPolicy | None = None,
    queue_order: QueueOrder | None = None,
    routing: Routing = Routing.LEAST_LOADED,
) -> AsyncIterator[Engine]:
    """Leaving the block cancels every request, and waits until each is released.

    `record` is called with each event, and must not block. With no policy, work stops as soon as
    its caller leaves. With no order, queues are first in, first out.
    """
    async with trio.open_nursery() as nursery:
        runtime = Runtime(limits or Limits(), record, cancel_policy, queue_order, routing, tracer)
        engine = Engine(nursery, runtime)
        try:
            yield engine
        finally:
            engine.shut_down()
            nursery.cancel_scope.cancel()
