"""Tensors that the server supplies to a model, or takes from it, and that callers never see."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercet.model_repo.host.session import Work
from tercet.model_repo.ipc.link import Config
from tercet.scheduler.tensors import Shape, dtype_of, from_config_type


def supplied_inputs(config: Config) -> set[str]:
    sequences = config.get("sequence_batching", {})
    return {
        *(control["name"] for control in sequences.get("control_input", ())),
        *(state["input_name"] for state in sequences.get("state", ())),
        *(name for entry in config["batch_input"] for name in entry["target_name"]),
    }


def state_outputs(config: Config) -> list[Config]:
    """Return a sequence's state outputs, in the form of a config's outputs."""
    return [
        {"name": state["output_name"], "data_type": state["data_type"], "dims": state["dims"]}
        for state in config.get("sequence_batching", {}).get("state", ())
    ]


def ragged_inputs(config: Config) -> set[str]:
    return {tensor["name"] for tensor in config["input"] if tensor.get("allow_ragged_batch")}


def scattered_outputs(config: Config) -> dict[str, str]:
    """Map each output that is one flat array for the whole batch to the input that shapes it."""
    entries = config["batch_output"]
    return {name: entry["source_input"][0] for entry in entries for name in entry["target_name"]}


def batch_inputs(config: Config, works: list[Work]) -> dict[str, NDArray[Any]]:
    arrays: dict[str, NDArray[Any]] = {}
    for entry in config["batch_input"]:
        shapes = [shape_of(work, entry["source_input"][0]) for work in works]
        dtype = dtype_of(from_config_type(entry["data_type"]))
        array = np.array(_describe(entry["kind"], shapes), dtype)
        arrays |= dict.fromkeys(entry["target_name"], array)
    return arrays


def shape_of(work: Work, name: str) -> Shape:
    """Return an input's shape. An optional input that is absent has no rows."""
    return next((tensor.shape for tensor in work.request.inputs if tensor.name == name), (0,))


def _describe(kind: str, shapes: list[Shape]) -> Any:
    counts = [math.prod(shape) for shape in shapes]
    items = [shape[1:] for shape in shapes for _ in range(shape[0])]
    match kind.removeprefix("BATCH_"):
        case "ELEMENT_COUNT":
            return counts
        case "ACCUMULATED_ELEMENT_COUNT":
            return np.cumsum(counts)
        case "ACCUMULATED_ELEMENT_COUNT_WITH_ZERO":
            return np.cumsum([0, *counts])
        case "MAX_ELEMENT_COUNT_AS_SHAPE":
            return np.zeros(max(counts))
        case "ITEM_SHAPE":
            return items
    return np.ravel(items)
