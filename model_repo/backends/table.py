"""The table of backends, which holds all that the server knows about them.

To add a backend, write a `Backend` subclass (see host/backend.py) beside this file, and add a row
here. The server imports this module, so it must import nothing heavy.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tercet.model_repo.backends.onnx import settings as onnx
from tercet.model_repo.backends.parameters import DEFAULT_BATCH_SIZE

PYTHON_RUNTIME = "model.py"  # The `runtime` of a Python-based backend, and the name of its file.


class Format(NamedTuple):
    """A file that a version's folder may hold, and the `platform` that a config calls it."""

    filename: str
    platform: str = ""
    model_type: str = ""  # A tree model's config names its format with this parameter.


@dataclass(frozen=True, slots=True)
class BackendInfo:
    factory: str  # "module:name", which a host imports and calls with its `Load`.
    formats: tuple[Format, ...] = ()  # The first is the default. With none, a model has no file.
    allows_gpu: bool = True
    chooses_device: bool = False  # The host resolves KIND_AUTO, which otherwise means the CPU.
    is_python: bool = False  # Its models are written for one of the two Python APIs.
    allows_environment: bool = False  # Its models may have a Python environment of their own.
    optimizations: tuple[str, ...] = ()  # The fields of a config's `optimization` that it reads.
    # Given the names and values of its --backend-config flags, this names those that take effect.
    used_settings: Callable[[dict[str, str]], list[str]] = lambda given: []
    switches: tuple[str, ...] = ()  # These settings are switches, and the rest are whole numbers.


# What to do with a model for one of Triton's backends that Tercet lacks.
WAYS_FORWARD = {
    "tensorrt": "serve the ONNX source of the plan as model.onnx, with `optimization "
    '{ execution_accelerators { gpu_execution_accelerator { name: "tensorrt" } } }`',
    "tensorflow": "convert the model with tf2onnx, and serve it as model.onnx",
    "openvino": "serve the model as model.onnx, with `optimization "
    '{ execution_accelerators { cpu_execution_accelerator { name: "openvino" } } }`',
    "vllm": "serve the model with `tercet llm`, if that supports its family",
    "tensorrtllm": "serve the original checkpoint with `tercet llm`, if that supports its family",
    "dali": "run the pipeline in a Python model, or write it as a CUDA model",
}
# Triton takes these files as the sign of such a backend.
FOREIGN_FILES = {
    "model.plan": "tensorrt",
    "model.savedmodel": "tensorflow",
    "model.graphdef": "tensorflow",
    "model.xml": "openvino",
}

_HERE = "tercet.model_repo.backends"
BACKENDS = {
    "python": BackendInfo(
        f"{_HERE}.python:open_python_model",
        (Format("model.py"),),
        is_python=True,
        allows_environment=True,
    ),
    "onnxruntime": BackendInfo(
        f"{_HERE}.onnx.backend:OnnxBackend",
        (Format("model.onnx", "onnxruntime_onnx"),),
        chooses_device=True,
        optimizations=("graph", "execution_accelerators"),
        used_settings=onnx.used_settings,
        switches=(onnx.SHARED_POOL,),
    ),
    "pytorch": BackendInfo(
        f"{_HERE}.pytorch:open_pytorch_model",
        (
            Format("model.pt", "pytorch_libtorch"),
            Format("model.pt2", "torch_aoti"),
            Format("model.pt2", "pytorch_libtorch"),
            Format(PYTHON_RUNTIME, "pytorch_libtorch"),
            Format("model.pt", "libtorch"),
        ),
        chooses_device=True,
        allows_environment=True,
        used_settings=lambda given: [DEFAULT_BATCH_SIZE],
    ),
    "fil": BackendInfo(
        f"{_HERE}.trees:TreesBackend",
        (
            Format("xgboost.model", model_type="xgboost"),
            Format("xgboost.json", model_type="xgboost_json"),
            Format("xgboost.ubj", model_type="xgboost_ubj"),
            Format("model.txt", model_type="lightgbm"),
            Format("checkpoint.tl", model_type="treelite_checkpoint"),
        ),
    ),
    "cuda": BackendInfo(
        f"{_HERE}.cuda:open_cuda_model", (Format("model.cu"),), chooses_device=True
    ),
    "identity": BackendInfo(f"{_HERE}.identity:IdentityBackend"),
    "llm": BackendInfo(f"{_HERE}.llm:open_llm", allows_gpu=False),
}


def backend_of(config: Any) -> BackendInfo:
    """Return the row for a `ModelConfig`. An ensemble gets an empty one."""
    row = BACKENDS.get(config.backend, BackendInfo(""))
    if config.runtime == PYTHON_RUNTIME:
        return replace(BACKENDS["python"], formats=row.formats)
    return row


def model_filenames() -> list[str]:
    return [format.filename for row in BACKENDS.values() for format in row.formats]
