"""The functions of `tercet.cuda`, which a `launch.py` calls. Each `infer` has its own stream."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tercet.model_repo.backends.cuda.driver import Device
from tercet.model_repo.backends.cuda.lease import Array, Lease, Sizes, as_bytes, plain_dtype

T = TypeVar("T")

_device = ContextVar[Device]("device")
_lease = ContextVar[Lease]("lease")


def resident(values: ArrayLike) -> Array:
    """Copy an array to the device for the life of the instance. Call it at the top of the file."""
    if (device := _device.get(None)) is None:
        raise RuntimeError("`resident` works only while a CUDA model's launch.py is being loaded")
    array = np.asarray(values)
    return Array(array.shape, plain_dtype(array.dtype), device.keep(as_bytes(array)), None)


def empty(shape: Sizes, dtype: DTypeLike) -> Array:
    """Allocate an array until `infer` ends. It holds whatever an earlier call left there."""
    return _current().empty(shape, dtype)


async def zeros(shape: Sizes, dtype: DTypeLike) -> Array:
    """Allocate an array of zeros, which lasts until `infer` ends."""
    return await _current().zeros(shape, dtype)


async def upload(values: ArrayLike) -> Array:
    """Copy an array to the device, where it lasts until `infer` ends."""
    return await _current().upload(values)


async def launch(
    kernel: str, *arguments: Any, grid: Sizes, block: Sizes, shared_bytes: int = 0
) -> None:
    """Queue a kernel behind what this call has queued already. It does not wait for the end."""
    await _current().launch(kernel, grid, block, shared_bytes, arguments)


async def download(*arrays: Array) -> list[NDArray[Any]]:
    """Wait for all that this call has queued, and return a copy of each array."""
    return await _current().download(arrays)


def loading(device: Device) -> AbstractContextManager[None]:
    return _setting(_device, device)


def using(lease: Lease) -> AbstractContextManager[None]:
    return _setting(_lease, lease)


@contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _current() -> Lease:
    if (lease := _lease.get(None)) is None:
        raise RuntimeError("`tercet.cuda` works only inside `infer`, in a CUDA model's launch.py")
    return lease
