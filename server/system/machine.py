"""The machine's CPU and memory: what this process may use, and Triton's metrics of them."""

import os
from contextlib import suppress
from pathlib import Path


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit of this process's cgroup and those above it."""
    least = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # Version 1, or 2.
        # A container may see its own group at the top, whatever that group's path is.
        for folder in (path := Path(group.lstrip("/")), *path.parents):
            with suppress(OSError, ValueError):  # There is no such file, or it says "max".
                file = root / "sys/fs/cgroup" / controllers / folder / name
                least = min(least, int(file.read_text()))
    return least


class Meter:
    def __init__(self) -> None:
        self._busy = self._total = 0
        self._utilization = 0.0

    def render(self) -> str:
        ticks = [int(word) for word in Path("/proc/stat").read_text().split(maxsplit=9)[1:9]]
        total, busy = sum(ticks), sum(ticks) - ticks[3] - ticks[4]  # Less idle and iowait.
        if total > self._total:
            self._utilization = max(0, busy - self._busy) / (total - self._total)
            self._busy, self._total = busy, total
        lines = map(str.split, Path("/proc/meminfo").read_text().splitlines())
        memory = {words[0]: int(words[1]) << 10 for words in lines}
        gauges = {
            "nv_cpu_utilization": ("Share of CPU time since the last scrape", self._utilization),
            "nv_cpu_memory_total_bytes": ("The machine's memory", memory["MemTotal:"]),
            "nv_cpu_memory_used_bytes": (
                "The machine's memory in use",
                memory["MemTotal:"] - memory["MemAvailable:"],
            ),
        }
        return "".join(
            f"# HELP {name} {description}\n# TYPE {name} gauge\n{name} {value}\n"
            for name, (description, value) in gauges.items()
        )
