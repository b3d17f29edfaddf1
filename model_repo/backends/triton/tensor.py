"""Triton's `Tensor`, which wraps a NumPy array."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercet.model_repo.backends.triton import dlpack
from tercet.model_repo.backends.triton.binding import as_text
from tercet.scheduler import tensors


class Tensor:
    """As in Triton, it shares a contiguous array of numbers, and copies any other at once."""

    __slots__ = ("_array", "_name", "_strings")

    def __init__(self, name: str, array: NDArray[Any]) -> None:
        if type(array) is not np.ndarray:
            if not isinstance(array, np.ndarray | np.generic):
                raise TypeError(f"tensor '{name}' needs a NumPy array, not {type(array).__name__}")
            array = np.asarray(array)
        self._name = name if type(name) is str else as_text(name, "a tensor's name")
        self._array = array if array.flags.c_contiguous else array.copy()
        is_text = array.dtype.kind in "OSUT"
        self._strings = tensors.Tensor.from_numpy(self._name, array) if is_text else None

    @classmethod
    def _received(cls, tensor: tensors.Tensor) -> Tensor:
        self = cls.__new__(cls)
        self._name, self._array = tensor.name, tensor.to_numpy()
        self._strings = tensor if tensor.datatype == "BYTES" else None
        return self

    def _to_send(self) -> tensors.Tensor:
        return self._strings or tensors.Tensor.from_numpy(self._name, self._array)

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> NDArray[Any]:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    @staticmethod
    def from_dlpack(name: str, tensor: object) -> Tensor:
        """Wrap a DLPack capsule, or anything with `__dlpack__`, that is in the CPU's memory."""
        return Tensor(name, dlpack.from_capsule(name, tensor))

    def to_dlpack(self) -> Any:
        return dlpack.to_capsule(self._array)

    def __dlpack__(self, stream: object = None, **options: object) -> Any:
        return dlpack.to_capsule(self._array.copy() if options.get("copy") else self._array)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU, 0


def numpy_to_triton_type(data_type: Any) -> int:
    return tensors.DATATYPES.index(tensors.datatype_of(np.dtype(data_type))) + 1


def checked_tensors(argument: str, given: Iterable[Tensor]) -> list[Tensor]:
    checked = list(given)
    for tensor in checked:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{argument} must hold Tensors, not {type(tensor).__name__}")
    return checked
