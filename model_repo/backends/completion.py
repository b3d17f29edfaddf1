"""Check a config against the tensors that a model's file declares, and fill in what it lacks."""

from collections.abc import Sequence

from tercet.model_repo.backends import supplied
from tercet.model_repo.backends.parameters import DEFAULT_BATCH_SIZE
from tercet.model_repo.host.backend import model_dims
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import config_error
from tercet.scheduler.tensors import format_shape, shapes_agree, to_config_type

_TRITON_BATCH_SIZE = 4


def complete_batching(load: link.Load, *, can_batch: bool) -> None:
    """Treat a free first dimension as the batch only if the config or a flag asks for that."""
    config, size = load.config, load.settings.get(DEFAULT_BATCH_SIZE)
    if not load.auto_complete or (config["input"] and config["output"]):
        return
    if not (config["input"] or config["max_batch_size"]):
        if size is None and "dynamic_batching" in config:
            config["max_batch_size"] = _TRITON_BATCH_SIZE
        elif size and can_batch:
            config["max_batch_size"] = size
    if config["max_batch_size"] > 1 and "sequence_batching" not in config:
        config.setdefault("dynamic_batching", {})


def config_entry(
    config: link.Config, name: str, datatype: str, shape: Sequence[int]
) -> link.Config:
    """Return the `input` or `output` for a tensor of the file, whose free dimensions are -1."""
    dims, size = list(shape), config["max_batch_size"]
    if size and dims and (first := dims.pop(0)) != -1 and not first == size == 1:
        raise config_error(
            f"the first dimension of '{name}' is fixed, so the model cannot batch",
            "max_batch_size",
            hint="set max_batch_size to 0, or export the graph with a free first dimension",
        )
    entry = {"name": name, "data_type": to_config_type(datatype), "dims": dims}
    return entry if dims else entry | {"dims": [1], "reshape": {"shape": []}}


def check_entry(
    config: link.Config, kind: str, index: int, found: link.Config, *, any_shape: bool = False
) -> None:
    """Compare one of the config's inputs or outputs with the file's, and fill in what it lacks."""
    tensor, at = config[kind][index], (kind, index)
    name = tensor["name"]
    if tensor["data_type"] == "TYPE_INVALID":
        tensor["data_type"] = found["data_type"]
    if (stated := tensor["data_type"]) != found["data_type"]:
        message = f"configuration expects datatype {stated} for {kind} '{name}', "
        raise config_error(f"{message}model provides {found['data_type']}", *at, "data_type")
    if not tensor["dims"]:
        tensor.update(found)
    flat = supplied.ragged_inputs if kind == "input" else supplied.scattered_outputs
    if any_shape or name in flat(config):  # The model sees a ragged tensor flat.
        return
    if not shapes_agree(model_dims(tensor), model_dims(found)):
        raise config_error(
            f"tensor '{name}': the model expects dims {format_shape(model_dims(found))} "
            f"but the model configuration specifies {format_shape(model_dims(tensor))}",
            *at,
            "dims",
            hint="with a max_batch_size above 0, dims leave out the batch dimension",
        )


def add_entries(load: link.Load, inputs: list[link.Config], outputs: list[link.Config]) -> None:
    """Add the inputs and outputs that the config leaves out, if auto-complete allows."""
    if not load.auto_complete and (inputs or outputs):
        missing = f"the input '{inputs[0]['name']}'" if inputs else "an output"
        raise config_error(f"the config lacks {missing}, and auto-complete is disabled")
    load.config["input"] += inputs
    load.config["output"] += outputs
