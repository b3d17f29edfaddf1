"""Read the limits of this process's control groups, in either version."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def read_limits(root: Path, controller: str, v1: list[str], v2: str) -> Iterator[list[int]]:
    """Yield the numbers in those files, for our group and each one above it that has a limit."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # A container may see its own group at the top, whatever that group's path is.
        for above in (path := Path(group.lstrip("/")), *path.parents):
            folder = root / "sys/fs/cgroup" / (controllers and controller) / above
            with suppress(OSError, ValueError):  # There is no such file, or it says "max".
                texts = [(folder / name).read_text() for name in (v1 if controllers else [v2])]
                if min(numbers := [int(word) for text in texts for word in text.split()]) > 0:
                    yield numbers
