import mmap
import re
from pathlib import Path

import numpy as np
import pytest

from tercet.model_repo.backends.llm.huge_pages import use_huge_pages

SIZE = 16 << 20


def kib(field):
    return int(re.search(rf"{field}: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[1])


def written(step):
    """Map memory, and write a byte at each step."""
    mapping = mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE)
    np.frombuffer(mapping, np.uint8)[::step] = 7
    return mapping


def test_full_memory_moves_to_huge_pages_and_sparse_memory_does_not_grow():
    try:
        written(1).madvise(25)  # MADV_COLLAPSE
    except OSError:
        pytest.skip("this system gives no huge pages")
    if "[madvise]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
        pytest.skip("this system gives huge pages always, or never")
    use_huge_pages()
    full, sparse = written(1), written(1 << 20)
    huge, resident = kib("AnonHugePages"), kib("Anonymous")
    use_huge_pages()
    assert kib("AnonHugePages") - huge >= SIZE // 2 >> 10
    assert kib("Anonymous") - resident < SIZE // 2 >> 10
    assert (full[:].count(7), sparse[:].count(7)) == (SIZE, 16)
