"""A scenario to explore: the simulator's models and ensembles, with no rates and no service times.

See docs/explanation/explorer.md.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, convert, to_builtins

from tercet.scheduler.instance_state import MIN_UNWIND
from tercet.scheduler.spec import Batching, ModelSpec
from tercet.server.lab.explore.answers import UnequalStreamsError, owed_answers
from tercet.server.lab.simulate import scenario as simulated
from tercet.server.lab.simulate.scenario import Ensemble, Name
from tercet.server.lab.simulate.setup import build_setup, sequencings
from tercet.server.lab.simulate.source import Source, suggestion

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("scenarios/*.toml"))}
MAX_REQUESTS = 4
# A server waits 30 s for a slow reader, and its timer would fire 1,200 times meanwhile.
SLOW_READER_TIMEOUT = 0.2

Few = Annotated[int, Meta(ge=1, le=8)]
Milliseconds = Annotated[float, Meta(ge=0, le=10_000)]
Names = Annotated[tuple[Name, ...], Meta(max_length=4)]


class _Table(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Model(_Table, frozen=True):
    name: Name
    service_ms: Milliseconds = 10  # An instance reports this as its time. The clock does not move.
    responses: Few | None = None
    calls: Names = ()
    cleanup_calls: Names = ()
    instances: Few | None = None
    concurrency: Few | None = None
    max_batch_size: Few | None = None
    max_queue_delay_ms: Milliseconds | None = None
    max_queue_size: Annotated[int, Meta(ge=0, le=8)] | None = None
    queue_timeout_ms: Milliseconds | None = None
    cancel_grace_ms: Milliseconds | None = None
    max_sequences: Few | None = None
    sequence_idle_ms: Milliseconds | None = None
    safe_to_retry: bool = False
    preserve_ordering: bool = False


class Caller(_Table, frozen=True):
    model: Name
    may_leave: bool = False
    deadline_ms: Milliseconds | None = None
    reads_slowly: bool = False
    sequence_length: Annotated[int, Meta(ge=1, le=MAX_REQUESTS)] = 1


class Fault(_Table, frozen=True):
    kind: Literal["crash", "partition", "drain", "error", "reload", "shutdown"]
    model: Name | None = None

    def __post_init__(self) -> None:
        if (self.model is None) != (self.kind == "shutdown"):
            raise ValueError("a shutdown has no `model`, and every other fault needs one")


class Scenario(_Table, frozen=True):
    format: int
    callers: Annotated[tuple[Caller, ...], Meta(min_length=1)]
    models: Annotated[tuple[Model, ...], Meta(min_length=1, max_length=8)]
    ensembles: Annotated[tuple[Ensemble, ...], Meta(max_length=8)] = ()
    faults: Annotated[tuple[Fault, ...], Meta(max_length=8)] = ()
    repository: str | None = None
    events_at_once: Annotated[int, Meta(ge=1, le=8)] = 2


@dataclass(frozen=True, slots=True)
class Setup:
    scenario: Scenario
    specs: Mapping[str, ModelSpec]  # Each ensemble comes after its steps.
    models: Mapping[str, Model]
    has_cycle: bool  # A model's calls lead back to it, so a call may rightly fail.

    @property
    def requests(self) -> int:
        return sum(caller.sequence_length for caller in self.scenario.callers)

    @property
    def longest_wait(self) -> float:
        """The most seconds for which the scheduler has reason to wait for one timer."""
        waits = [MIN_UNWIND, SLOW_READER_TIMEOUT]
        waits += [(caller.deadline_ms or 0) / 1000 for caller in self.scenario.callers]
        for spec in self.specs.values():
            rules = spec.sequencing
            waits += [spec.cancel_grace or 0, *((rules.idle, rules.delay) if rules else ())]
            if batching := (rules or spec).batching:
                waits += [batching.delay, batching.policy(batching.default_priority).timeout]
        return max(waits)


def load_setup(path: Path) -> Setup:
    """Read and check a scenario file. Raises `LoadError`."""
    source = Source.read(path)
    scenario = source.parse(Scenario)
    models = {model.name: model for model in scenario.models}
    specs = {
        name: _adjusted(spec, models[name]) if name in models else spec
        for name, spec in _build_specs(source, scenario).items()
    }
    setup = Setup(scenario, specs, models, _has_cycle(specs, models))
    _check(source, setup)
    return setup


def _build_specs(source: Source, scenario: Scenario) -> Mapping[str, ModelSpec]:
    """The simulator refuses calls that form a cycle, so it is given each callee as a caller's."""
    known = [each.name for each in scenario.models] + [each.name for each in scenario.ensembles]
    names = [caller.model for caller in scenario.callers]
    tables = []
    for index, model in enumerate(scenario.models):
        table = to_builtins(model) | {"service_ms": model.service_ms}
        for key in ("calls", "cleanup_calls"):
            for callee in table.pop(key, ()):
                if callee not in known and scenario.repository is None:
                    message, hint = f"there is no model {callee!r}", suggestion(callee, known)
                    raise source.error(message, "models", index, key, hint=hint)
                names.append(callee)
        tables.append({k: v for k, v in table.items() if k in simulated.Model.__struct_fields__})
    whole = simulated.Scenario(
        format=scenario.format,
        duration_s=1,
        callers=tuple(simulated.Callers(model=name, rate=1) for name in names),
        models=convert(tables, tuple[simulated.Model, ...]),
        ensembles=scenario.ensembles,
        repository=scenario.repository,
    )
    return build_setup(source, whole).specs


def _adjusted(spec: ModelSpec, model: Model) -> ModelSpec:
    calls_models = bool(model.calls or model.cleanup_calls)
    spec = replace(spec, calls_models=calls_models, retry=spec.retry or model.safe_to_retry)
    if not model.preserve_ordering:
        return spec
    rules = spec.sequencing or spec
    batching = replace(rules.batching or Batching(), preserve_ordering=True)
    if spec.sequencing:
        return replace(spec, sequencing=replace(spec.sequencing, batching=batching))
    return replace(spec, batching=batching)


def _has_cycle(specs: Mapping[str, ModelSpec], models: Mapping[str, Model]) -> bool:
    graph = TopologicalSorter({name: [s.model for s in spec.steps] for name, spec in specs.items()})
    for model in models.values():
        graph.add(model.name, *model.calls, *model.cleanup_calls)
    try:
        graph.prepare()
    except CycleError:
        return True
    return False


def _check(source: Source, setup: Setup) -> None:
    scenario, specs, error = setup.scenario, setup.specs, source.error
    if setup.requests > MAX_REQUESTS:
        message = f"a scenario may have at most {MAX_REQUESTS} requests; got {setup.requests}"
        raise error(message, "callers")
    for index, model in enumerate(scenario.models):
        spec = specs.get(model.name)
        if spec and spec.sequencing and (spec.sequencing.iterative or spec.sequencing.states):
            raise error("iterative sequences and implicit state are not explored", "models", index)
        if spec and spec.decoupled and model.preserve_ordering:
            raise error("a stream cannot preserve ordering", "models", index, "preserve_ordering")
        for callee in (*model.calls, *model.cleanup_calls):
            if sequencings(specs, callee):
                message = f"'{callee}' takes sequences, which only callers can send"
                raise error(message, "models", index)
    for index, caller in enumerate(scenario.callers):
        if caller.sequence_length > 1 and not sequencings(specs, caller.model):
            message = f"'{caller.model}' takes no sequences"
            raise error(message, "callers", index, "sequence_length")
        if caller.reads_slowly and not specs[caller.model].decoupled:
            message = f"only a stream can be read slowly, and '{caller.model}' sends none"
            raise error(message, "callers", index, "reads_slowly")
    for name in specs:
        try:
            owed_answers(specs, {n: m.responses for n, m in setup.models.items()}, name, "")
        except UnequalStreamsError:
            raise error(f"'{name}' joins streams of unequal length", "ensembles") from None
    running = [name for name, spec in specs.items() if not spec.steps]
    for index, fault in enumerate(scenario.faults):
        if fault.model is not None and fault.model not in running:
            message = f"callers reach no model {fault.model!r} that has instances"
            raise error(message, "faults", index, "model", hint=suggestion(fault.model, running))
