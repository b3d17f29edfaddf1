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
from tests.support.http import probe_body
from tests.support.repos import X_TO_Y, parameter, write_model
from tests.support.server import serve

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


@pytest.mark.parametrize(
    ("config", "files", "expected"),
    [
        ("", "model.pt", ("pytorch", "model.pt")),
        ("", "model.pt model.py", ("python", "model.py")),
        ('backend: "pytorch"', "model.pt model.pt2 model.py", ("pytorch", "model.pt")),
        ('backend: "pytorch" runtime: "model.py"', "model.pt model.py", ("pytorch", "model.py")),
        ('backend: "pytorch" runtime: "model.py"', "model.pt", ("pytorch", "model.pt")),
        ('platform: "pytorch_libtorch"', "model.pt2", ("pytorch", "model.pt2")),
        ('platform: "torch_aoti"', "model.pt", ("pytorch", "model.pt2")),
        ("", "xgboost.ubj", ("fil", "xgboost.ubj")),
        (
            'backend: "fil"' + parameter("model_type", "lightgbm"),
            "xgboost.json",
            ("fil", "model.txt"),
        ),
    ],
)
def test_the_file_of_a_pytorch_or_tree_model(tmp_path, config, files, expected):
    folder = write_model(tmp_path, "model", config)
    for file in files.split():
        (folder / file).touch()
    read = read_folder(folder.parent).config
    assert (read.backend, read.default_model_filename) == expected


@pytest.mark.parametrize(
    ("config", "file", "expected"),
    [
        ('platform: "tensorrt_plan"', "x", "platform 'tensorrt_plan' .*\n.*name: \"tensorrt\""),
        ("", "model.plan", "backend 'tensorrt' .*\n.*model.onnx"),
        ('platform: "tensorflow_savedmodel"', "x", "\n.*tf2onnx.*DIR/tensorflow/model.py"),
        ('backend: "vllm"', "x", "\n.*tercet llm"),
        ('platform: "caffe2_netdef"', "x", "platform 'caffe2_netdef' .*\n.*the backends are"),
    ],
)
def test_a_backend_that_is_lacking_is_refused_with_the_way_forward(
    tmp_path, config, file, expected
):
    with pytest.raises(LoadError, match=expected):
        read_folder(write_scale(tmp_path, "model", file, config))


ADDED = """
import json, numpy as np, triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.y = np.float32(json.loads(args["backend_config"])["cmdline"]["y"].split(","))

    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", self.y)]) for _ in requests]
"""


def test_an_added_backend_serves_its_platform_with_its_settings(tmp_path):
    flags = [f"--backend-directory={tmp_path / 'backends'}"]
    for number, platform in enumerate(["tensorflow_savedmodel", "pytorch_libtorch"]):
        name = platform.partition("_")[0]
        (folder := tmp_path / "backends" / name).mkdir(parents=True)
        (folder / "model.py").write_text(ADDED)
        write_scale(tmp_path, name, "weights", f'platform: "{platform}"')
        flags.append(f"--backend-config={name},y={number},0.5")
    with serve(tmp_path / "models", *flags) as server:
        assert server.http.infer("tensorflow", probe_body()).data() == [0, 0.5]
        assert server.http.infer("pytorch", probe_body()).data() == [1, 0.5]
        assert "has no effect" not in server.output


def test_tritons_own_backend_directory_does_not_replace_our_pytorch(tmp_path):
    (folder := tmp_path / "backends/pytorch").mkdir(parents=True)
    for file in ("model.py", "libtriton_pytorch.so"):
        (folder / file).touch()
    model = write_scale(tmp_path, "model", "model.py", 'backend: "pytorch" runtime: "model.py"')
    read = read_folder(model, options=LoadOptions(backend_directory=folder.parent))
    assert plan_instances(read, 1)[0].factory == BACKENDS["pytorch"].factory
    assert read.backend_file is None


def test_the_row_says_which_settings_reach_its_hosts(tmp_path):
    class Flags:
        backend_config = ("scale,threads=3", "scale,colour=red")
        disable_auto_complete_config = strict_model_config = False
        model_config_name = backend_directory = None

    options = LoadOptions.from_flags(Flags)
    folder = read_folder(write_scale(tmp_path, "model", "factor.txt"), options=options)
    assert plan_instances(folder, 1)[0].settings == {"threads": 3}
    assert list(map(str, options.notes)) == ["--backend-config=scale,colour has no effect"]
