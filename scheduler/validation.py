"""Check a request against its model. Errors start with Triton's words, which clients match on."""

import math
from collections.abc import Iterable

import msgspec

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Parameters, Request, SequenceId
from tercet.scheduler.schema import fitted
from tercet.scheduler.spec import ModelSpec, TensorSpec
from tercet.scheduler.tensors import (
    DATATYPES,
    ITEM_SIZES,
    LARGE,
    Shape,
    Tensor,
    data_of,
    description_of,
    format_shape,
    split_strings,
)

MAX_RANK = 32
_MAX_ELEMENTS = 2**56  # NumPy refuses a larger shape even when another dimension is zero.
_LAYOUTS = 256
_MAX_SEQUENCE_ID = 128  # Bytes, as in Triton.
_ID_BITS = {"UINT64": 64, "INT64": 63, "UINT32": 32, "INT32": 31, None: 64}
_UNSIGNED = ("priority", "timeout")
_TRITON_PARAMETERS = ("triton_enable_empty_final_response",)


class Prepared(msgspec.Struct, gc=False):
    request: Request  # As the model will see it.
    batch_size: int


def prepare(spec: ModelSpec, request: Request) -> Prepared:
    """Validate a request, or raise `InferenceError`. Any thread may call this."""
    if request.parameters:
        _check_parameters(spec, request.parameters)
    inputs, named = request.inputs, request.outputs
    layout = (named, *map(description_of, inputs), *map(len, map(data_of, inputs)))
    if (known := spec.layouts.get(layout)) is None:
        for name in named:
            if name not in spec.outputs and not spec.open_ended:
                message = f"unexpected inference output '{name}' for model '{spec.name}'"
                raise InferenceError(message)
        inputs, batch_size = _check_inputs(spec, request)
        known = batch_size, named or (() if spec.open_ended else tuple(spec.outputs)), bool(named)
        if spec.schema is None and spec.outputs.keys() >= {*named} and _is_plain(spec, inputs):
            if len(spec.layouts) >= _LAYOUTS:
                spec.layouts.clear()
            spec.layouts[layout] = known
    batch_size, outputs, is_named = known
    prepared = Request(inputs, outputs, request.id, request.parameters, is_named, request.trace)
    return Prepared(prepared, batch_size)


def is_slow_to_prepare(request: Request) -> bool:
    return any(len(t.data) >= LARGE and t.datatype == "BYTES" for t in request.inputs)


def input_spec(spec: ModelSpec, name: str, datatype: str) -> TensorSpec:
    if name not in spec.inputs:
        if spec.open_ended:
            if datatype not in DATATYPES:
                raise InferenceError(f"input '{name}' has the unknown data type '{datatype}'")
            return TensorSpec(name, datatype, None)
        raise InferenceError(
            f"unexpected inference input '{name}' for model '{spec.name}'; "
            f"its inputs are {_listed(spec.inputs)}"
        )
    return spec.inputs[name]


def sequence_flags(
    spec: ModelSpec, request: Request, batch_size: int
) -> tuple[SequenceId, bool, bool]:
    """A request's sequence, and whether it starts and ends it. Raises `InferenceError`."""
    assert spec.sequencing is not None
    about, id_type = f"inference request to model '{spec.name}'", spec.sequencing.id_type
    if batch_size > 1:
        raise InferenceError(
            f"{about} must specify batch-size 1 due to requirements of sequence batcher"
        )
    if not (sequence := request.parameters.get("sequence_id")):
        raise InferenceError(f"{about} must specify a non-zero or non-empty correlation ID")
    if isinstance(sequence, str):
        fits = id_type in (None, "BYTES") and len(sequence.encode()) <= _MAX_SEQUENCE_ID
    else:
        fits = type(sequence) is int and 0 < sequence < 1 << _ID_BITS.get(id_type, 0)
    if not fits or isinstance(sequence, float):
        text = f"a string of at most {_MAX_SEQUENCE_ID} bytes"
        number = f"an integer from 1 to 2^{_ID_BITS.get(id_type)} - 1"
        expected = {"BYTES": text, None: f"{number}, or {text}"}.get(id_type, number)
        raise InferenceError(f"the sequence_id of an {about} must be {expected}")
    flags = request.parameters
    return sequence, bool(flags.get("sequence_start")), bool(flags.get("sequence_end"))


def reshape_outputs(spec: ModelSpec, outputs: list[Tensor]) -> list[Tensor]:
    return [
        _reshaped(tensor, listed.reshape, listed.shape)
        if (listed := spec.outputs.get(tensor.name))
        else tensor
        for tensor in outputs
    ]


def _reshaped(tensor: Tensor, source: Shape | None, target: Shape | None) -> Tensor:
    """Apply a config's `reshape`: the sizes at the source's -1s fill the target's, in order."""
    if source is None or target is None or len(source) != len(tensor.shape):
        return tensor
    free = (size for size, dim in zip(tensor.shape, source, strict=True) if dim == -1)
    shape = tuple([next(free) if dim == -1 else dim for dim in target])
    if math.prod(shape) != math.prod(tensor.shape):
        return tensor  # An output that ignores its config is passed on as it is, as in Triton.
    return tensor.viewed(tensor.name, shape)


def _check_parameters(spec: ModelSpec, parameters: Parameters) -> None:
    for name, value in parameters.items():
        if name in _UNSIGNED and not (type(value) is int and value >= 0):
            expected = "an integer, zero or more"
        elif name in ("sequence_start", "sequence_end") and type(value) is not bool:
            expected = "true or false"
        elif name == "deadline_ms" and (isinstance(value, bool | str) or not value >= 0):
            expected = "a number of milliseconds, zero or more"
        elif name.startswith("triton_") and name not in _TRITON_PARAMETERS:
            raise InferenceError(
                "parameter keys starting with 'triton_' are reserved for Triton usage and should "
                f"not be specified. Got '{name}' for model '{spec.name}'"
            )
        else:
            continue
        raise InferenceError(
            f"parameter '{name}' for model '{spec.name}' must be {expected}; got {value!r}"
        )


def _check_inputs(spec: ModelSpec, request: Request) -> tuple[list[Tensor], int]:
    given = {t.name: input_spec(spec, t.name, t.datatype) for t in request.inputs}
    inputs = request.inputs
    if spec.schema is not None:
        fields = spec.schema.inputs
        inputs = [
            fitted(t, fields.get(t.name), given[t.name].datatype, given[t.name].published_shape)
            for t in inputs
        ]
    try:
        if not len(given) == len(inputs) == len(spec.inputs):
            _check_names(spec, [tensor.name for tensor in inputs])
        batch_size = _batch_size(spec, inputs) if spec.max_batch_size else 1
        return [_checked(spec, given[t.name], t) for t in inputs], batch_size
    except ValueError as error:
        raise InferenceError(f"[request id: {request.id or '<id_unknown>'}] {error}") from None


def _is_plain(spec: ModelSpec, inputs: list[Tensor]) -> bool:
    """Whether any tensors with the same layout are as good, and pass unchanged."""
    listed = (spec.inputs.get(tensor.name) for tensor in inputs)
    return all(t is not None and t.datatype != "BYTES" and t.reshape is None for t in listed)


def _check_names(spec: ModelSpec, names: list[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"input '{name}' already exists in request for model '{spec.name}'")
        seen.add(name)
    if spec.open_ended:
        return
    required = [name for name, tensor in spec.inputs.items() if not tensor.optional]
    if missing := [name for name in required if name not in names]:
        expected = f"{len(required)} inputs"
        if len(required) < len(spec.inputs):
            expected = f"number of inputs between {len(required)} and {len(spec.inputs)}"
        raise ValueError(
            f"expected {expected} but got {len(names)} inputs for model '{spec.name}'. "
            f"Got input(s) {_listed(names)}, but missing required input(s) {_listed(missing)}. "
            "Please provide all required input(s)."
        )


def _batch_size(spec: ModelSpec, inputs: list[Tensor]) -> int:
    for tensor in inputs:
        if not tensor.shape:
            raise ValueError(
                f"input '{tensor.name}' has no shape but model requires batch dimension "
                f"for '{spec.name}'"
            )
        if tensor.shape[0] != inputs[0].shape[0]:
            raise ValueError(
                f"input '{tensor.name}' batch size does not match other inputs for '{spec.name}'"
            )
    size = inputs[0].shape[0] if inputs else 1
    if not 1 <= size <= spec.max_batch_size:
        bound = f"<= {spec.max_batch_size}" if size > 0 else ">= 1"
        raise ValueError(
            f"inference request batch-size must be {bound} for '{spec.name}'; "
            f"input '{inputs[0].name}' has shape {format_shape(inputs[0].shape)}"
        )
    return size


def _checked(spec: ModelSpec, expected: TensorSpec, tensor: Tensor) -> Tensor:
    name, shape = tensor.name, tensor.shape
    if tensor.datatype != expected.datatype:
        raise ValueError(
            f"inference input '{name}' data-type is '{tensor.datatype}', "
            f"but model '{spec.name}' expects '{expected.datatype}'"
        )
    if shape != expected.shape and not (_is_possible(shape) and expected.allows(shape)):
        note = " NOTE: its first dimension is the batch size." if spec.max_batch_size else ""
        raise ValueError(
            f"unexpected shape for input '{name}' for model '{spec.name}'. Expected "
            f"{format_shape(expected.published_shape)}, got {format_shape(shape)}.{note}"
        )
    count = math.prod(shape)
    if tensor.datatype == "BYTES":
        _check_strings(spec, tensor, count)
    elif len(tensor.data) != (size := count * ITEM_SIZES[tensor.datatype]):
        raise ValueError(
            f"input byte size mismatch for input '{name}' for model '{spec.name}'. "
            f"Expected {size}, got {len(tensor.data)}"
        )
    return _reshaped(tensor, expected.shape, expected.reshape)


def _is_possible(shape: Shape) -> bool:
    return (
        len(shape) <= MAX_RANK
        and min(shape, default=0) >= 0
        and math.prod(filter(None, shape)) <= _MAX_ELEMENTS
    )


def _check_strings(spec: ModelSpec, tensor: Tensor, count: int) -> None:
    where = f"inference input '{tensor.name}' for model '{spec.name}'"
    found = 0
    try:
        for _ in split_strings(memoryview(tensor.data)):
            found += 1
            if found > count:
                break
    except ValueError as error:
        raise ValueError(f"incomplete string data for {where}, {error}") from None
    if found != count:
        got = found if found < count else "more"
        raise ValueError(f"expected {count} string elements for {where}, got {got}")


def _listed(names: Iterable[str]) -> str:
    return "[" + ",".join(f"'{name}'" for name in names) + "]"
