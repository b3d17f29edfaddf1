"""What Linux says about the writes of a host, and of the processes that it has started."""
# Each poll reads these files for each host, and `pathlib` would take most of the time.
# ruff: noqa: PTH115, PTH123, PTH208

import os
import stat
from contextlib import suppress
from pathlib import Path


def files_open_for_writing(host: int, folder: Path) -> set[Path]:
    """List the files in the folder that they have open for writing, as relative paths."""
    files, prefix = set(), f"{str(folder).rstrip('/')}/"
    for process in _family(host):
        for name in _listed(f"/proc/{process}/fd"):
            with suppress(OSError):
                target = os.readlink(link := f"/proc/{process}/fd/{name}")
                if target.startswith(prefix) and os.lstat(link).st_mode & stat.S_IWUSR:
                    files.add(Path(target.removeprefix(prefix)))
    return files


def bytes_written(host: int) -> int:
    """Count what they have written to files and pipes. A parent takes over a dead child's count."""
    total = 0
    for process in reversed(_family(host)):
        if words := _words(f"/proc/{process}/io"):
            total += int(words[words.index(b"wchar:") + 1])
    return total


def _family(host: int) -> list[int]:
    family = [host]
    for process in family:
        for task in _listed(f"/proc/{process}/task"):
            family += map(int, _words(f"/proc/{process}/task/{task}/children"))
    return family


def _listed(folder: str) -> list[str]:
    with suppress(OSError):  # The process may have ended.
        return os.listdir(folder)
    return []


def _words(path: str) -> list[bytes]:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read().split()
    return []
