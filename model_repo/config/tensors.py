"""Read a tensor in a config: its data type, and for some, data of its own.

Each function raises `LoadError`. `what` names the tensor in its message.
"""

from pathlib import Path
from typing import Any

from tritonclient.grpc.model_config_pb2 import DataType

from tercet.model_repo.ipc.problems import config_error
from tercet.scheduler.tensors import Shape, from_config_type
from tercet.scheduler.zeros import size_of_zeros

_MAX_SIZE = 2 << 30


def datatype_of_field(tensor: Any, *field: str | int) -> str:
    if not tensor.data_type or tensor.data_type not in DataType.values():
        hint = "add a line such as `data_type: TYPE_FP32`"
        raise config_error("must specify 'data_type'", *field, hint=hint)
    return from_config_type(DataType.Name(tensor.data_type))


def checked_size(what: str, datatype: str, shape: Shape, *field: str | int) -> int:
    if any(dim < 0 for dim in shape):
        raise config_error(f"{what} cannot have a variable-size dimension", *field)
    if (size := size_of_zeros(datatype, shape)) > _MAX_SIZE:
        raise config_error(f"{what} has {size} bytes, over 2 GiB", *field)
    return size


def read_data(what: str, file: Path, datatype: str, size: int, *field: str | int) -> bytes:
    """As in Triton, a longer file is cut to `size`, unless it holds strings."""
    try:
        data = file.read_bytes()
    except (OSError, ValueError) as error:
        raise config_error(f"{what}: {error}", *field) from None
    return data if datatype == "BYTES" else data[:size]
