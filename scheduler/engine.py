"""The front door: every request enters here, and lives in the engine's nursery until released."""

import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.dispatcher import Dispatcher
from tercet.scheduler.ensemble import Ensemble
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.graph import GraphError
from tercet.scheduler.messages import Request
from tercet.scheduler.model import Model
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.stalls import Stalls
from tercet.scheduler.statistics import Cause, EngineStatistics, Reason
from tercet.scheduler.tokens import ByteBudget, Tokens
from tercet.scheduler.validation import prepare


@dataclass(frozen=True, slots=True)
class Limits:
    # These two are for each version of each model.
    max_requests: int = 16384
    max_request_bytes: int = 2 << 30
    slow_reader_timeout: float = 30


class Engine:
    def __init__(self, nursery: trio.Nursery, limits: Limits) -> None:
        self._nursery = nursery
        self._limits = limits
        self._models: dict[str, dict[int, Model]] = {}
        self._failures: set[str] = set()
        self._stalls = Stalls(limits.slow_reader_timeout)
        self._stopping = False
        nursery.start_soon(self._stalls.sweep)

    def add_model(self, spec: ModelSpec) -> Dispatcher:
        """Requests to it wait until an instance is attached."""
        model = Dispatcher(spec, self._stalls, *self._front_door())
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
        model = Ensemble(spec, self._stalls, *self._front_door(), steps)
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

    def infer(self, model: Model, request: Request, deadline: float = math.inf) -> Call:
        """Admit a request at once, or raise `InferenceError`. Use the result in a `with` block."""
        request, batch_size = prepare(model.spec, request)
        if "deadline_ms" in request.parameters:
            allowed = float(request.parameters["deadline_ms"]) / 1000
            deadline = min(deadline, trio.current_time() + allowed)
        size = sum([len(tensor.data) for tensor in request.inputs])
        self._admit(model, size)

        def on_release() -> None:
            model.tokens.give_back()
            model.budget.give_back(size)

        call = Call(model, request, batch_size, deadline=deadline)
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

    def _front_door(self) -> tuple[Tokens, ByteBudget]:
        return Tokens(self._limits.max_requests), ByteBudget(self._limits.max_request_bytes)

    def _all_models(self) -> Iterator[Model]:
        return (model for versions in self._models.values() for model in versions.values())


@asynccontextmanager
async def open_engine(limits: Limits = Limits()) -> AsyncIterator[Engine]:
    """Leaving the block cancels every request, and waits until each is released."""
    async with trio.open_nursery() as nursery:
        engine = Engine(nursery, limits)
        try:
            yield engine
        finally:
            engine.shut_down()
            nursery.cancel_scope.cancel()
