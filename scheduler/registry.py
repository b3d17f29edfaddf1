"""The models that are served, by name and version, and those that are being unloaded.

A model that is replaced or unloaded is *retired*: no new request finds it. It is *closed* once no
request is in it, and none can call it any more.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.desertion import cancel_deserted
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.scheduler.ensemble import Ensemble
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.graph import GraphError
from tercet.scheduler.model import Model
from tercet.scheduler.runtime import Runtime
from tercet.scheduler.schema import ensemble_schema
from tercet.scheduler.sequence_batcher import SequenceBatcher
from tercet.scheduler.spec import ModelSpec


class ModelRegistry:
    def __init__(self, runtime: Runtime) -> None:
        self._nursery = runtime.nursery
        self._runtime = runtime
        self._models: dict[str, dict[int, Model]] = {}
        self._failures: set[str] = set()
        self._unloaded: set[str] = set()  # These names are known, although they are not served.

    def add_model(self, spec: ModelSpec) -> DynamicBatcher:
        """Create a model and serve it. Its requests wait until an instance is attached."""
        self.install(model := self.create_model(spec))
        return model

    def add_ensemble(self, spec: ModelSpec) -> Ensemble:
        """Serve an ensemble, whose steps' models must have been added. Raises `GraphError`."""
        steps = self.steps_of(spec)
        maps = [
            (s.inputs, s.outputs, m.spec.schema) for s, m in zip(spec.steps, steps, strict=True)
        ]
        schema = ensemble_schema(spec.inputs, spec.outputs, maps)
        spec = replace(spec, decoupled=any(step.spec.decoupled for step in steps), schema=schema)
        model = Ensemble(spec, self._runtime, steps)
        self._inherit_counters(model)
        self.install(model)
        return model

    def steps_of(self, spec: ModelSpec) -> tuple[Model, ...]:
        """Return the model of each step. Raises `GraphError`."""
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

    def create_model(self, spec: ModelSpec) -> DynamicBatcher:
        """Create a model that is not served until `install`. Either way it lasts until `retire`.

        Raises `ResourceError` if the rate limiter could never let it execute.
        """
        grace = self._runtime.limits.cancel_grace
        if grace is not None and spec.cancel_grace is None and not spec.remote:
            spec = replace(spec, cancel_grace=grace)
        model = (SequenceBatcher if spec.sequencing else DynamicBatcher)(spec, self._runtime)
        if model.limiter is not None:
            model.limiter.add_model(model)
        self._inherit_counters(model)
        self._nursery.start_soon(self._run_timer, model)
        return model

    def install(self, model: Model) -> None:
        """Serve the model, and retire the one that had its name and version."""
        name, version = model.spec.name, model.spec.version
        if (old := self._models.get(name, {}).get(version)) is not None:
            self.retire(old)
        self._models.setdefault(name, {})[version] = model
        for old in self._runtime.retired:
            old.reloaded |= (old.spec.name, old.spec.version) == (name, version)

    def retire(self, model: Model, *, asked_by: Sequence[Call] = ()) -> None:
        """Hide the model from new requests. It is `closed` once no request can need it.

        The requests that asked for this are not waited for, and cannot call it any more.
        """
        if model.retired_at is not None:
            return
        name, version = model.spec.name, model.spec.version
        if self._models.get(name, {}).get(version) is model:
            del self._models[name][version]
            if not self._models[name]:
                del self._models[name]
            self._unloaded.add(name)
        model.retired_at = self._runtime.admitted + 1
        model.unloaded_by = asked_by
        self._runtime.retired[model] = None
        cancel_deserted(model.live)
        self._nursery.start_soon(self._close_when_unused, model)

    def set_failed(self, name: str, *, failed: bool) -> None:
        """Say whether a model that should be served, or a version of it, is not."""
        self._unloaded.add(name)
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
            problem = "has no available versions" if name in self._unloaded else "is not found"
        raise InferenceError(f"Request for unknown model: '{name}' {problem}", Code.NOT_FOUND)

    @property
    def names(self) -> list[str]:
        return list(self._models)

    def versions(self, name: str) -> list[int]:
        return sorted(self._models.get(name, ()))

    @property
    def all_ready(self) -> bool:
        return not self._failures and all(m.ready or m.spec.remote for m in self._served())

    def _served(self) -> Iterator[Model]:
        return (model for versions in self._models.values() for model in versions.values())

    def _all_models(self) -> list[Model]:
        return [*self._served(), *self._runtime.retired]

    def _inherit_counters(self, model: Model) -> None:
        """A version keeps its counters across a reload."""
        for old in self._all_models():
            if (old.spec.name, old.spec.version) == (model.spec.name, model.spec.version):
                model.counters = old.counters
                if isinstance(old, DynamicBatcher) and isinstance(model, DynamicBatcher):
                    model.instance_numbers = old.instance_numbers
        model.counters.set_triton_buckets(model.spec.first_response_buckets)

    async def _run_timer(self, model: DynamicBatcher) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(model.run_timer)
            await model.closed.wait()
            nursery.cancel_scope.cancel()
        if model.limiter is not None:
            model.limiter.remove_model(model)

    async def _close_when_unused(self, model: Model) -> None:
        while True:
            while callers := self._callers_of(model):
                for call in callers:
                    await call.wait_until_released()
            for ensemble in [other for other in self._all_models() if other.contains(model)]:
                await ensemble.closed.wait()  # Until then a parent may call it by name.
            if isinstance(model, SequenceBatcher) and model.spec.name not in self._models:
                model.end_all_sequences()
            await model.wait_until_idle()
            if not model.live and not self._callers_of(model):
                break
        del self._runtime.retired[model]
        model.closed.set()

    def _callers_of(self, model: Model) -> list[Call]:
        """The requests that may yet call a retired model."""
        assert model.retired_at is not None
        # A call by name goes to its replacement, so only an ensemble that contains it counts.
        replaced = model.spec.version in self._models.get(model.spec.name, ())
        return [
            call
            for other in self._all_models()
            if (other.contains(model) if replaced else other.may_call(model))
            for call in other.live
            if other.contains(model)
            or (call.root.number < model.retired_at and call not in model.unloaded_by)
        ]

    def _callee(self, name: str, version: int | None, owners: Sequence[Call]) -> Model:
        """Find the model for a child call. A request may call what was served when it came."""
        try:
            return self.model(name, version)
        except InferenceError:
            for old in reversed(self._runtime.retired):
                is_wanted = old.spec.name == name and version in (None, old.spec.version)
                if is_wanted and any(
                    call.root.number < (old.retired_at or 0) and call not in old.unloaded_by
                    for call in owners
                ):
                    return old
            raise
