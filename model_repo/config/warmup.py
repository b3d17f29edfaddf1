"""Build the batches that a config's `model_warmup` describes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tercet.model_repo.config.tensors import checked_size, datatype_of_field, read_data
from tercet.model_repo.ipc.problems import FieldPath, config_error
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Request
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.tensors import Tensor
from tercet.scheduler.validation import prepare


@dataclass(frozen=True, slots=True)
class Warmup:
    name: str
    batch: list[Request]
    count: int
    field: FieldPath


def read_warmups(config: Any, spec: ModelSpec, folder: Path) -> list[Warmup]:
    """Read the samples, or raise `LoadError`. As in Triton, each row is a request of its own."""
    # A sample stands in for the scheduler too, so it may give a sequence's own inputs.
    states = {s.name: s for s in spec.sequencing.states.values()} if spec.sequencing else {}
    own = {*states, *(control.name for control in config.sequence_batching.control_input)}
    warmups = []
    for index, sample in enumerate(config.model_warmup):
        if not sample.batch_size:
            continue
        field = ("model_warmup", index)
        if sample.batch_size > max(1, spec.max_batch_size):
            message = f"warmup sample '{sample.name}' is larger than the model's max_batch_size"
            raise config_error(message, *field, "batch_size")
        inputs = [
            _tensor(name, sample.inputs[name], spec, folder, (*field, "inputs", name))
            for name in sorted(sample.inputs)
        ]
        try:
            request = prepare(spec, Request([t for t in inputs if t.name not in own])).request
        except InferenceError as error:
            raise config_error(f"warmup sample '{sample.name}': {error}", *field) from None
        request.inputs += (states | {t.name: t for t in inputs if t.name in own}).values()
        batch = [request] * sample.batch_size
        warmups.append(Warmup(sample.name, batch, max(1, sample.count), field))
    return warmups


def _tensor(name: str, given: Any, spec: ModelSpec, folder: Path, field: FieldPath) -> Tensor:
    what, datatype = f"warmup input '{name}'", datatype_of_field(given, *field)
    shape = (1, *given.dims) if spec.max_batch_size else tuple(given.dims)
    size = checked_size(what, datatype, shape, *field)
    if given.input_data_file:
        data = read_data(what, folder / "warmup" / given.input_data_file, datatype, size, *field)
    elif given.random_data and datatype not in ("BOOL", "BYTES"):
        data = np.random.default_rng(0).bytes(size)
    elif given.random_data or given.zero_data:
        data = bytes(size)
    else:
        raise config_error(f"{what} needs zero_data, random_data or input_data_file", *field)
    return Tensor(name, datatype, shape, data)
