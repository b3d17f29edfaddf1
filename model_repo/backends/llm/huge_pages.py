"""Move a loaded model's weights to huge pages.

Each step reads all the weights once, so with small pages it waits for one address translation after
another. ONNX Runtime does not tell where it keeps them, so all the memory in use is moved.
"""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_MADV_COLLAPSE = 25  # A kernel before Linux 6.1 refuses this, and keeps the small pages.
_LEAST_RESIDENT = 0.9  # A huge page is all resident, so an emptier range would waste memory.
_libc = ctypes.CDLL(None)


def use_huge_pages() -> None:
    """Do nothing where the system has no huge pages, or has turned them off. This blocks."""
    with suppress(OSError):
        if "[never]" in (_SETTINGS / "enabled").read_text():
            return
        size = int((_SETTINGS / "hpage_pmd_size").read_text())
        resident = ctypes.create_string_buffer(size // mmap.PAGESIZE)
        for start, end in _anonymous_mappings():
            for address in range(start + -start % size, end - size + 1, size):
                span = ctypes.c_void_p(address), ctypes.c_size_t(size)
                is_mapped = _libc.mincore(*span, resident) == 0
                if is_mapped and resident.raw.count(1) >= _LEAST_RESIDENT * len(resident):
                    _libc.madvise(*span, _MADV_COLLAPSE)


def _anonymous_mappings() -> Iterator[tuple[int, int]]:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, _, _, inode, *_ = line.split()
        if (permissions, inode) == (b"rw-p", b"0"):
            start, end = addresses.split(b"-")
            yield int(start, 16), int(end, 16)
