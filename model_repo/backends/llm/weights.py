"""Read a checkpoint's tensors as fp32, each checked against the shape that its config implies."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tercet.model_repo.backends.llm.checkpoint import Checkpoint
from tercet.model_repo.ipc.problems import LoadError, Problem

_TYPES = ("BF16", "F16", "F32")
_SLICE_VALUES = 1 << 20


class Weights:
    """A checkpoint's tensors. Raises `LoadError`.

    Each read opens its file again, since all that was read from an open file stays in memory.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder = checkpoint.folder
        self._paths: dict[str, Path] = {}
        for path in checkpoint.weight_files:
            with _open(path) as file:
                self._paths |= dict.fromkeys(file.keys(), path)

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def read(self, name: str, *shape: int) -> NDArray[np.float32]:
        return self._rows(name, shape, slice(0, shape[0]))

    def slices(self, name: str, height: int, width: int) -> Iterator[NDArray[np.float32]]:
        """Read a matrix a few rows at a time."""
        step = max(1, _SLICE_VALUES // width)
        for start in range(0, height, step):
            yield self._rows(name, (height, width), slice(start, min(start + step, height)))

    def _rows(self, name: str, shape: tuple[int, ...], rows: slice) -> NDArray[np.float32]:
        problem = "is missing"
        if name in self._paths:
            with _open(self._paths[name]) as file:
                found = file.get_slice(name)
                kind, size = found.get_dtype(), found.get_shape()
                if kind not in _TYPES:
                    problem = f"is {kind}; the types supported are {', '.join(_TYPES)}"
                elif tuple(size) != shape:
                    problem = f"has shape {size}, but config.json implies {list(shape)}"
                else:
                    return np.asarray(found[rows], np.float32)
        raise LoadError(Problem(f"tensor '{name}' {problem}", file=str(self._folder)))


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "numpy")
    except (SafetensorError, OSError) as error:
        hint = "check that the file is whole, and not a Git LFS pointer"
        raise LoadError(Problem(str(error), hint, str(path))) from None
