"""The front door: every request enters here, and lives in the engine's nursery until released."""

import heapq
import math
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

import msgspec
import trio

from tercet.scheduler.call import WINDOW, Call
from tercet.scheduler.dispatcher import Dispatcher
from tercet.scheduler.ensemble import Ensemble
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.events import Event
from tercet.scheduler.family import MAX_DEPTH
from tercet.scheduler.graph import GraphError
from tercet.scheduler.messages import Request
from tercet.scheduler.model import Model, Owner
from tercet.scheduler.policies import CancelPolicy, QueueOrder
from tercet.scheduler.routing import Routing
from tercet.scheduler.runtime import Limits, Runtime, Tracer
from tercet.scheduler.seat import Seat
from tercet.scheduler.sequences import Sequencer
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.statistics import (
    Cause,
    EngineStatistics,
    LiveRequest,
    ModelStatistics,
    Reason,
    RecentCancel,
)
from tercet.scheduler.validation import Prepared, prepare


class Engine:
    def __init__(self, nursery: trio.Nursery, runtime: Runtime) -> None:
        self._nursery = nursery
        self._runtime = runtime
        self._models: dict[str, dict[int, Model]] = {}
        self._failures: set[str] = set()
        self._shelved: set[str] = set()  # Known, and not served.
        self._stopping = False
        nursery.start_soon(runtime.stalls.sweep)

    def add_model(self, spec: ModelSpec) -> Dispatcher:
        """Requests to it wait until an instance is attached."""
        self.install(model := self.create_model(spec))
        return model

    def add_ensemble(self, spec: ModelSpec) -> Ensemble:
        """Its steps' models must have been added. Raises `GraphError`."""
        steps = self.steps_of(spec)
        spec = replace(spec, decoupled=any(step.spec.decoupled for step in steps))
        model = Ensemble(spec, self._runtime, steps)
        self._inherit(model)
        self.install(model)
        return model

    def steps_of(self, spec: ModelSpec) -> tuple[Model, ...]:
        """Raises `GraphError`."""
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
        return tuple(steps)

    def create_model(self, spec: ModelSpec) -> Dispatcher:
        """It is not served until it is installed. Either way, it lasts until it is retired."""
        model = (Sequencer if spec.sequencing else Dispatcher)(spec, self._runtime)
        self._inherit(model)
        self._nursery.start_soon(self._keep_time, model)
        return model

    def install(self, model: Model) -> None:
        """Serve the model, and retire the one that had its name and version."""
        name, version = model.spec.name, model.spec.version
        if (old := self._models.get(name, {}).get(version)) is not None:
            self.retire(old)
        self._models.setdefault(name, {})[version] = model

    def retire(self, model: Model, *, asked_by: Sequence[Call] = ()) -> None:
        """Take the model from the front door. It is `closed` once no request can need it.

        The requests that asked for this are not waited for, and cannot call it any more.
        """
        if model.retired_at is not None:
            return
        name, version = model.spec.name, model.spec.version
        if self._models.get(name, {}).get(version) is model:
            del self._models[name][version]
            if not self._models[name]:
                del self._models[name]
            self._shelved.add(name)
        model.retired_at = self._runtime.admitted + 1
        model.spared = asked_by
        self._runtime.retired[model] = None
        self._nursery.start_soon(self._see_off, model)

    def set_failed(self, name: str, *, failed: bool) -> None:
        """Say whether a model that should be served, or a version of it, is not."""
        self._shelved.add(name)
        if failed:
            self._failures.add(name)
        else:
            self._failures.discard(name)

    def model(self, name: str, version: int | None = None) -> Model:
        """The given version, or the highest. Raises `InferenceError`."""
        if versions := self._models.get(name):
            if model := versions.get(max(versions) if version is None else version):
                return model
            problem = f"version {version} is not found"
        else:
            problem = "has no available versions" if name in self._shelved else "is not found"
        raise InferenceError(f"Request for unknown model: '{name}' {problem}", Code.NOT_FOUND)

    @property
    def names(self) -> list[str]:
        return list(self._models)

    def versions(self, name: str) -> list[int]:
        return sorted(self._models.get(name, ()))

    @property
    def all_ready(self) -> bool:
        return not self._failures and all(m.ready or m.spec.remote for m in self._served())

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
        call = self._admit(model, request, deadline, ordered=ordered, window=window)
        return self._launch(call, self._nursery)

    def call_from_model(
        self,
        sponsors: Sequence[Call],
        name: str,
        version: int | None,
        request: Request,
        *,
        stream: bool,
        blocks: Seat | None = None,
    ) -> Call:
        """Admit what a model asks of another, for the requests that it is running.

        With none, as while it loads, the call is a request of its own. `blocks` is an instance
        that can do nothing until the first response. Raises `InferenceError`.
        """
        parent = max(sponsors, key=lambda sponsor: sponsor.deadline, default=None)
        model = self._callee(name, version, sponsors)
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
        assert isinstance(parent.model, Dispatcher)
        call = self._admit(model, request, parent.deadline, parent=parent)
        call.sponsors, call.depth = sponsors, parent.depth + 1
        if blocks is not None:
            blocks.block_on(call)
        return self._launch(call, parent.model.brood_of(parent))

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
        *,
        ordered: bool = False,
        parent: Call | None = None,
        window: int = WINDOW,
    ) -> Call:
        request, batch_size = (
            request if isinstance(request, Prepared) else prepare(model.spec, request)
        )
        if "deadline_ms" in request.parameters:
            allowed = float(request.parameters["deadline_ms"]) / 1000
            deadline = min(deadline, trio.current_time() + allowed)
        model = model.home_of(request)
        self._take_token(model, request.size)
        return Call(
            model,
            request,
            batch_size,
            parent=parent,
            deadline=deadline,
            window=window,
            ordered=ordered,
        )

    def _launch(self, call: Call, owner: Owner) -> Call:
        model, size = call.model, call.request.size

        def on_release() -> None:
            model.tokens.give_back()
            model.budget.give_back(size)

        model.launch(call, owner, on_release)
        return call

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
        model.tally.failures[Reason.REJECTED] += 1
        raise InferenceError(
            f"Exceeds maximum queue size: model '{model.spec.name}' holds at most {limit}",
            Code.UNAVAILABLE,
        )

    def _served(self) -> Iterator[Model]:
        return (model for versions in self._models.values() for model in versions.values())

    def _all_models(self) -> list[Model]:
        return [*self._served(), *self._runtime.retired]

    def _inherit(self, model: Model) -> None:
        """Counters go on across a reload."""
        for old in self._all_models():
            if (old.spec.name, old.spec.version) == (model.spec.name, model.spec.version):
                model.tally = old.tally
                if isinstance(old, Dispatcher) and isinstance(model, Dispatcher):
                    model.seat_numbers = old.seat_numbers

    async def _keep_time(self, model: Dispatcher) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(model.keep_time)
            await model.closed.wait()
            nursery.cancel_scope.cancel()

    async def _see_off(self, model: Model) -> None:
        while True:
            while callers := self._callers_of(model):
                for call in callers:
                    await call.wait_until_released()
            for ensemble in [other for other in self._runtime.retired if other.holds(model)]:
                await ensemble.closed.wait()  # Until then a parent may call it by name.
            if isinstance(model, Sequencer) and model.spec.name not in self._models:
                model.end_all()
            await model.wait_until_idle()
            if not model.live and not self._callers_of(model):
                break
        del self._runtime.retired[model]
        model.closed.set()

    def _callers_of(self, model: Model) -> list[Call]:
        """The requests that may yet call a retired model."""
        assert model.retired_at is not None
        # A call by name goes to its replacement, so then only an ensemble that holds it counts.
        replaced = model.spec.version in self._models.get(model.spec.name, ())
        return [
            call
            for other in self._all_models()
            if (other.holds(model) if replaced else other.may_call(model))
            for call in other.live
            if other.holds(model)
            or (call.root.number < model.retired_at and call not in model.spared)
        ]

    def _callee(self, name: str, version: int | None, sponsors: Sequence[Call]) -> Model:
        """A request may still call what was served when it came."""
        try:
            return self.model(name, version)
        except InferenceError:
            for old in reversed(self._runtime.retired):
                if (old.spec.name, version or old.spec.version) == (name, old.spec.version) and any(
                    call.root.number < (old.retired_at or 0) and call not in old.spared
                    for call in sponsors
                ):
                    return old
            raise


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
