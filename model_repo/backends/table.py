"""The table of backends, which holds all that the server knows about them.

To add a backend, write a `Backend` subclass (see host/backend.py) beside this file, and add a row
here. The server imports this module, so it must import nothing heavy.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tercet.model_repo.backends.onnx import settings as onnx

PYTHON_RUNTIME = "model.py"  # The `runtime` of a Python-based backend, and the name of its file.


class Format(NamedTuple):
    """A file that a version's folder may hold, and the `platform` that a config calls it."""

    filename: str
    platform: str = ""


@dataclass(frozen=True, slots=True)
class BackendInfo:
    factory: str  # "module:name", which a host imports and calls with its `Load`.
    formats: tuple[Format, ...] = ()  # The first is the default. With none, a model has no file.
    allows_gpu: bool = True
    chooses_device: bool = False  # The host resolves KIND_AUTO, which otherwise means the CPU.
    is_python: bool = False  # Its models are Python code, and may have their own environment.
    optimizations: tuple[str, ...] = ()  # The fields of a config's `optimization` that it reads.
    # Given the names and values of its --backend-config flags, this names those that take effect.
    used_settings: Callable[[dict[str, str]], list[str]] = lambda given: []
    switches: tuple[str, ...] = ()  # These settings are switches, and the rest are whole numbers.


_HERE = "tercet.model_repo.backends"
BACKENDS = {
    "python": BackendInfo(
        f"{_HERE}.python:open_python_model", (Format("model.py"),), is_python=True
    ),
    "onnxruntime": BackendInfo(
        f"{_HERE}.onnx.backend:OnnxBackend",
        (Format("model.onnx", "onnxruntime_onnx"),),
        chooses_device=True,
        optimizations=("graph", "execution_accelerators"),
        used_settings=onnx.used_settings,
        switches=(onnx.SHARED_POOL,),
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
        return replace(
            row, factory=BACKENDS["python"].factory, chooses_device=False, is_python=True
        )
    return row


def model_filenames() -> list[str]:
    return [filename for row in BACKENDS.values() for filename, _ in row.formats]
