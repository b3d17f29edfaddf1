"""One call's use of a stream, and of the memory and flags that go with it.

A stream stays leased until all that was queued on it has ended, even if its callers have gone.
Staged bytes are neither read nor reused until the copy that they belong to has ended.

Arrays are laid end to end in the stream's own memory, and are freed all at once. So nothing
fragments, no call waits for memory while it holds some, and what fits does not depend on the load.
"""

import math
import operator
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Protocol, SupportsIndex

import numpy as np
import trio
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tercet.model_repo.backends.cuda.kernels import Flags, Kernel, Pointer, describe, find_kernel
from tercet.scheduler.errors import Code, InferenceError

Bytes = NDArray[np.uint8]
Sizes = SupportsIndex | Sequence[SupportsIndex]

ALIGNMENT = 256  # cuMemAlloc promises this alignment.
MAX_THREADS, _MAX_BLOCK, _MAX_GRID = 1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535)
# A cancel cannot take back what is queued, and a launch into a full queue blocks with the GIL.
MAX_QUEUED = 32
# A thread makes any copy of this size or more. Otherwise the host's copies, which are slower than
# the bus, would run one at a time however many streams there were.
THREAD_COPY_BYTES = 1 << 20
CANCEL = object()


class DeviceFault(Exception):
    """The context is lost, and only a new process can have another."""


class OutOfMemory(InferenceError):
    pass


class Stream(Protocol):
    """Runs what it is given in order, at some later time. Only `wait` blocks."""

    memory: range
    pinned: Bytes
    flags: NDArray[np.int32]  # These are in host memory that the device can read.
    flags_address: int

    def copy_in(self, address: int, pinned: Bytes) -> None: ...

    def copy_out(self, pinned: Bytes, address: int) -> None: ...

    def clear(self, address: int, size: int) -> None: ...

    def launch(
        self, name: str, grid: Sequence[int], block: Sequence[int], shared: int, arguments: bytes
    ) -> None: ...

    async def wait(self) -> None:
        """Return when all of it has ended. Raises `DeviceFault`. A cancel ends only the wait."""


@dataclass(frozen=True, slots=True)
class Array:
    """A row-major array in device memory. A kernel gets it as a pointer."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    _address: int = field(repr=False)
    _lease: "Lease | None" = field(repr=False)  # A resident array has none.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Lease:
    def __init__(self, stream: Stream, kernels: Mapping[str, Kernel], rows: Sequence[int]) -> None:
        """Lease a stream to a batch. `rows` has each request's rows, or zero with no batching."""
        self._stream = stream
        self._kernels = kernels
        # Each request's flags lie between two of these.
        self._bounds = list(accumulate(rows, initial=1))
        self._present = set(range(len(rows)))
        self._flag_lock = threading.Lock()
        self._lock = trio.StrictFIFOLock()  # One call of a model may have several tasks.
        self._used = self._staged = self._queued = 0
        self._downloads: list[tuple[Bytes, Bytes]] = []
        stream.flags[: self._bounds[-1]] = 0

    def cancel_request(self, member: int) -> None:
        """Raise a request's flags, from any thread. It does nothing once the lease has ended."""
        with self._flag_lock:
            if member in self._present:
                self._present.remove(member)
                self._stream.flags[self._bounds[member] : self._bounds[member + 1]] = 1
                self._stream.flags[0] = not self._present

    async def end(self) -> None:
        """Tell whatever still runs to stop, and wait for it, cancelled or not."""
        for member in range(len(self._bounds) - 1):
            self.cancel_request(member)
        with trio.CancelScope(shield=True):
            async with self._lock:
                await self._settle()

    def empty(self, shape: Sizes, dtype: DTypeLike) -> Array:
        memory, sizes, item = self._stream.memory, _sizes(shape, "a shape"), plain_dtype(dtype)
        start = _aligned(self._used)
        end = start + math.prod(sizes) * item.itemsize
        if end > len(memory):
            raise OutOfMemory(
                f"out of device memory: the request needs at least {end} bytes, and the model "
                f"parameter device_memory_mb allows {len(memory)}"
            )
        self._used = end
        return Array(sizes, item, memory.start + start, self)

    async def zeros(self, shape: Sizes, dtype: DTypeLike) -> Array:
        array = self.empty(shape, dtype)
        async with self._lock:
            if array.size:
                await self._wait_for_queue()
                self._admit()
                self._stream.clear(array._address, array.size * array.dtype.itemsize)
        return array

    async def upload(self, values: ArrayLike) -> Array:
        source = np.asarray(values)
        array = self.empty(source.shape, source.dtype)
        data, done = as_bytes(source), 0
        async with self._lock:
            while done < data.size:
                staged = await self._stage(data.size - done)
                await _copy(staged, data[done : done + staged.size])
                self._admit()
                self._stream.copy_in(array._address + done, staged)
                done += staged.size
        return array

    async def download(self, arrays: Sequence[Array]) -> list[NDArray[Any]]:
        if others := [each for each in arrays if not isinstance(each, Array)]:
            raise TypeError(f"`download` takes arrays on the device; got {describe(others[0])}")
        results = [np.empty(array.shape, array.dtype) for array in arrays]
        async with self._lock:
            for array, result in zip(arrays, results, strict=True):
                address, data, done = self._address_of(array), as_bytes(result), 0
                while done < data.size:
                    staged = await self._stage(data.size - done)
                    self._admit()
                    self._stream.copy_out(staged, address + done)
                    self._downloads.append((data[done : done + staged.size], staged))
                    done += staged.size
            await self._settle()
        self._check_wanted()  # A kernel that stopped early has left rubbish.
        return results

    async def launch(
        self, name: str, grid: Sizes, block: Sizes, shared_bytes: int, arguments: Sequence[Any]
    ) -> None:
        packed = find_kernel(self._kernels, name).pack([*map(self._argument, arguments)])
        blocks, threads = _extent(grid, "a grid", _MAX_GRID), _extent(block, "a block", _MAX_BLOCK)
        [shared] = _sizes(shared_bytes, "shared_bytes")
        async with self._lock:
            if all(blocks):  # The driver refuses an empty grid, which an empty tensor makes.
                if not 0 < math.prod(threads) <= MAX_THREADS:
                    raise ValueError(f"a block has 1 to {MAX_THREADS} threads; got {block}")
                await self._wait_for_queue()
                self._admit()
                self._stream.launch(name, blocks, threads, shared, packed)

    def _argument(self, value: Any) -> Any:
        if value is CANCEL:
            return Flags(self._stream.flags_address, self._bounds[-1] - 1)
        if isinstance(value, Array):
            return Pointer(self._address_of(value), value.dtype)
        return Pointer(0) if value is None else value

    def _address_of(self, array: Array) -> int:
        if array._lease not in (self, None):
            message = "the array belongs to another call; only a resident one outlasts its own"
            raise ValueError(message)
        return array._address

    async def _stage(self, wanted: int) -> Bytes:
        """Reserve 1 to `wanted` bytes of the pinned buffer. If none are left, wait for some."""
        if self._staged >= self._stream.pinned.size:
            await self._settle()
        await self._wait_for_queue()
        staged = self._stream.pinned[self._staged : self._staged + wanted]
        self._staged = _aligned(self._staged + staged.size)
        return staged

    async def _wait_for_queue(self) -> None:
        if self._queued >= MAX_QUEUED:
            await self._settle()

    def _admit(self) -> None:
        """Count one operation, which the caller must queue before its next checkpoint."""
        self._check_wanted()
        self._queued += 1

    async def _settle(self) -> None:
        """Wait for what is queued, and finish its downloads. After a cancel, call it again."""
        if self._queued:
            await self._stream.wait()
        for target, staged in self._downloads if self._present else ():
            await _copy(target, staged)
        self._downloads.clear()
        self._staged = self._queued = 0

    def _check_wanted(self) -> None:
        # The flags go up on another thread, a little before Trio hears of the cancel.
        if not self._present:
            raise InferenceError("cancelled", Code.CANCELLED)


class Pool:
    def __init__(self, streams: Sequence[Stream], kernels: Mapping[str, Kernel]) -> None:
        self._kernels = kernels
        self._give_back, self._free = trio.open_memory_channel[Stream](len(streams))
        for stream in streams:
            self._give_back.send_nowait(stream)

    @asynccontextmanager
    async def lease(self, rows: Sequence[int]) -> AsyncIterator[Lease]:
        stream = await self._free.receive()
        lease = Lease(stream, self._kernels, rows)
        try:
            yield lease
        finally:
            await lease.end()  # After a `DeviceFault`, the stream is not given back.
            self._give_back.send_nowait(stream)


def plain_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    item = np.dtype(dtype)
    if item.hasobject or not item.isnative:
        raise TypeError(f"a kernel cannot read the dtype {item}")
    return item


def as_bytes(array: NDArray[Any]) -> Bytes:
    return array.ravel().view(np.uint8)


async def _copy(target: Bytes, source: Bytes) -> None:
    if source.size < THREAD_COPY_BYTES:
        target[:] = source
    else:
        await trio.to_thread.run_sync(np.copyto, target, source)


def _aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT


def _sizes(given: Sizes, what: str) -> tuple[int, ...]:
    items = given if isinstance(given, Sequence) else (given,)
    if not all(isinstance(item, SupportsIndex) and operator.index(item) >= 0 for item in items):
        raise ValueError(f"{what} takes whole numbers, zero or more; got {given}")
    return tuple(map(operator.index, items))


def _extent(given: Sizes, what: str, limits: tuple[int, ...]) -> tuple[int, ...]:
    sizes = _sizes(given, what)
    if not 1 <= len(sizes) <= 3 or any(map(operator.gt, sizes, limits)):
        raise ValueError(f"{what} takes one to three numbers, up to {limits}; got {given}")
    return (*sizes, 1, 1)[:3]
