"""Says what a replay takes each model to be, since a log shows that only in part."""

from collections.abc import Iterator

from tercet.scheduler.spec import ModelSpec
from tercet.server.lab.simulate.replay import Replay


def describe(replay: Replay) -> Iterator[str]:
    for name, spec in replay.specs.items():
        yield f"{name}: {_steps(spec) if spec.steps else ', '.join(_traits(spec, replay))}"


def notes(replay: Replay) -> Iterator[str]:
    yield from replay.recording.notes
    if replay.has_sequences:
        yield "a log does not show where sequences end, so their requests are replayed one by one"
    if not any(request.left is not None for request in replay.requests):
        yield "no caller hung up in this log, so no cancel policy has anything to decide"


def _steps(spec: ModelSpec) -> str:
    writers = {step.outputs["y"]: step.model for step in spec.steps}
    parts = []
    for step in spec.steps:
        earlier = [
            writers[source] for source in dict.fromkeys(step.inputs.values()) if source in writers
        ]
        parts.append(f"{step.model} after {' and '.join(earlier)}" if earlier else step.model)
    return f"an ensemble of {', '.join(parts)}"


def _traits(spec: ModelSpec, replay: Replay) -> Iterator[str]:
    profile = replay.profiles[spec.name]
    yield f"{spec.instances} instance{'s' * (spec.instances > 1)}"
    if spec.concurrency > 1:
        yield f"a concurrency of {spec.concurrency}"
    if spec.decoupled:
        yield "streams"
    if (batching := spec.batching) is not None:
        if spec.max_batch_size > 1:
            yield f"batches of up to {spec.max_batch_size}"
        if batching.delay:
            yield f"a queue delay of {1000 * batching.delay:.1f} ms"
        if size := batching.default_policy.max_size:
            yield f"a queue of {size}"
        if timeout := batching.default_policy.timeout:
            yield f"a queue timeout of {1000 * timeout:.0f} ms"
    if profile.was_told:
        yield "heeds cancels" if profile.heeds else "ignores cancels"
    else:
        yield "assumed to heed cancels"
    if profile.guessed:
        yield f"{profile.guessed:,} of {replay.counts[spec.name]:,} service times estimated"
