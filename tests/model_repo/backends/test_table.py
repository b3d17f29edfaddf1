"""A new backend is one folder and one row."""

import os

import numpy as np
import pytest

import tercet.testing
from tercet.model_repo.backends.table import BACKENDS, BackendInfo, Format
from tercet.model_repo.config.folder import read_folder
from tercet.model_repo.config.options import LoadOptions
from tercet.model_repo.instances.loading import plan_instances
from tercet.model_repo.ipc.problems import LoadError
from tests.support.repos import X_TO_Y, write_model

SCALE = """
from tercet.model_repo.backends.arrays import join_inputs, split_outputs
from tercet.model_repo.host.backend import Backend, model_file

class ScaleBackend(Backend):
    def initialize(self, config):
        super().initialize(config)
        base = 16 if config["platform"] == "scale_hex" else 10
        self.factor = int(model_file(self.load).read_text(), base)

    def execute(self, session, works):
        outputs = {"y": join_inputs(works, self.config, ())["x"] * self.factor}
        for work, response in zip(works, split_outputs(works, outputs, self.config)):
            session.respond(work, response)
"""
ROW = BackendInfo(
    "scale.backend:ScaleBackend",
    (Format("factor.txt", "scale_decimal"), Format("factor.hex", "scale_hex")),
    allows_gpu=False,
    used_settings=lambda given: ["threads"],
)


@pytest.fixture(autouse=True)
def scale_backend(tmp_path, monkeypatch):
    (tmp_path / "scale").mkdir()
    (tmp_path / "scale" / "backend.py").write_text(SCALE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setitem(BACKENDS, "scale", ROW)


def write_scale(tmp_path, name, file, config=""):
    folder = write_model(tmp_path / "models", name, X_TO_Y + config)
    (folder / file).write_text("10")
    return folder.parent


@pytest.fixture
def server(tmp_path):
    write_scale(tmp_path, "ten", "factor.txt")
    write_scale(tmp_path, "sixteen", "factor.hex")
    with tercet.testing.serve(tmp_path / "models") as server:
        yield server


async def test_its_models_are_recognized_by_their_files_and_served(server):
    x = np.array([1, 2], np.float32)
    assert (await server.infer("ten", {"x": x}))["y"].tolist() == [10, 20]
    assert (await server.infer("sixteen", {"x": x}))["y"].tolist() == [16, 32]


@pytest.mark.parametrize(
    ("config", "file", "expected"),
    [
        ('backend: "scale"', "factor.hex", ("factor.hex", "scale_hex")),
        ('backend: "scale"', "other", ("factor.txt", "scale_decimal")),
        ('platform: "scale_hex"', "factor.txt", ("factor.hex", "scale_hex")),
        ('default_model_filename: "factor.hex"', "factor.txt", ("factor.hex", "scale_hex")),
        ('platform: "scale_hex" default_model_filename: "other"', "other", ("other", "scale_hex")),
    ],
)
def test_the_row_completes_a_config(tmp_path, config, file, expected):
    read = read_folder(write_scale(tmp_path, "model", file, config)).config
    assert (read.backend, read.default_model_filename, read.platform) == ("scale", *expected)


def test_the_row_says_which_devices_it_has(tmp_path):
    folder = write_scale(tmp_path, "model", "factor.txt", "instance_group { kind: KIND_GPU }")
    with pytest.raises(LoadError, match="KIND_GPU is not supported by the backend 'scale'"):
        read_folder(folder)


def test_the_row_says_which_settings_reach_its_hosts(tmp_path):
    class Flags:
        backend_config = ("scale,threads=3", "scale,colour=red")
        disable_auto_complete_config = strict_model_config = False
        model_config_name = backend_directory = None

    options = LoadOptions.from_flags(Flags)
    folder = read_folder(write_scale(tmp_path, "model", "factor.txt"), options=options)
    assert plan_instances(folder, 1)[0].settings == {"threads": 3}
    assert list(map(str, options.notes)) == ["--backend-config=scale,colour has no effect"]
