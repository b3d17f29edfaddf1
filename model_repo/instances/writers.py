"""What Linux says about the writes of a host, and of the processes that it has started."""

import stat
from contextlib import suppress
from pathlib import Path


def files_open_for_writing(host: int, folder: Path) -> set[Path]:
    """List the files in the folder that they have open for writing, as relative paths."""
    files = set()
    for process in _family(host):
        with suppress(OSError):  # The process may have ended.
            for link in (process / "fd").iterdir():
                with suppress(OSError, ValueError):
                    if link.lstat().st_mode & stat.S_IWUSR:
                        files.add(link.readlink().relative_to(folder))
    return files


def bytes_written(host: int) -> int:
    """Count what they have written to files and pipes. A parent takes over a dead child's count."""
    total = 0
    for process in reversed(_family(host)):
        with suppress(OSError, IndexError):
            total += int((process / "io").read_text().partition("wchar:")[2].split()[0])
    return total


def _family(host: int) -> list[Path]:
    family = [Path(f"/proc/{host}")]
    for process in family:
        with suppress(OSError):
            for task in (process / "task").iterdir():
                with suppress(OSError):
                    family += (Path("/proc", n) for n in (task / "children").read_text().split())
    return family
