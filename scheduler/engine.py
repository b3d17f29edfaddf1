"""The front door: every request enters here, and lives in the engine's nursery until released."""

import heapq
import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import replace

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.dispatcher import Dispatcher
from tercet.scheduler.ensemble import Ensemble
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.events import Event
from tercet.scheduler.graph import GraphError
from tercet.scheduler.messages import Request
from tercet.scheduler.model import Model
from tercet.scheduler.policies import CancelPolicy, QueueOrder
from tercet.scheduler.runtime import Limits, Runtime
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.statistics import Cause, EngineStatistics, LiveRequest, Reason, RecentCancel
from tercet.scheduler.validation import Prepared, prepare


class Engine:
    def __init__(self, nursery: trio.Nursery, runtime: Runtime) -> None:
        self._nursery = nursery
        self._runtime = runtime
        self._models: dict[str, dict[int, Model]] = {}
        self._failures: set[str] = set()
        self._stopping = False
        nursery.start_soon(runtime.stalls.sweep)

    def add_model(self, spec: ModelSpec) -> Dispatcher:
        """Requests to it wait until an instance is attached."""
        model = Dispatcher(spec, self._runtime)
        self._models.setdefault(spec.name, {})[spec.version] = model
        self._nursery.start_soon(model.keep_time)
        return model

    def add_ensemble(self, spec: ModelSpec) -> Ensemble:
        """Its steps' models must have been added. Raises `GraphError`."""
        steps = []
        for index, step in enumerate(spec.steps):
            try:
                steps.append(self.model(step.model, step.version))
            except InferenceError as error:
                raise GraphError(
                    f"ensemble '{spec.name}' depends on '{step.model}' which is not available: "
                    + error.message.removeprefix("Request for unknown model: "),
                    *("ensemble_scheduling", "step", index, "model_name"),
                ) from None
        spec = replace(spec, decoupled=any(step.spec.decoupled for step in steps))
        model = Ensemble(spec, self._runtime, steps)
        self._models.setdefault(spec.name, {})[spec.version] = model
        return model

    def add_failure(self, name: str) -> None:
        """Record that a model, or a version of it, could not be loaded."""
        self._failures.add(name)

    def model(self, name: str, version: int | None = None) -> Model:
        """The given version, or the highest. Raises `InferenceError`."""
        if versions := self._models.get(name):
            if model := versions.get(max(versions) if version is None else version):
                return model
            problem = f"version {version} is not found"
        else:
            problem = "has no available versions" if name in self._failures else "is not found"
        raise InferenceError(f"Request for unknown model: '{name}' {problem}", Code.NOT_FOUND)

    def versions(self, name: str) -> list[int]:
        return sorted(self._models.get(name, ()))

    @property
    def all_ready(self) -> bool:
        return not self._failures and all(model.ready for model in self._all_models())

    def infer(
        self,
        model: Model,
        request: Request | Prepared,
        deadline: float = math.inf,
        *,
        ordered: bool = False,
    ) -> Call:
        """Admit a request at once, or raise `InferenceError`. Use the result in a `with` block.

        `ordered` is for one of a stream of requests, which no queue order may rearrange.
        """
        request, batch_size = (
            request if isinstance(request, Prepared) else prepare(model.spec, request)
        )
        if "deadline_ms" in request.parameters:
            allowed = float(request.parameters["deadline_ms"]) / 1000
            deadline = min(deadline, trio.current_time() + allowed)
        size = request.size
        self._admit(model, size)

        def on_release() -> None:
            model.tokens.give_back()
            model.budget.give_back(size)

        call = Call(model, request, batch_size, deadline=deadline, ordered=ordered)
        model.launch(call, self._nursery, on_release)
        return call

    def shut_down(self) -> None:
        """Cancel every request, and refuse any more."""
        self._stopping = True
        for model in self._all_models():
            for call in list(model.live):
                call.root.cancel(Cause.SHUTDOWN)

    def statistics(self) -> EngineStatistics:
        return EngineStatistics(tuple(model.statistics() for model in self._all_models()))

    def live_requests(self, most: int) -> list[LiveRequest]:
        """The oldest requests that are not yet released, each with its steps."""
        roots = (c for model in self._all_models() for c in model.live if c.parent is None)
        oldest = heapq.nsmallest(most, roots, key=lambda call: call.number)
        return [call.model.snapshot(call) for call in oldest]

    def recent_cancels(self) -> list[RecentCancel]:
        """Copies, newest first."""
        return [replace(cancel) for cancel in reversed(self._runtime.recent_cancels)]

    def _admit(self, model: Model, size: int) -> None:
        if self._stopping:
            raise InferenceError("Server is stopping", Code.UNAVAILABLE)
        if not model.tokens.try_take():
            limit = f"{model.tokens.limit} requests (--max-requests)"
        elif not model.budget.try_take(size):
            model.tokens.give_back()
            limit = f"{model.budget.limit} bytes of inputs (--max-request-bytes)"
        else:
            return
        model.tally.failures[Reason.REJECTED] += 1
        raise InferenceError(
            f"Exceeds maximum queue size: model '{model.spec.name}' holds at most {limit}",
            Code.UNAVAILABLE,
        )

    def _all_models(self) -> Iterator[Model]:
        return (model for versions in self._models.values() for model in versions.values())


@asynccontextmanager
async def open_engine(
    limits: Limits | None = None,
    *,
    record: Callable[[Event], object] | None = None,
    cancel_policy: CancelPolicy | None = None,
    queue_order: QueueOrder | None = None,
) -> AsyncIterator[Engine]:
    """Leaving the block cancels every request, and waits until each is released.

    `record` is called with each event, and must not block. With no policy, work stops as soon as
    its caller leaves. With no order, queues are first in, first out.
    """
    async with trio.open_nursery() as nursery:
        engine = Engine(nursery, Runtime(limits or Limits(), record, cancel_policy, queue_order))
        try:
            yield engine
        finally:
            engine.shut_down()
            nursery.cancel_scope.cancel()
