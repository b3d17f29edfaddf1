"""Tunes a server's own process: its limit on open files, and its garbage collector."""

import gc
import resource
import sys

import trio

from tercet.model_repo.ipc.malloc import trim_malloc

_COLLECTION_PERIOD = 15
_FEW_TASKS = 1000  # A full collection then takes some milliseconds.


def allow_many_files() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def tune_gc() -> None:
    """Keep the event loop's pauses short, from now on.

    The objects that exist now are permanent, so the collector skips them. It takes young objects
    a few at a time, and leaves most old ones to `collect_garbage`, since in a burst all are alive.
    """
    gc.freeze()
    gc.set_threshold(10_000, 1, 100)
    sys.setswitchinterval(0.00025)  # A thread may keep the GIL from the event loop for this long.


async def collect_garbage() -> None:
    """Collect old garbage when that is cheap, and return what large bodies left with malloc."""
    while True:
        await trio.sleep(_COLLECTION_PERIOD)
        has_aged = gc.get_count()[2] > 0
        if has_aged and trio.lowlevel.current_statistics().tasks_living < _FEW_TASKS:
            gc.collect()
        await trio.to_thread.run_sync(trim_malloc)
