"""Convert between NumPy's arrays and PyTorch's tensors and lists of strings."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tercet.scheduler.tensors import dtype_of

_DATATYPES = {
    torch.bool: "BOOL",
    torch.uint8: "UINT8",
    torch.uint16: "UINT16",
    torch.uint32: "UINT32",
    torch.uint64: "UINT64",
    torch.int8: "INT8",
    torch.int16: "INT16",
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.float16: "FP16",
    torch.bfloat16: "BF16",
    torch.float32: "FP32",
    torch.float64: "FP64",
}


def datatype_of(dtype: torch.dtype) -> str:
    """Return Triton's name for the type, or PyTorch's if Triton has none."""
    return _DATATYPES.get(dtype, str(dtype))


def to_torch(array: NDArray[Any], device: torch.device) -> torch.Tensor | list[str]:
    if array.dtype == object:
        return list(array.flat)
    array = np.require(array, requirements=["C", "ALIGNED", "WRITEABLE"])
    if array.dtype.name == "bfloat16":  # PyTorch does not know this type of NumPy's.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy(force=True).view(dtype_of("BF16"))
    return tensor.numpy(force=True)
