"""Reads the scheduling settings in a real repository's configs. No model's code is run."""

from pathlib import Path

from tritonclient.grpc.model_config_pb2 import TYPE_UINT8

from tercet.model_repo.backends.parameters import whole_parameter
from tercet.model_repo.config.folder import read_folder
from tercet.model_repo.config.source import to_json
from tercet.model_repo.config.spec import build_spec
from tercet.scheduler.spec import ModelSpec


def read_config(path: Path) -> ModelSpec:
    """Build the spec of the highest served version. Raises `LoadError` or `OSError`."""
    folder = read_folder(path)
    config = folder.config
    # A model may leave its tensors for its code to declare, and only their names matter here.
    for tensors, name in ((config.input, "x"), (config.output, "y")):
        if not tensors:
            tensors.add(name=name)
        for tensor in tensors:
            tensor.data_type = TYPE_UINT8
            tensor.dims[:] = [-1]
            tensor.ClearField("reshape")
    with folder.source.locating():
        concurrency = whole_parameter(to_json(config), "max_concurrency", 1, least=1)
        return build_spec(config, folder.versions[-1], concurrency, folder=path)
