"""Tensors of zeros, which stand in where nobody has given a value."""

import math

from tercet.scheduler.tensors import ITEM_SIZES, Shape, Tensor


def size_of_zeros(datatype: str, shape: Shape) -> int:
    return math.prod(shape) * ITEM_SIZES.get(datatype, 4)  # Four zero bytes are an empty string.


def zeros(name: str, datatype: str, shape: Shape) -> Tensor:
    return Tensor(name, datatype, shape, bytes(size_of_zeros(datatype, shape)))
