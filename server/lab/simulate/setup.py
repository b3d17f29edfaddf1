"""Check a scenario as a whole, and turn its models into the scheduler's specs.

Only a tensor's size matters to a simulation, so each is one row of bytes, whatever a config says.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tercet.model_repo.config.folder import looks_like_model
from tercet.scheduler.graph import Graph, GraphError
from tercet.scheduler.spec import Batching, ModelSpec, Sequencing, StepSpec, TensorSpec
from tercet.server.lab.simulate.configs import read_config
from tercet.server.lab.simulate.scenario import Crash, Ensemble, Model, Reload, Scenario
from tercet.server.lab.simulate.source import Source, suggestion

MAX_SLOTS = 16_384


@dataclass(frozen=True, slots=True)
class Setup:
    source: Source
    scenario: Scenario
    # This has each model that callers reach, after its steps and callees.
    specs: Mapping[str, ModelSpec]
    models: Mapping[str, Model]


def load_setup(path: Path) -> Setup:
    """Read and check a scenario file. Raises `LoadError`."""
    source = Source.read(path)
    return build_setup(source, source.parse(Scenario))


def build_setup(source: Source, scenario: Scenario) -> Setup:
    """Check a scenario as a whole. Raises `LoadError`, which names a line of the source."""
    return _Builder(source, scenario).build()


class _Builder:
    def __init__(self, source: Source, scenario: Scenario) -> None:
        self._source = source
        self._scenario = scenario
        self._models = {model.name: model for model in scenario.models}
        self._ensembles = {ensemble.name: ensemble for ensemble in scenario.ensembles}
        self._folders = self._find_folders()
        self._locations: dict[str, tuple[str, int]] = {}
        self._specs: dict[str, ModelSpec] = {}

    def build(self) -> Setup:
        scenario, error = self._scenario, self._source.error
        for key in ("models", "ensembles"):
            for index, table in enumerate(getattr(scenario, key)):
                if not table.name.isprintable():
                    raise error(f"the name {table.name!r} is not printable", key, index, "name")
                if table.name in self._locations:
                    raise error(f"the name '{table.name}' is used twice", key, index, "name")
                self._locations[table.name] = (key, index)
        for index, callers in enumerate(scenario.callers):
            self._add(callers.model, (), "callers", index, "model")
            if callers.from_s >= scenario.duration_s:
                raise error("these callers start after `duration_s`", "callers", index, "from_s")
        self._check_faults()
        return Setup(self._source, scenario, self._specs, self._models)

    def _find_folders(self) -> dict[str, Path]:
        if self._scenario.repository is None:
            return {}
        root = self._source.path.parent / self._scenario.repository
        try:
            return {e.name: e for e in sorted(root.iterdir()) if e.is_dir() and looks_like_model(e)}
        except (OSError, ValueError) as error:
            hint = "a relative path starts at the scenario's folder"
            message = f"cannot read the repository: {error}"
            raise self._source.error(message, "repository", hint=hint) from None

    def _add(self, name: str, path: tuple[str, ...], *field: str | int) -> None:
        """Add a model and all that it calls. `path` leads to it, and `field` names it."""
        error = self._source.error
        if name in path:
            kind = "models" if self._models.keys() & path else "ensembles"
            raise error(f"{kind} form a cycle: {' -> '.join([*path, name])}", *field)
        if name in self._specs:
            return
        if name in self._ensembles:
            spec = _ensemble_spec(self._ensembles[name])
            field = (*self._locations[name], "steps")
        elif name in self._folders:
            try:
                spec = read_config(self._folders[name])
            except OSError as problem:
                raise error(f"cannot read model '{name}': {problem}", *field) from None
        elif name in self._models:
            spec = ModelSpec(name, 1, {"x": _row("x")}, {"y": _row("y")})
        else:
            hint = suggestion(name, [*self._locations, *self._folders])
            raise error(f"there is no model {name!r}", *field, hint=hint)
        spec = replace(spec, inputs=_rows(spec.inputs), outputs=_rows(spec.outputs), config=None)

        if spec.steps:
            if name in self._models:
                message = f"'{name}' is an ensemble, so its time is that of its steps"
                raise error(message, *self._locations[name])
            for step in spec.steps:
                self._add(step.model, (*path, name), *field)
            self._specs[name] = self._connected(spec, *field)
        elif name in self._models:
            for callee in self._models[name].calls:
                self._add(callee, (*path, name), *self._locations[name], "calls")
                if sequencings(self._specs, callee):
                    message = f"'{callee}' takes sequences, which only callers can send"
                    raise error(message, *self._locations[name], "calls")
            self._specs[name] = self._adjusted(spec, self._models[name])
        else:
            hint = f'add a [[models]] table with name = "{name}" and `service_ms`'
            raise error(f"model '{name}' has no service time", *field, hint=hint)

    def _connected(self, spec: ModelSpec, *field: str | int) -> ModelSpec:
        steps = tuple(self._connect(step) for step in spec.steps)
        models = [self._specs[step.model] for step in steps]
        if spec.name in self._ensembles and any(model.steps for model in models):
            hint = "list the inner ensemble's steps instead, or use `repository`"
            raise self._source.error("a step here cannot be an ensemble", *field, hint=hint)
        decoupled = any(model.decoupled for model in models)
        spec = replace(spec, steps=steps, max_batch_size=0, decoupled=decoupled)
        try:
            Graph(spec, models)
        except GraphError as error:
            raise self._source.error(str(error), *field) from None
        return spec

    def _connect(self, step: StepSpec) -> StepSpec:
        """Give the model whatever tensors the step names, since its code may declare them."""
        spec = self._specs[step.model]
        if not spec.steps:
            inputs, outputs = [*spec.inputs, *step.inputs], [*spec.outputs, *step.outputs]
            self._specs[step.model] = replace(spec, inputs=_rows(inputs), outputs=_rows(outputs))
        return replace(step, version=None)

    def _adjusted(self, spec: ModelSpec, model: Model) -> ModelSpec:
        location = self._locations[model.name]
        if spec.decoupled and model.responses is None:
            message = f"model '{model.name}' is decoupled, so it needs `responses`"
            raise self._source.error(message, *location)
        spec = replace(
            spec,
            decoupled=model.responses is not None,
            instances=model.instances or spec.instances,
            concurrency=model.concurrency or spec.concurrency,
            max_batch_size=model.max_batch_size or spec.max_batch_size,
            batching=_batching(spec.batching, model),
            calls_models=bool(model.calls),
        )
        if spec.sequencing or model.max_sequences or model.sequence_idle_ms is not None:
            spec = replace(spec, batching=None, sequencing=self._sequencing(spec.sequencing, model))
        if spec.instances * spec.concurrency > MAX_SLOTS:
            message = f"`instances` times `concurrency` may be at most {MAX_SLOTS}"
            raise self._source.error(message, *location)
        if model.max_queue_delay_ms and spec.max_batch_size < 2:
            message = "`max_queue_delay_ms` needs a `max_batch_size` above 1"
            raise self._source.error(message, *location, "max_queue_delay_ms")
        if model.cancel_grace_ms is not None:
            return replace(spec, cancel_grace=model.cancel_grace_ms / 1000)
        return spec

    def _sequencing(self, rules: Sequencing | None, model: Model) -> Sequencing:
        for key in ("max_queue_size", "queue_timeout_ms"):
            if getattr(model, key) is not None:
                message = f"a model with sequences has no queue policy, so no `{key}`"
                raise self._source.error(message, *self._locations[model.name], key)
        rules = rules or Sequencing()
        rules = replace(rules, batching=_batching(rules.batching, model))
        if model.max_sequences is not None:
            rules = replace(rules, slots=model.max_sequences, batching=rules.batching or Batching())
        if model.sequence_idle_ms is not None:
            rules = replace(rules, idle=model.sequence_idle_ms / 1000)
        return rules

    def _check_faults(self) -> None:
        error = self._source.error
        running = [name for name, spec in self._specs.items() if not spec.steps]
        for index, fault in enumerate(self._scenario.faults):
            if fault.model not in running:
                message = f"callers reach no model {fault.model!r} that has instances"
                hint = suggestion(fault.model, running)
                raise error(message, "faults", index, "model", hint=hint)
            count = self._specs[fault.model].instances
            if isinstance(fault, Crash) and fault.instance >= count:
                message = f"the instances of '{fault.model}' are numbered 0 to {count - 1}"
                raise error(message, "faults", index, "instance")
            key = "at_s" if isinstance(fault, Crash | Reload) else "from_s"
            if getattr(fault, key) >= self._scenario.duration_s:
                raise error("this fault comes after `duration_s`", "faults", index, key)


def sequencings(specs: Mapping[str, ModelSpec], name: str) -> list[Sequencing]:
    """Return the sequence rules of a model, or of its steps at any depth."""
    names = [name]
    for each in names:
        names += [step.model for step in specs[each].steps if step.model not in names]
    return [rules for each in names if (rules := specs[each].sequencing)]


def _row(name: str) -> TensorSpec:
    return TensorSpec(name, "UINT8", (-1, -1), optional=True)


def _rows(names: Iterable[str]) -> dict[str, TensorSpec]:
    return {name: _row(name) for name in names}


def _ensemble_spec(ensemble: Ensemble) -> ModelSpec:
    """The members of a stage run side by side, and each reads all that the stage before wrote."""
    steps = []
    written = ["x"]
    for number, stage in enumerate(ensemble.stages):
        reads = {f"x{index or ''}": tensor for index, tensor in enumerate(written)}
        written = [f"t{number}.{index}" for index in range(len(stage))]
        for model, tensor in zip(stage, written, strict=True):
            steps.append(StepSpec(model, None, reads, {"y": tensor}))
    inputs, outputs, limit = _rows(["x"]), _rows(written), ensemble.max_inflight_requests
    return ModelSpec(ensemble.name, 1, inputs, outputs, steps=tuple(steps), max_inflight=limit)


def _batching(batching: Batching | None, model: Model) -> Batching | None:
    size, delay = model.max_batch_size, model.max_queue_delay_ms
    if (size, delay, model.max_queue_size, model.queue_timeout_ms) == (None,) * 4:
        return batching
    batching = batching or Batching()
    policy = batching.default_policy
    if size is not None:
        batching = replace(batching, preferred_sizes=frozenset([size]))
    if delay is not None:
        batching = replace(batching, delay=delay / 1000)
    if model.max_queue_size is not None:
        policy = replace(policy, max_size=model.max_queue_size)
    if model.queue_timeout_ms is not None:
        policy = replace(policy, timeout=model.queue_timeout_ms / 1000)
    return replace(batching, default_policy=policy)
