"""Temporary folders that a later server removes if this one is killed.

A folder is locked for as long as its process lives, so one that can be locked is a leftover.
"""

import fcntl
import os
import shutil
import tempfile
import weakref
import zlib
from contextlib import suppress
from pathlib import Path

# A lock on a network's file system may not be seen from another machine.
_SUFFIX = f".{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"


class Scratch:
    """The folder lasts until `remove`, or else as long as this object does."""

    def __init__(self, kind: str, parent: Path | None = None) -> None:
        new = Path(tempfile.mkdtemp(prefix=f"tercet-{kind}-", dir=parent)).absolute()
        lock = os.open(new, os.O_RDONLY)
        with suppress(OSError):  # Where there are no locks, nobody takes it for a leftover.
            fcntl.flock(lock, fcntl.LOCK_EX)
        self.path = new.rename(f"{new}{_SUFFIX}")  # Others look only at this name.
        self.remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())


def remove_leftovers(parent: Path | None = None) -> None:
    """Remove the folders of this user's servers that have died. This blocks."""
    with suppress(OSError):
        for folder in Path(parent or tempfile.gettempdir()).glob(f"tercet-*{_SUFFIX}"):
            with suppress(OSError):
                lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    if os.fstat(lock).st_uid == os.geteuid():
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        shutil.rmtree(folder, ignore_errors=True)
                finally:
                    os.close(lock)


def _remove(folder: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:  # A program that embeds the server may have forked.
        shutil.rmtree(folder, ignore_errors=True)
    os.close(lock)
