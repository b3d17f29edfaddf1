"""The bundled kernels' folders, and repositories of models that share the probe's source."""

import shutil
from pathlib import Path

import numpy as np
from tritonclient.utils import np_to_triton_dtype

from tercet.model_repo.repository.manager import EXAMPLES
from tests.support import grpc, repos

SOURCES = sorted(EXAMPLES.parent.glob("*/*/1/model.cu"))
BUNDLED = {source.parents[1].name: source.parents[1] for source in SOURCES}
PROBE = Path(__file__).with_name("probe")
UNTIL_CANCELLED, FOR_EVER, CRASH = -1, -2, -3


def parameters(**values):
    return "".join(repos.parameter(name, value) for name, value in values.items())


def write_kernel(root, name, config, source=None, **values):
    folder = repos.write_model(root, name, 'backend: "cuda"\n' + config + parameters(**values))
    (folder / "model.cu").write_text(source or (PROBE / "model.cu").read_text())
    return folder


def write_probe(root, name, extra="", **values):
    config = "max_batch_size: 8\n" + repos.X_TO_Y + extra
    values = {"device_memory_mb": 1, "pinned_memory_mb": 1} | values
    shutil.copy(PROBE / "launch.py", write_kernel(root, name, config, **values))


def copy_bundled(root, name, as_name=None, extra=""):
    folder = shutil.copytree(BUNDLED[name], root / (as_name or name))
    with (folder / "config.pbtxt").open("a") as config:
        config.write(extra)
    return folder / "1"


def given(**arrays):
    return [grpc.given(name, a, np_to_triton_dtype(a.dtype)) for name, a in arrays.items()]


def arrays_of(result):
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def unit_vectors(count, width, seed=0):
    vectors = np.random.default_rng(seed).standard_normal((count, width), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
