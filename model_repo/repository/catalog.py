"""What is on disk: the models of one or more repositories, and whether their files have changed."""

import fcntl
import os
import signal
import stat
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import trio

from tercet.model_repo.config.folder import ModelFolder, looks_like_model, read_folder
from tercet.model_repo.config.options import DEFAULT_OPTIONS, LoadOptions
from tercet.model_repo.ipc.problems import LoadError, Problem

Stamp = dict[Path, tuple[int, ...]]  # For each file, relative to the model's folder.

_STRAY = (".", "__pycache__", "__MACOSX")
_EDITORS = ("~", "#", ".swp")


@dataclass(frozen=True, slots=True)
class Catalog:
    """Names come from listing the roots, so no name that a client sends can lead outside them."""

    paths: dict[str, list[Path]]
    notes: list[Problem]

    def read(
        self, name: str, config: str | None = None, options: LoadOptions = DEFAULT_OPTIONS
    ) -> ModelFolder:
        """`config` is JSON that stands in for the folder's own. Raises `LoadError`."""
        path, *others = self.paths[name]
        if others:
            message = f"model '{name}' is also in {others[0].parent}"
            raise LoadError(Problem(message, "rename one of them", str(path)))
        try:
            return read_folder(path, config, options)
        except OSError as error:
            raise LoadError(Problem(str(error.strerror), file=str(error.filename))) from None

    def stamp(self, name: str) -> Stamp:
        stamp: Stamp = {}
        for root in self.paths.get(name, ()):
            stamp[Path()] = (*stamp.get(Path(), ()), hash(root))
            stamp |= stamp_folder(root)
        return stamp

    def file_being_written(self, name: str, files: Sequence[Path]) -> Path | None:
        paths = (self.paths[name][0] / file for file in files)
        return next((path for path in paths if path.is_file() and _is_being_written(path)), None)


class Scanner:
    """Lists the roots in a thread. Callers that come together share one listing."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = roots
        self._lock = trio.Lock()
        self._begun = 0
        self._latest = (0, Catalog({}, []))  # With its number.

    async def scan(self) -> Catalog:
        """From a listing that began after this call did. Raises `LoadError`."""
        too_early = self._begun
        async with self._lock:
            if self._latest[0] <= too_early:
                self._begun += 1
                self._latest = self._begun, await trio.to_thread.run_sync(find_models, self._roots)
            return self._latest[1]


def find_models(roots: Sequence[Path]) -> Catalog:
    """Raises `LoadError` for a root that is no repository."""
    catalog = Catalog({}, [])
    for root in dict.fromkeys(map(_real_path, roots)):
        for path in _entries(root):
            try:
                if not path.is_dir():
                    continue
                if looks_like_model(path):
                    catalog.paths.setdefault(path.name, []).append(path)
                    continue
                reason = "it has no config.pbtxt and no version folder"
            except OSError as error:
                reason = str(error.strerror)
            catalog.notes.append(Problem(f"skipped: {reason}", file=str(path)))
    return catalog


def stamp_folder(folder: Path) -> Stamp:
    stamp: Stamp = {}
    _stamp_folder(folder, folder, stamp, ())
    return stamp


def without(stamp: Stamp, paths: Set[Path]) -> Stamp:
    """Without those files, and whatever is in those folders."""
    if not paths:
        return stamp
    return {p: marks for p, marks in stamp.items() if paths.isdisjoint([p, *p.parents])}


def stamp_of_version(stamp: Stamp, version: int) -> Stamp:
    """Without the other versions' folders."""
    return {
        path: marks
        for path, marks in stamp.items()
        if not (path.parts and path.parts[0].isdecimal() and path.parts[0] != str(version))
    }


def _real_path(root: Path) -> Path:
    """A link such as /proc/PID/root leads into another mount namespace, which its text does not."""
    with suppress(OSError, RuntimeError):
        if (real := root.resolve()).samefile(root):
            return real
    return root.absolute()


def _entries(root: Path) -> list[Path]:
    try:
        entries = sorted(entry for entry in root.iterdir() if not entry.name.startswith(_STRAY))
    except OSError as error:
        message = f"cannot read the model repository: {error.strerror}"
        raise LoadError(Problem(message, file=str(root))) from None
    # Unlike `Path.is_dir`, this does not raise for a link that cannot be followed.
    versions = (entry for entry in entries if entry.name.isdecimal() and os.path.isdir(entry))  # noqa: PTH112
    if any(any(version.glob("model.*")) for version in versions):
        hint = f"a repository holds one folder for each model: try {root.parent}"
        raise LoadError(Problem("this is a model's own folder", hint, str(root)))
    return entries


def _stamp_folder(root: Path, folder: Path, stamp: Stamp, above: tuple[object, ...]) -> None:
    try:
        found = folder.stat()
        if (real := (found.st_dev, found.st_ino)) in above:
            return
        entries = list(folder.iterdir())
    except OSError:
        return
    for path in entries:
        if path.name.startswith(_STRAY) or path.name.endswith(_EDITORS):
            continue
        try:
            found = path.stat()
        except OSError:  # It has just gone, or is a broken link.
            continue
        if path.is_dir():
            stamp[path.relative_to(root)] = ()
            _stamp_folder(root, path, stamp, (*above, real))
        else:  # A copy can keep the time of modification, but not the time of change.
            stamp[path.relative_to(root)] = (found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def files_open_for_writing(process: int, folder: Path) -> set[Path]:
    """Those under the folder, relative to it."""
    files = set()
    with suppress(OSError):  # The process may have ended.
        for link in Path(f"/proc/{process}/fd").iterdir():
            with suppress(OSError, ValueError):
                if link.lstat().st_mode & stat.S_IWUSR:
                    files.add(link.readlink().relative_to(folder))
    return files


def _is_being_written(path: Path) -> bool:
    """Linux refuses a read lease on a file that any process has open for writing."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            # A writer that comes during the lease signals its holder, by default fatally.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        finally:
            os.close(descriptor)
    except OSError as error:  # Another user's file, or a file system without leases, cannot tell.
        return isinstance(error, BlockingIOError)
    return False
