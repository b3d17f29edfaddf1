"""The device and its streams. This is the only module that uses PyCUDA.

The host's main thread owns the context, and alone allocates, copies and launches. It allocates
everything while the model loads: PyCUDA holds the GIL to allocate or free, either may wait for a
running kernel, and that kernel may be waiting for a flag that only Python can raise.
"""

import atexit
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import trio

from tercet.model_repo.backends.cuda.compiler import compile_source
from tercet.model_repo.backends.cuda.kernels import read_kernels
from tercet.model_repo.backends.cuda.lease import Bytes, DeviceFault
from tercet.model_repo.backends.cuda.missing import Missing, Unusable
from tercet.model_repo.backends.cuda.settings import MIB, Settings
from tercet.model_repo.ipc.problems import config_error

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING, for which PyCUDA has no name.


class Device:
    """One GPU, with a model's kernels loaded and its streams ready. Raises `Missing`."""

    def __init__(self, number: int, source: Path, settings: Settings) -> None:
        # Streams that share one of the driver's queues wait for each other. It has 8 by default.
        queues = min(max(2 * settings.streams, 8), 32)
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", str(queues))
        self.cuda = cuda = _start_driver()
        if number >= (count := cuda.Device.count()):
            what = f"there is no GPU {number}: the driver shows {count}"
            raise Missing(what, "check `gpus` and CUDA_VISIBLE_DEVICES")
        gpu = cuda.Device(number)
        self.title = f"GPU {number}, {gpu.name()}"
        major, minor = gpu.compute_capability()
        # With the `a`, a kernel can use what only this GPU has, such as an H100's wgmma.
        architecture = f"sm_{major}{minor}{'a' if major >= 9 else ''}"
        compiled = compile_source(source, architecture, settings.flags)
        self.kernels = read_kernels(compiled.ptx, compiled.offsets, compiled.prototypes)

        try:
            self.context = gpu.retain_primary_context()
        except cuda.Error as error:
            hint = "check its free memory and compute mode in `nvidia-smi`"
            raise Unusable(f"GPU {number} takes no new process ({error})", hint) from None
        self.context.push()
        # PyCUDA aborts a process that leaves one pushed. After only a pop, its destructor would
        # call cuCtxDetach, which is not for a primary context.
        atexit.register(self.context.detach)
        self._functions = self._load(compiled.cubin)
        self._shared_limits = dict.fromkeys(self.kernels, 0)
        self._residents: list[Any] = []
        self.reserved_bytes = settings.streams * settings.device_bytes
        try:
            self.streams = [PyCudaStream(self, settings) for _ in range(settings.streams)]
        except cuda.MemoryError as error:
            raise config_error(
                f"{self.title} cannot give {settings.streams} streams "
                f"{settings.device_bytes // MIB} MiB of device memory and "
                f"{settings.pinned_bytes // MIB} MiB of pinned memory each: {error}",
                hint="lower the parameter device_memory_mb, pinned_memory_mb or max_concurrency",
            ) from None

    def _load(self, cubin: bytes) -> dict[str, Any]:
        """Do now what the driver would leave to a launch, where it would stall every stream."""
        cuda = self.cuda
        try:
            module = cuda.module_from_buffer(cubin)  # Each of its functions keeps it loaded.
            functions = {name: module.get_function(name) for name in self.kernels}
            stack = max((function.local_size_bytes for function in functions.values()), default=0)
            if stack > self.context.get_limit(cuda.limit.STACK_SIZE):
                self.context.set_limit(cuda.limit.STACK_SIZE, stack)
        except cuda.Error as error:
            hint = "check that the GPU has memory free, and that the driver is as new as nvcc"
            raise Unusable(f"the driver cannot load the kernels ({error})", hint) from None
        return functions

    def keep(self, data: Bytes) -> int:
        """Copy data to memory of its own, for the life of the process. Return the address."""
        if not data.size:
            return 0
        try:
            memory = self.cuda.mem_alloc(data.size)
        except self.cuda.MemoryError:
            raise MemoryError(f"{self.title} has no room for {data.size} bytes") from None
        self._residents.append(memory)
        self.reserved_bytes += data.size
        self.cuda.memcpy_htod(memory, data)
        self.context.synchronize()  # That copy may return early, and no stream would wait for it.
        return int(memory)

    def function(self, name: str, shared_bytes: int) -> Any:
        function = self._functions[name]
        if shared_bytes > self._shared_limits[name]:  # Past 48 KiB in all, a kernel must ask.
            limit = self.cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
            function.set_attribute(limit, shared_bytes)
            self._shared_limits[name] = shared_bytes
        return function


class PyCudaStream:
    """A `Stream` on a real device."""

    def __init__(self, device: Device, settings: Settings) -> None:
        self._device = device
        self._cuda = cuda = device.cuda
        self._stream = cuda.Stream(_NON_BLOCKING)
        self._event = cuda.Event(cuda.event_flags.BLOCKING_SYNC | cuda.event_flags.DISABLE_TIMING)
        self._wait_limiter = trio.CapacityLimiter(1)  # An abandoned thread keeps it, and the event.
        self._memory = cuda.mem_alloc(settings.device_bytes)
        self.memory = range(int(self._memory), int(self._memory) + settings.device_bytes)
        self.pinned = cuda.pagelocked_empty(settings.pinned_bytes, np.uint8)
        mapped = cuda.host_alloc_flags.DEVICEMAP
        self.flags = cuda.pagelocked_zeros(1 + settings.max_rows, np.int32, mem_flags=mapped)
        self.flags_address = int(self.flags.base.get_device_pointer())

    def copy_in(self, address: int, pinned: Bytes) -> None:
        self._cuda.memcpy_htod_async(address, pinned, self._stream)

    def copy_out(self, pinned: Bytes, address: int) -> None:
        self._cuda.memcpy_dtoh_async(pinned, address, self._stream)

    def clear(self, address: int, size: int) -> None:
        self._cuda.memset_d8_async(address, 0, size, self._stream)

    def launch(
        self, name: str, grid: Sequence[int], block: Sequence[int], shared: int, arguments: bytes
    ) -> None:
        try:
            function = self._device.function(name, shared).prepare([f"{len(arguments)}s"])
            function.prepared_async_call(grid, block, self._stream, arguments, shared_size=shared)
        except self._cuda.Error as error:
            raise RuntimeError(
                f"cannot launch kernel '{name}' with grid {grid}, block {block} and {shared} bytes "
                f"of shared memory: {error}"
            ) from None

    async def wait(self) -> None:
        try:
            await trio.to_thread.run_sync(
                self._synchronize, abandon_on_cancel=True, limiter=self._wait_limiter
            )
        except self._cuda.Error as error:
            raise DeviceFault(str(error)) from None

    def _synchronize(self) -> None:
        """Wait in a thread, as PyCUDA has no stream callbacks. The thread must not keep the
        context.
        """
        self._device.context.push()
        try:
            self._event.record(self._stream).synchronize()
        finally:
            self._cuda.Context.pop()


def _start_driver() -> Any:
    try:
        import pycuda.driver as cuda
    except ModuleNotFoundError:
        hint = "in Tercet's checkout: pip install '.[cuda]'"
        raise Missing("PyCUDA is not installed", hint) from None
    except ImportError as error:
        what = f"PyCUDA cannot load NVIDIA's driver ({error})"
        raise Missing(what, "install the driver") from None
    try:
        cuda.init()
    except cuda.Error as error:
        hint = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        raise Missing(f"the driver finds no GPU ({error})", hint) from None
    return cuda
