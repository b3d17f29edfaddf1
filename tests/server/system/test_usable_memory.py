import pytest

from tercet.server.system.machine import usable_memory

GIB = 1 << 30


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/\n", {"memory.max": GIB}),
        ("0::/pod/app\n", {"pod/app/memory.max": "max", "pod/memory.max": GIB}),
        ("0::/pod/app\n", {"pod/app/memory.max": GIB, "pod/memory.max": 2 * GIB}),
        ("4:memory:/docker/1\n1:cpu:/\n0::/\n", {"memory/memory.limit_in_bytes": GIB}),
    ],
)
def test_the_lowest_limit_of_a_cgroup_counts(tmp_path, groups, files):
    assert usable_memory(tmp_path) > GIB  # The machine's own.
    files = {f"sys/fs/cgroup/{name}": f"{limit}\n" for name, limit in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_memory(tmp_path) == GIB
