"""Hypothesis strategies for the tensors that a model says it takes."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tercet.model_repo.config.source import ConfigSource, to_json
from tercet.model_repo.ipc.problems import LoadError
from tercet.scheduler.spec import TensorSpec
from tercet.scheduler.tensors import Shape, dtype_of
from tercet.server.client.base import Arrays
from tercet.server.client.interface import Interface, read_interface
from tercet.server.lab.json_strategies import CHARACTERS, tensor_elements, without_null

Range: TypeAlias = tuple[float, float]
Values: TypeAlias = Range | Mapping[str, Range | st.SearchStrategy[Any]] | None

_BATCH_ELEMENTS = 1 << 20  # Large inputs come in smaller batches than the model allows.


def inputs(
    model: Mapping[str, Any] | str | os.PathLike[str],
    *,
    values: Values = None,
    sizes: tuple[int, int] = (1, 8),
    ragged: bool = False,
) -> st.SearchStrategy[Arrays]:
    """Draw the inputs of one valid request, as arrays by name.

    `model` is its folder, or its config or metadata as parsed JSON. `values` is an inclusive range
    for all numbers, or gives inputs by name a range or a strategy for their elements; without it a
    number is any of its type, NaN included. `sizes` is the range of each free dimension. Inputs
    agree in the free dimensions at the same position, unless `ragged`.
    """
    if not isinstance(model, Mapping):
        path = Path(model)
        model = _read_config(path.parent if path.name == "config.pbtxt" else path)
    return inputs_of(read_interface(model), values, sizes, ragged=ragged)


def _read_config(folder: Path) -> Mapping[str, Any]:
    """Read the `config.pbtxt` in a model's folder as it is written, or raise `ValueError`."""
    try:
        source = ConfigSource.read(folder)
        config = to_json(source.parse())
    except LoadError as error:
        raise ValueError(str(error)) from None
    if not config["input"]:
        problem = "no such file" if source.text is None else "it lists no inputs"
        raise ValueError(
            f"{source.path}: {problem}; for a model that describes itself, "
            "draw from `inputs(server.config(NAME))`"
        )
    return config


def inputs_of(
    interface: Interface, values: Values, sizes: tuple[int, int], *, ragged: bool
) -> st.SearchStrategy[Arrays]:
    """Make the strategy. A bad argument raises `ValueError` now, and not at the first draw."""
    if not 0 <= sizes[0] <= sizes[1]:
        raise ValueError(f"sizes must be (least, most), both zero or more; got {sizes}")
    names = [spec.name for spec in interface.inputs]
    chosen = values if isinstance(values, Mapping) else dict.fromkeys(names, values)
    if unknown := [name for name in chosen if name not in names]:
        raise ValueError(f"the model has no input {unknown[0]!r}; its inputs are {names}")
    elements = {s.name: elements_of(interface, s, chosen.get(s.name)) for s in interface.inputs}
    batches = st.integers(1, _largest_batch(interface, sizes[1]))

    @st.composite
    def model_inputs(draw: st.DrawFn) -> Arrays:
        # Triton refuses a request with no inputs, even where all are optional.
        present = [spec for spec in interface.inputs if not spec.optional or draw(st.booleans())]
        batch = {0: draw(batches)} if interface.max_batch_size else {}
        free, drawn = dict(batch), {}
        for spec in present or interface.inputs[:1]:
            if ragged:
                free = dict(batch)
            for axis, dim in enumerate(spec.published_shape):
                if dim == -1 and axis not in free:
                    free[axis] = draw(st.integers(*sizes))
            shape = tuple(free[a] if d == -1 else d for a, d in enumerate(spec.published_shape))
            shape = within_length(interface, spec, shape)
            # Hypothesis does not know bfloat16.
            dtype = dtype_of("FP32" if spec.datatype == "BF16" else spec.datatype)
            array = draw(
                arrays(dtype, shape, elements=elements[spec.name], fill=elements[spec.name])
            )
            with np.errstate(invalid="ignore"):  # A signalling NaN would warn.
                drawn[spec.name] = array.astype(dtype_of(spec.datatype))
        return drawn

    return model_inputs()


def fit(spec: TensorSpec, wanted: Range) -> Range:
    """Narrow a range to the values of a numeric input's type, or raise `ValueError`."""
    dtype, (low, high) = dtype_of(spec.datatype), wanted
    if not low <= high:
        raise ValueError(f"the range for input {spec.name!r} must run upwards; got {low} to {high}")
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        low, high = max(low, limits.min), min(high, limits.max)
        if low <= high:
            low, high = math.ceil(low), math.floor(high)
    else:
        most = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        low, high = max(low, -most), min(high, most)
        if low <= high:
            low, high = _round_towards(low, most, dtype), _round_towards(high, -most, dtype)
    if low > high:
        raise ValueError(
            f"input {spec.name!r} is {spec.datatype}, which has no value "
            f"from {wanted[0]} to {wanted[1]}"
        )
    return low, high


def _round_towards(value: float, goal: float, dtype: np.dtype[Any]) -> float:
    nearest = dtype.type(value)
    if float(nearest) != value and (float(nearest) < value) == (value < goal):
        nearest = np.nextafter(nearest, dtype.type(goal))
    return float(nearest)


def is_plain(interface: Interface, spec: TensorSpec) -> bool:
    field = interface.schema.inputs.get(spec.name) if interface.schema else None
    return field is not None and field.form != "array"


def within_length(interface: Interface, spec: TensorSpec, shape: Shape) -> Shape:
    """Keep a plain list to the length that its annotation allows."""
    field = interface.schema.inputs.get(spec.name) if interface.schema else None
    if interface.schema is None or field is None or field.form != "list":
        return shape
    schema = without_null(field.schema, interface.schema.definitions)
    length: int = max(shape[-1], schema.get("minItems", 0))
    return (*shape[:-1], min(length, int(schema.get("maxItems", length))))


def elements_of(
    interface: Interface, spec: TensorSpec, chosen: Range | st.SearchStrategy[Any] | None
) -> st.SearchStrategy[Any]:
    if isinstance(chosen, st.SearchStrategy):
        return chosen
    # A number that the config lists in a narrower datatype is drawn as any other of that type.
    is_widest = spec.datatype in ("BYTES", "INT64", "FP64")
    if interface.schema is not None and is_plain(interface, spec) and is_widest:
        numbers = fit(spec, chosen) if chosen and spec.datatype != "BYTES" else None
        schema = interface.schema
        return tensor_elements(schema.inputs[spec.name], schema.definitions, numbers)
    if spec.datatype == "BOOL":
        return st.booleans()
    if spec.datatype == "BYTES":
        return st.text(CHARACTERS).map(str.encode)
    if "INT" in spec.datatype:
        low, high = fit(spec, chosen or (-math.inf, math.inf))
        return st.integers(int(low), int(high))
    bounds = (None, None) if chosen is None else fit(spec, chosen)
    if spec.datatype == "FP16":
        return st.floats(*bounds, width=16)
    return st.floats(*bounds, width=64 if spec.datatype == "FP64" else 32)


def _largest_batch(interface: Interface, size: int) -> int:
    row = sum(
        math.prod(size if dim == -1 else dim for dim in spec.published_shape[1:])
        for spec in interface.inputs
    )
    return max(1, min(interface.max_batch_size, _BATCH_ELEMENTS // max(1, row)))
