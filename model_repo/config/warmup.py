"""The batches of a config's `model_warmup`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tercet.model_repo.config.sequences import datatype_of_field
from tercet.model_repo.problems import FieldPath, config_error
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Request
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.tensors import ITEM_SIZES, Tensor
from tercet.scheduler.validation import prepare


@dataclass(frozen=True, slots=True)
class Warmup:
    name: str
    batch: list[Request]
    count: int
    field: FieldPath


def read_warmups(config: Any, spec: ModelSpec, folder: Path) -> list[Warmup]:
    """Raises `LoadError`. As in Triton, a batch of n is n requests of one row each."""
    warmups = []
    for index, sample in enumerate(config.model_warmup):
        field = ("model_warmup", index)
        if sample.batch_size > max(1, spec.max_batch_size):
            message = f"warmup sample '{sample.name}' is larger than the model's max_batch_size"
            raise config_error(message, *field, "batch_size")
        inputs = [
            _tensor(name, sample.inputs[name], spec, folder, (*field, "inputs", name))
            for name in sorted(sample.inputs)
        ]
        # A sample stands in for the scheduler too, so it may give a sequence's own inputs.
        given, states = config.sequence_batching, spec.sequencing.states if spec.sequencing else {}
        own = {
            *(control.name for control in given.control_input),
            *(s.name for s in states.values()),
        }
        supplied = {state.name: state for state in states.values()}
        supplied |= {tensor.name: tensor for tensor in inputs if tensor.name in own}
        try:
            request, _ = prepare(spec, Request([t for t in inputs if t.name not in own]))
            request.inputs += supplied.values()
        except InferenceError as error:
            raise config_error(f"warmup sample '{sample.name}': {error}", *field) from None
        batch = [request] * max(1, sample.batch_size)
        warmups.append(Warmup(sample.name, batch, max(1, sample.count), field))
    return warmups


def _tensor(name: str, given: Any, spec: ModelSpec, folder: Path, field: FieldPath) -> Tensor:
    datatype = datatype_of_field(given, *field)
    if any(dim < 0 for dim in given.dims):
        raise config_error(f"warmup input '{name}' cannot have a variable-size dimension", *field)
    shape = (1, *given.dims) if spec.max_batch_size else tuple(given.dims)
    size = math.prod(shape) * ITEM_SIZES.get(datatype, 4)  # Four zero bytes are an empty string.
    if size > 2 << 30:
        raise config_error(f"warmup input '{name}' has {size} bytes, over 2 GiB", *field)
    if given.input_data_file:
        try:
            data = (folder / "warmup" / given.input_data_file).read_bytes()
        except OSError as error:
            raise config_error(f"warmup input '{name}': {error}", *field) from None
        if datatype != "BYTES":
            data = data[:size]  # Triton takes what it needs from a longer file.
    elif given.random_data and datatype not in ("BOOL", "BYTES"):
        data = np.random.default_rng(0).bytes(size)
    elif given.random_data or given.zero_data:
        data = bytes(size)
    else:
        message = f"warmup input '{name}' needs zero_data, random_data or input_data_file"
        raise config_error(message, *field)
    return Tensor(name, datatype, shape, data)
