"""What a command that serves does to its own process."""

import gc
import resource

from tercet.scheduler.tensors import reuse_buffers


def allow_many_files() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def settle() -> None:
    """What exists now lives for good, and requests leave few cycles: spare them the collector."""
    gc.freeze()
    gc.set_threshold(20_000)
    reuse_buffers()
