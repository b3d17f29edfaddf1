"""`tercet`, which on SIGUSR1 also writes down what only its own process can count."""

import ctypes
import gc
import json
import os
import signal
import sys
from pathlib import Path

import trio

from tercet.server.cli.main import main


class Mallinfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = Mallinfo


def heap_in_use():
    """Unlike resident memory, this leaves out what malloc keeps for later."""
    counts = mallinfo().counts
    return counts[4] + counts[7]  # hblkhd and uordblks.


def tasks_under(task):
    nurseries = task.child_nurseries
    return 1 + sum(tasks_under(child) for nursery in nurseries for child in nursery.child_tasks)


def report(number, frame):
    gc.collect()  # The server seldom does, and until then old garbage looks like a leak.
    ctypes.CDLL(None).malloc_trim(0)  # The server does every 15 s, so a sample could miss it.
    tasks = tasks_under(trio.lowlevel.current_root_task())
    draft = Path(f"counts-{os.getpid()}")
    counts = {"tasks": tasks, "blocks": sys.getallocatedblocks(), "heap MiB": heap_in_use() / 2**20}
    draft.write_text(json.dumps(counts))
    draft.rename("counts")


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, report)
    main()
