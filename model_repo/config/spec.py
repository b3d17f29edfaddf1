"""Check a complete config, and turn it into the scheduler's `ModelSpec`."""

import itertools
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tercet.model_repo.backends.parameters import boolean_parameter, whole_parameter
from tercet.model_repo.config.folder import ModelFolder, instance_devices
from tercet.model_repo.config.sequences import read_sequencing
from tercet.model_repo.config.source import to_json
from tercet.model_repo.config.support import FIRST_RESPONSE_HISTOGRAM, check_enums
from tercet.model_repo.config.tensors import datatype_of_field
from tercet.model_repo.ipc.problems import config_error
from tercet.scheduler.schema import PARAMETER, ModelSchema
from tercet.scheduler.spec import (
    Batching,
    ModelSpec,
    QueuePolicy,
    RateLimit,
    Resource,
    StepSpec,
    TensorSpec,
)
from tercet.scheduler.tensors import Shape

MAX_INFLIGHT = 1 << 20


def build_spec(
    config: Any,
    version: int,
    concurrency: int = 1,
    any_shape: Collection[tuple[str, str]] = (),
    folder: Path | None = None,
    *,
    open_ended: bool = False,
) -> ModelSpec:
    """Check a config, fill in its last defaults, and build its spec, or raise `LoadError`."""
    check_enums(config)  # The model may have added to its config since the first check.
    if not (config.input or config.output or open_ended):
        hint = "list its `input` and `output` in config.pbtxt"
        raise config_error(f"model '{config.name}' has no inputs and no outputs", hint=hint)
    if config.max_batch_size < 0:
        raise config_error("'max_batch_size' must be non-negative", "max_batch_size")
    grace, as_json = None, to_json(config)
    if "cancel_grace_ms" in config.parameters:
        if config.platform == "ensemble":
            message = "an ensemble has no instance to free"
            hint = "set it on the models of its steps"
            raise config_error(message, "parameters", "cancel_grace_ms", hint=hint)
        grace = whole_parameter(as_json, "cancel_grace_ms") / 1000
    if (max_inflight := config.ensemble_scheduling.max_inflight_requests) > MAX_INFLIGHT:
        raise config_error(
            f"max_inflight_requests must be at most {MAX_INFLIGHT}; got {max_inflight}",
            "ensemble_scheduling",
            "max_inflight_requests",
            hint="leave it out for the default bound",
        )
    _check_batch_tensors(config)
    sequences = config.HasField("sequence_batching")
    if config.response_cache.enable and (sequences or config.model_transaction_policy.decoupled):
        message = "Response cache does not support sequences, or the decoupled transaction policy"
        raise config_error(message, "response_cache")
    return ModelSpec(
        name=config.name,
        version=version,
        platform=config.platform or config.backend,
        inputs=_tensors(config, "input", any_shape, folder),
        outputs=_tensors(config, "output", any_shape, folder),
        max_batch_size=config.max_batch_size,
        decoupled=config.model_transaction_policy.decoupled,
        batching=_batching(config) if config.HasField("dynamic_batching") else None,
        sequencing=read_sequencing(config, folder) if sequences else None,
        instances=sum(group.count * max(1, len(group.gpus)) for group in config.instance_group),
        rate_limits=_rate_limits(config),
        concurrency=concurrency,
        cancel_grace=grace,
        steps=tuple(itertools.starmap(_step, enumerate(config.ensemble_scheduling.step))),
        max_inflight=max_inflight,
        retry=boolean_parameter(as_json, "safe_to_retry"),
        cached=config.response_cache.enable,
        open_ended=open_ended,
        schema=_schema(config),
        first_response_buckets=_first_response_buckets(config),
        config=config,
    )


def _schema(config: Any) -> ModelSchema | None:
    if PARAMETER not in config.parameters:
        return None
    try:
        return ModelSchema.parse(config.parameters[PARAMETER].string_value)
    except ValueError as error:
        message, hint = f"parameter '{PARAMETER}' is wrong: {error}", "Tercet writes it: remove it"
        raise config_error(message, "parameters", PARAMETER, hint=hint) from None


def _first_response_buckets(config: Any) -> tuple[float, ...]:
    bounds: tuple[float, ...] = ()
    for index, control in enumerate(config.model_metrics.metric_control):
        if control.metric_identifier.family == FIRST_RESPONSE_HISTOGRAM:
            bounds = tuple(control.histogram_options.buckets)
            if not all(a < b for a, b in itertools.pairwise((-math.inf, *bounds, math.inf))):
                message = "a histogram's buckets must be finite, and must rise"
                raise config_error(message, "model_metrics", "metric_control", index)
    return bounds


def ensemble_specs(folder: ModelFolder, versions: list[int]) -> list[ModelSpec]:
    with folder.source.locating():
        return [build_spec(folder.config, version, folder=folder.path) for version in versions]


def _check_batch_tensors(config: Any) -> None:
    inputs = {tensor.name for tensor in config.input}
    for field in ("batch_input", "batch_output"):
        for index, entry in enumerate(getattr(config, field)):
            targets = set(entry.target_name)
            if not config.max_batch_size:
                problem = "needs a max_batch_size above 0"
            elif len(entry.source_input) != 1 or entry.source_input[0] not in inputs:
                problem = f"expects 1 source_input, out of {', '.join(sorted(inputs))}"
            elif field == "batch_output":
                known = targets <= {tensor.name for tensor in config.output}
                problem = "" if targets and known else "must have a target_name that is an output"
            elif datatype_of_field(entry, field, index) not in ("INT32", "FP32"):
                problem = "data type must be TYPE_INT32 or TYPE_FP32"
            else:
                problem = "" if targets - inputs else "must have a target_name that is no input"
            if problem:
                raise config_error(f"{field} {problem}", field, index)


def _tensors(
    config: Any, kind: str, any_shape: Collection[tuple[str, str]], folder: Path | None
) -> dict[str, TensorSpec]:
    batch = (-1,) if config.max_batch_size else ()
    tensors = {}
    for index, tensor in enumerate(getattr(config, kind)):
        name, dims = tensor.name, tuple(tensor.dims)
        if not name:
            raise config_error(f"model {kind} must specify 'name'", kind, index)
        if name in tensors:
            raise config_error(f"model {kind} '{name}' is listed twice", kind, index, "name")
        datatype = datatype_of_field(tensor, kind, index)
        if not dims:
            hint = "for a scalar, use `dims: [1]` with `reshape: { shape: [] }`"
            raise config_error(f"model {kind} '{name}' must specify 'dims'", kind, index, hint=hint)
        _check_dims(dims, kind, index, "dims")
        reshape = None
        if tensor.HasField("reshape"):
            reshape = tuple(tensor.reshape.shape)
            _check_dims(reshape, kind, index, "reshape")
            if _fixed_runs(dims) != _fixed_runs(reshape):
                message = f"model {kind} '{name}' has different size for dims and reshape"
                raise config_error(message, kind, index, "reshape")
            reshape = batch + reshape
        shape = None if (kind, name) in any_shape else batch + dims
        optional = kind == "input" and tensor.optional
        ragged = kind == "input" and tensor.allow_ragged_batch
        labels = _labels(folder, tensor.label_filename, kind, index) if kind == "output" else ()
        tensors[name] = TensorSpec(name, datatype, shape, optional, reshape, ragged, labels)
    return tensors


def _labels(folder: Path | None, name: str, *field: str | int) -> tuple[str, ...]:
    if folder is None or not name:
        return ()
    try:
        return tuple((folder / name).read_text("utf-8-sig", errors="replace").split("\n"))
    except (OSError, ValueError) as error:
        raise config_error(f"cannot read the labels: {error}", *field, "label_filename") from None


def _check_dims(dims: Shape, *field: str | int) -> None:
    if any(dim < 1 and dim != -1 for dim in dims):
        message = "dimension must be integer >= 1, or -1 to indicate a variable-size dimension"
        raise config_error(message, *field)


def _fixed_runs(dims: Shape) -> list[int]:
    """Count the elements before, between and after the free dimensions."""
    cuts = [-1, *(index for index, dim in enumerate(dims) if dim == -1), len(dims)]
    return [math.prod(dims[start + 1 : end]) for start, end in itertools.pairwise(cuts)]


def _batching(config: Any) -> Batching:
    batching, at = config.dynamic_batching, "dynamic_batching"
    if not all(0 < size <= config.max_batch_size for size in batching.preferred_batch_size):
        message = "dynamic batching preferred size must be positive and <= max batch size"
        raise config_error(message, at, "preferred_batch_size")
    levels = batching.priority_levels
    if levels and not 1 <= batching.default_priority_level <= levels:
        message = f"default priority level must be in range [1, {levels}]"
        raise config_error(message, at, "default_priority_level")
    if not all(1 <= level <= levels for level in batching.priority_queue_policy):
        message = f"priority queue policy must have priority level in range [1, {levels}]"
        raise config_error(message, at, "priority_queue_policy")
    policies = {level: _policy(policy) for level, policy in batching.priority_queue_policy.items()}
    default_policy = _policy(batching.default_queue_policy)
    if batching.preserve_ordering:
        if levels > 1:
            conflict = "several priority levels"
        elif any(policy.delay_late for policy in (default_policy, *policies.values())):
            conflict = "the timeout action DELAY"
        elif config.model_transaction_policy.decoupled:
            conflict = "a decoupled model"
        else:
            conflict = ""
        if conflict:
            message = f"preserve_ordering cannot be used with {conflict}"
            raise config_error(message, at, "preserve_ordering")
    if config.max_batch_size and not batching.preferred_batch_size:
        batching.preferred_batch_size.append(config.max_batch_size)
    return Batching(
        preferred_sizes=frozenset(batching.preferred_batch_size),
        delay=batching.max_queue_delay_microseconds / 1e6,
        preserve_ordering=batching.preserve_ordering,
        priority_levels=levels,
        default_priority=batching.default_priority_level,
        default_policy=default_policy,
        policies=policies,
    )


def _policy(policy: Any) -> QueuePolicy:
    return QueuePolicy(
        max_size=policy.max_queue_size,
        timeout=policy.default_timeout_microseconds / 1e6,
        allow_override=policy.allow_timeout_override,
        delay_late=policy.timeout_action == policy.DELAY,
    )


def _rate_limits(config: Any) -> tuple[RateLimit, ...]:
    """Return a limit for each instance in order, unless no group has a `rate_limiter`."""
    if not any(group.HasField("rate_limiter") for group in config.instance_group):
        return ()
    groups = config.instance_group
    return tuple(_rate_limit(g.rate_limiter, gpu) for g in groups for gpu in instance_devices(g))


def _rate_limit(given: Any, device: int) -> RateLimit:
    resources = {
        Resource(resource.name, None if getattr(resource, "global") else device): resource.count
        for resource in given.resources
        if resource.count
    }
    return RateLimit(resources, max(1, given.priority))


def _step(index: int, step: Any) -> StepSpec:
    for field in ("model_name", "input_map", "output_map"):
        if not getattr(step, field):
            message = f"must specify '{field}' in step {index}"
            raise config_error(message, "ensemble_scheduling", "step", index)
    version = None if step.model_version == -1 else step.model_version
    inputs, outputs = sorted(step.input_map.items()), sorted(step.output_map.items())
    return StepSpec(step.model_name, version, dict(inputs), dict(outputs))
