"""What a command that serves does to its own process."""

import ctypes
import gc
import resource
import sys

import trio

_TIDY_PERIOD = 15
_FEW_TASKS = 1000  # A full collection then takes some milliseconds.
_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def bound_malloc() -> None:
    """Have glibc reuse freed blocks of up to 4 MiB, and give larger ones back at once.

    Left alone it raises that size to 32 MiB, and keeps twice as much for each thread, where `tidy`
    cannot reach it. Call this before any thread starts.
    """
    if _IS_GLIBC:
        _libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)
        _libc.mallopt(_M_ARENA_MAX, 1)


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


async def tidy() -> None:
    """Collect old garbage when that is cheap, and return what large bodies left with malloc."""
    while True:
        await trio.sleep(_TIDY_PERIOD)
        has_aged = gc.get_count()[2] > 0
        if has_aged and trio.lowlevel.current_statistics().tasks_living < _FEW_TASKS:
            gc.collect()
        if _IS_GLIBC:
            await trio.to_thread.run_sync(_libc.malloc_trim, ctypes.c_size_t(0))
