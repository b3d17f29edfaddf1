"""What a command that serves does to its own process."""

import ctypes
import gc
import resource
import sys

import trio

from tercet.scheduler.tensors import reuse_buffers

_TIDY_PERIOD = 15
_FEW_TASKS = 1000  # A full collection then takes some milliseconds.


def allow_many_files() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def settle() -> None:
    """Keep the event loop's pauses short, from now on.

    What exists now lives for good, so the collector may skip it. It takes young objects a few at a
    time, and mostly leaves the old ones to `tidy`, since in a burst they are many and all alive.
    """
    gc.freeze()
    gc.set_threshold(10_000, 1, 100)
    sys.setswitchinterval(0.001)  # How long a thread may keep the loop from the GIL.
    reuse_buffers()


async def tidy() -> None:
    """Collect old garbage when that is cheap, and return what large bodies left with malloc."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it, or needs it.
    while True:
        await trio.sleep(_TIDY_PERIOD)
        has_aged = gc.get_count()[2] > 0
        if has_aged and trio.lowlevel.current_statistics().tasks_living < _FEW_TASKS:
            gc.collect()
        if trim is not None:
            await trio.to_thread.run_sync(trim, ctypes.c_size_t(0))
