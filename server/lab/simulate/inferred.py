"""Works out each model's scheduling settings from what a log shows of it.

A log has no configs, so each figure is the most that was seen. It is exact for a model that was
kept busy, and may be too low for one that was not. A repository's configs replace the figures.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import cycle
from pathlib import Path
from statistics import median, median_low

from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.scheduler.graph import Graph, GraphError
from tercet.scheduler.spec import Batching, ModelSpec, QueuePolicy, StepSpec, TensorSpec
from tercet.scheduler.statistics import Cause
from tercet.server.lab.simulate.configs import read_config
from tercet.server.lab.simulate.recorded import Batch, Recorded

_LEAST_DELAY = 0.001  # A shorter wait is the server's own time.
_ALIKE = 0.8  # Waits that end in an error are a timeout if most are this close to their median.

Step = tuple[str, int]  # This is a model, and which of the ensemble's uses of it.


def infer_specs(
    calls: Mapping[str, Sequence[Recorded]], repository: Path | None
) -> dict[str, ModelSpec]:
    """Return a spec for each model, after those of its steps. Raises `LoadError`."""
    streams = {name for name in calls if any(call.is_stream for call in calls[name])}
    graphs = {name: _steps([c for c in calls[name] if c.is_ensemble], streams) for name in calls}
    uses = {name: [model for model, _ in steps] for name, steps in graphs.items()}
    try:
        names = list(TopologicalSorter(uses).static_order())
    except CycleError as error:
        raise LoadError(Problem(f"ensembles form a cycle: {' -> '.join(error.args[1])}")) from None
    widths = dict.fromkeys(names, 1)  # A step needs an input for each step that it follows.
    for name in reversed(names):
        for (model, _), sources in graphs[name].items():
            widths[model] = max(widths[model], len(sources) or widths[name])

    specs: dict[str, ModelSpec] = {}
    for name in names:
        spec = ModelSpec(name, 1, _tensors(widths[name]), {"y": _tensor("y")})
        if graphs[name]:
            spec = _ensemble(spec, graphs[name], specs)
        else:
            spec = _model(replace(spec, decoupled=name in streams), calls[name])
        specs[name] = spec if repository is None else _configured(spec, repository)
    return specs


def batches_of(calls: Iterable[Recorded]) -> list[Batch]:
    """Return the batches that started, in that order."""
    batches = dict.fromkeys(call.batch for call in calls)
    whole = [b for b in batches if b and b.members and all(c.ended < math.inf for c in b.members)]
    return sorted(whole, key=lambda batch: batch.started)


def _model(spec: ModelSpec, calls: Sequence[Recorded]) -> ModelSpec:
    batches = batches_of(calls)
    spans: dict[int | None, list[tuple[float, float]]] = defaultdict(list)
    for batch in batches:
        # A release is logged a little late, and must not seem to overlap the next batch.
        end = max(call.ended if call.told is None else call.told for call in batch.members)
        spans[batch.instance].append((batch.started, end))
    lives = [(each[0][0], max(end for _, end in each)) for each in spans.values()]
    size = max((len(batch.members) for batch in batches), default=1)
    policy = _queue_policy(calls)
    batching = Batching(delay=_delay(batches, size), default_policy=policy)
    graces = [c.interrupted - c.told for c in calls if c.interrupted and c.told is not None]
    # Inputs of unequal size stay apart only if the log shows that they do.
    mixes = any(len({call.size for call in batch.members}) > 1 for batch in batches)
    return replace(
        spec,
        inputs=_tensors(len(spec.inputs), ragged=mixes or len({c.size for c in calls}) == 1),
        instances=_most_at_once(lives),
        concurrency=max(map(_most_at_once, spans.values()), default=1),
        max_batch_size=size,
        batching=batching if size > 1 or policy != QueuePolicy() else None,
        cancel_grace=max(0, median_low(graces)) if graces else None,
        calls_models=any(call.children for call in calls),
    )


def _most_at_once(spans: Iterable[tuple[float, float]]) -> int:
    most, now = 1, 0
    for _, change in sorted(edge for start, end in spans for edge in ((start, 1), (end, -1))):
        now += change
        most = max(most, now)
    return most


def _delay(batches: Sequence[Batch], size: int) -> float:
    """A batch that is not full waits for the delay, even if its model has nothing else to do."""
    waits = [
        batch.submitted - first.admitted
        for batch in batches
        if len(batch.members) < size and (first := batch.members[0]).found_idle
    ]
    delay = median_low(waits or [0])
    return delay if delay >= _LEAST_DELAY else 0


def _queue_policy(calls: Sequence[Recorded]) -> QueuePolicy:
    failed = [c for c in calls if c.cause is Cause.ERROR and c.batch is None and not c.in_sequence]
    sizes = [call.found_waiting for call in failed if not call.queued]
    size = median_low(sizes or [0])
    if any(call.queued and call.found_waiting >= size for call in calls):
        size = 0  # The queue has taken more, so those were refused for another reason.
    waits = sorted(call.answered - call.admitted for call in failed if call.queued)
    is_timeout = len(waits) > 2 and waits[len(waits) // 4] >= _ALIKE * median(waits)
    return QueuePolicy(size, median(waits) if is_timeout else 0)


def _steps(requests: Sequence[Recorded], streams: set[str]) -> dict[Step, set[Step]]:
    """Return each step of an ensemble, with the steps that always responded before it began."""
    # A step that follows a stream is called for each response, and is still one step.
    before_streams: Counter[str] = Counter()
    for request in requests:
        lines = (child.response_line for child in request.children if child.model in streams)
        first = min(lines, default=math.inf)
        before_streams |= Counter(c.model for c in request.children if c.line < first)

    follows: dict[Step, set[Step]] = {}
    for request in requests:
        calls: dict[Step, list[Recorded]] = defaultdict(list)
        seen: Counter[str] = Counter()
        for child in request.children:
            calls[child.model, min(seen[child.model], before_streams[child.model])].append(child)
            seen[child.model] += 1
        given = {step: sum(len(call.responses) for call in calls[step]) for step in calls}
        for step, own in calls.items():
            earlier = {
                other
                for other in calls
                if calls[other][0].response_line < own[0].line
                and (request.cause is not Cause.DONE or given[other] <= len(own))
            }
            follows[step] = follows.get(step, earlier) & earlier
    return {
        step: earlier.difference(*(follows[other] for other in earlier))
        for step, earlier in follows.items()
    }


def _ensemble(
    spec: ModelSpec, graph: Mapping[Step, set[Step]], specs: Mapping[str, ModelSpec]
) -> ModelSpec:
    order = list(
        TopologicalSorter({step: sorted(graph[step]) for step in sorted(graph)}).static_order()
    )
    written = {step: f"t{index}" for index, step in enumerate(order)}
    written[order[-1]] = "y"  # The engine also runs the steps that feed no output.
    steps, models = [], [specs[name] for name, _ in order]
    for step, model in zip(order, models, strict=True):
        sources = [written[source] for source in sorted(graph[step])] or list(spec.inputs)
        reads = dict(zip(model.inputs, cycle(sources) if model.steps else sources, strict=False))
        steps.append(StepSpec(model.name, None, reads, {"y": written[step]}))
    spec = replace(spec, steps=tuple(steps), decoupled=any(model.decoupled for model in models))
    try:
        Graph(spec, models)
    except GraphError as error:
        raise LoadError(Problem(f"cannot replay the log: {error}")) from None
    return spec


def _configured(spec: ModelSpec, repository: Path) -> ModelSpec:
    try:
        config = read_config(repository / spec.name)
    except (OSError, ValueError) as error:
        message = f"cannot read model '{spec.name}', which the log has: {error}"
        raise LoadError(Problem(message, file=str(repository))) from None
    if spec.steps:
        return replace(spec, max_inflight=config.max_inflight)
    # A model's code may declare batches, streams or concurrency, which only the log then shows.
    batching = config.sequencing.batching if config.sequencing else config.batching
    if batching is not None and config.max_batch_size >= spec.max_batch_size:
        spec = replace(spec, batching=batching, max_batch_size=config.max_batch_size)
    return replace(
        spec,
        instances=max(config.instances, spec.instances),
        concurrency=max(config.concurrency, spec.concurrency),
        cancel_grace=config.cancel_grace,
    )


def _tensor(name: str, *, ragged: bool = False) -> TensorSpec:
    return TensorSpec(name, "UINT8", (-1, -1), optional=True, ragged=ragged)


def _tensors(count: int, *, ragged: bool = False) -> dict[str, TensorSpec]:
    return {name: _tensor(name, ragged=ragged) for name in (f"x{n}" for n in range(count))}
