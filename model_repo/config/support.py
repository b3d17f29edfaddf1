"""The fields of Triton's config that Tercet does not honour. None is passed over in silence."""

from collections.abc import Iterator
from typing import Any

from tercet.model_repo.backends.table import backend_of
from tercet.model_repo.config.source import is_map
from tercet.model_repo.ipc.problems import FieldPath, Problem, config_error

FIRST_RESPONSE_HISTOGRAM = "nv_inference_first_response_histogram_ms"

_SEE = "docs/reference/differences-from-triton.md lists what is supported"

# Ignoring these fields would change a model's results.
_REFUSED = {
    ("model_operations",),
    ("model_repository_agents",),
    ("input", "is_shape_tensor"),
    ("input", "is_non_linear_format_io"),
    ("output", "is_shape_tensor"),
    ("output", "is_non_linear_format_io"),
    ("instance_group", "passive"),
    ("instance_group", "secondary_devices"),
    ("ensemble_scheduling", "step", "model_namespace"),
}
# These fields only tune speed or metrics.
_WITHOUT_EFFECT = {
    ("cc_model_filenames",),
    ("metric_tags",),
    ("sequence_batching", "state", "use_same_buffer_for_input_output"),
    ("sequence_batching", "state", "use_growable_memory"),
    ("instance_group", "profile"),
    ("instance_group", "host_policy"),
}


def check_support(config: Any) -> list[Problem]:
    """Raise `LoadError` for a field that is refused, and return a note on each without effect."""
    notes, used = [], backend_of(config).optimizations
    for path, _, _ in _set_fields(config, ()):
        names = tuple(part for part in path if isinstance(part, str))
        if names in _REFUSED:
            raise config_error(f"'{'.'.join(names)}' is not supported", *path, hint=_SEE)
        is_optimization = used and len(names) == 2 and names[0] == "optimization"
        if names in _WITHOUT_EFFECT or (is_optimization and names[1] not in used):
            notes.append(Problem(f"'{'.'.join(names)}' has no effect", field=path))
    if config.HasField("optimization") and not used:
        notes.append(Problem("'optimization' has no effect", field=("optimization",)))
    for index, control in enumerate(config.model_metrics.metric_control):
        if (family := control.metric_identifier.family) != FIRST_RESPONSE_HISTOGRAM:
            message = f"'model_metrics' has no effect on the family {family!r}"
            notes.append(Problem(message, field=("model_metrics", "metric_control", index)))
    return notes


def check_enums(config: Any) -> None:
    """Raise `LoadError` for a number that names no value of its enum, which protobuf allows."""
    for path, field, value in _set_fields(config, ()):
        if field.enum_type is not None and value not in field.enum_type.values_by_number:
            hint = f"expected one of {', '.join(field.enum_type.values_by_name)}"
            raise config_error(f"'{field.name}' has the unknown value {value}", *path, hint=hint)


def _set_fields(message: Any, path: FieldPath) -> Iterator[tuple[FieldPath, Any, Any]]:
    """Yield the path, descriptor and value of each field that is set, at any depth outside maps."""
    for field, value in message.ListFields():
        yield (*path, field.name), field, value
        if field.message_type is None or is_map(field):
            continue
        if field.is_repeated:
            for index, item in enumerate(value):
                yield from _set_fields(item, (*path, field.name, index))
        else:
            yield from _set_fields(value, (*path, field.name))
