"""The machine's CPU and memory: what this process may use, and Triton's metrics of them."""

import os
from pathlib import Path

from tercet.model_repo.instances.cgroups import read_limits


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit of this process's cgroup and those above it."""
    limits = read_limits(root, "memory", ["memory.limit_in_bytes"], "memory.max")
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(min, limits)])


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
