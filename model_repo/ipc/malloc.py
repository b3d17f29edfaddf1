"""Tune glibc's malloc for a process that moves tensors. With another C library, nothing changes."""

import ctypes

from tercet.scheduler.tensors import new_buffer

_REUSED = 4 << 20
_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_malloc(*, bounded: bool = True) -> None:
    """Have malloc reuse freed blocks of up to 4 MiB, which saves a fault for each of their pages.

    Left alone, glibc raises that size to the largest block freed so far, up to 32 MiB, and keeps
    twice as much for each thread. `bounded` prevents that, and must come before any thread starts.
    A host goes without it, since a model may have many threads and large temporary arrays.
    """
    if not bounded:
        new_buffer(_REUSED)
    elif _IS_GLIBC:
        _libc.mallopt(_M_MMAP_THRESHOLD, _REUSED)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * _REUSED)
        _libc.mallopt(_M_ARENA_MAX, 1)


def trim_malloc() -> None:
    """Give free memory back to the system. This blocks."""
    if _IS_GLIBC:
        _libc.malloc_trim(ctypes.c_size_t(0))
