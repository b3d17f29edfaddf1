"""Read a checkpoint's tensors as fp32, each checked against the shape that its config implies."""

from contextlib import ExitStack
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tercet.model_repo.backends.llm.checkpoint import Checkpoint
from tercet.model_repo.ipc.problems import LoadError, Problem

_TYPES = ("BF16", "F16", "F32")


class Weights:
    """A checkpoint's files, which stay open until `stack` closes. Raises `LoadError`."""

    def __init__(self, checkpoint: Checkpoint, stack: ExitStack) -> None:
        self._folder = checkpoint.folder
        self._files: dict[str, Any] = {}
        for path in checkpoint.weight_files:
            try:
                file = stack.enter_context(safe_open(path, "numpy"))
            except (SafetensorError, OSError) as error:
                hint = "check that the file is whole, and not a Git LFS pointer"
                raise LoadError(Problem(str(error), hint, str(path))) from None
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> NDArray[np.float32]:
        if name not in self._files:
            problem = "is missing"
        elif (found := self._files[name].get_slice(name)).get_dtype() not in _TYPES:
            problem = f"is {found.get_dtype()}; the types supported are {', '.join(_TYPES)}"
        elif tuple(found.get_shape()) != shape:
            problem = f"has shape {found.get_shape()}, but config.json implies {list(shape)}"
        else:
            return np.asarray(self._files[name].get_tensor(name), np.float32)
        raise LoadError(Problem(f"tensor '{name}' {problem}", file=str(self._folder)))
