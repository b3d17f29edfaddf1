"""Check a config's `sequence_batching`, and turn it into the scheduler's `Sequencing`."""

import math
from pathlib import Path
from typing import Any

from tritonclient.grpc.model_config_pb2 import DataType

from tercet.model_repo.config.tensors import checked_size, datatype_of_field, read_data
from tercet.model_repo.ipc.problems import FieldPath, config_error
from tercet.scheduler.spec import Batching, Sequencing
from tercet.scheduler.tensors import Tensor, format_shape, shapes_agree, unpack_strings

_AT = "sequence_batching"
_DEFAULT_IDLE = 1_000_000  # This is Triton's default, in microseconds.
_ID_TYPES = ("UINT64", "INT64", "UINT32", "INT32", "BYTES")


def read_sequencing(config: Any, folder: Path | None) -> Sequencing:
    """Read the settings and fill in their defaults in the config, or raise `LoadError`."""
    given, most = config.sequence_batching, max(1, config.max_batch_size)
    given.max_sequence_idle_microseconds = given.max_sequence_idle_microseconds or _DEFAULT_IDLE
    names = [tensor.name for tensor in config.input]
    for field, attribute in (("control_input", "name"), ("state", "input_name")):
        for index, entry in enumerate(getattr(given, field)):
            if not (name := getattr(entry, attribute)) or name in names:
                message = f"'{name}' is already an input" if name else f"must specify '{attribute}'"
                hint = "the server supplies this tensor, so `input` must not list it"
                raise config_error(message, _AT, field, index, hint=hint if name else "")
            names.append(name)
    batching, slots = None, most
    if given.HasField("oldest"):
        oldest = given.oldest
        if not all(0 < size <= config.max_batch_size for size in oldest.preferred_batch_size):
            message = (
                "sequence batching preferred batch size must be positive and <= max batch size"
            )
            raise config_error(message, _AT, "oldest", "preferred_batch_size")
        if config.max_batch_size and not oldest.preferred_batch_size:
            oldest.preferred_batch_size.append(config.max_batch_size)
        ordered = oldest.preserve_ordering and not config.model_transaction_policy.decoupled
        delay = oldest.max_queue_delay_microseconds / 1e6
        batching = Batching(frozenset(oldest.preferred_batch_size), delay, ordered)
        slots = oldest.max_candidate_sequences if oldest.max_candidate_sequences > 0 else most
    if not 0 <= given.direct.minimum_slot_utilization <= 1:
        message = "sequence batching minimum slot utilization must be in range (0.0, 1.0]"
        raise config_error(message, _AT, "direct", "minimum_slot_utilization")
    return Sequencing(
        slots=slots,
        idle=given.max_sequence_idle_microseconds / 1e6,
        batching=batching,
        delay=given.direct.max_queue_delay_microseconds / 1e6,
        utilization=given.direct.minimum_slot_utilization - 1e-6,  # It has single precision.
        iterative=given.iterative_sequence,
        id_type=_check_controls(given),
        states={
            state.output_name: _first_state(config, state, folder, (_AT, "state", index))
            for index, state in enumerate(given.state)
        },
    )


def _check_controls(given: Any) -> str | None:
    """Check the control inputs, and return the datatype of the id's control, if there is one."""
    id_type, kinds = None, set()
    for index, tensor in enumerate(given.control_input):
        field = (_AT, "control_input", index)
        if len(tensor.control) != 1:
            raise config_error(f"control input '{tensor.name}' must have one control", *field)
        [control] = tensor.control
        kind = control.Kind.Name(control.kind)
        if kind in kinds:
            raise config_error(f"sequence batching specifies multiple {kind} tensors", *field)
        kinds.add(kind)
        pairs = (control.int32_false_true, control.fp32_false_true, control.bool_false_true)
        lengths = sorted(map(len, pairs))
        if control.kind == control.CONTROL_SEQUENCE_CORRID:
            id_type = datatype_of_field(control, *field)
            if id_type not in _ID_TYPES or any(lengths):
                raise config_error(
                    f"{kind} takes only a data_type: TYPE_UINT64, TYPE_INT64, TYPE_UINT32, "
                    "TYPE_INT32 or TYPE_STRING",
                    *field,
                )
        elif lengths != [0, 0, 2]:
            raise config_error(
                f"{kind} must have exactly 2 entries in one of 'int32_false_true', "
                "'fp32_false_true' or 'bool_false_true'",
                *field,
            )
    return id_type


def _first_state(config: Any, state: Any, folder: Path | None, field: FieldPath) -> Tensor:
    name, datatype = state.input_name, datatype_of_field(state, *field)
    if not state.output_name or len(state.initial_state) > 1:
        raise config_error(
            f"state '{name}' needs an output_name, and one initial_state at most", *field
        )
    what, file = f"the initial state of '{name}'", None
    dims = tuple(1 if dim == -1 else dim for dim in state.dims)
    if state.initial_state:
        [initial] = state.initial_state
        field, dims = (*field, "initial_state"), tuple(initial.dims)
        if initial.data_type != state.data_type or not shapes_agree(state.dims[:], list(dims)):
            wanted = f"{DataType.Name(state.data_type)} {format_shape(state.dims)}"
            raise config_error(f"{what} must fit {wanted}", *field)
        if initial.data_file:
            if folder is None:
                raise config_error("an initial state's data_file needs the model's folder", *field)
            file = folder / "initial_state" / initial.data_file
        elif not initial.zero_data:
            raise config_error(f"{what} needs zero_data or data_file", *field)
    size, count = checked_size(what, datatype, dims, *field), math.prod(dims)
    if file is None:
        data = bytes(size)
    else:
        data = read_data(what, file, datatype, size, *field)
        if not (_count_strings(data) == count if datatype == "BYTES" else len(data) == size):
            raise config_error(f"{what} must hold {count} elements", *field)
    return Tensor(name, datatype, (1, *dims) if config.max_batch_size else dims, data)


def _count_strings(data: bytes) -> int | None:
    try:
        return sum(1 for _ in unpack_strings(data))
    except ValueError:
        return None
