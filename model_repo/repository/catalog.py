"""Find the models that one or more repositories hold on disk."""

import fcntl
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import trio

from tercet.model_repo.config.folder import ModelFolder, looks_like_model, read_folder
from tercet.model_repo.config.options import DEFAULT_OPTIONS, LoadOptions
from tercet.model_repo.instances.stamps import IGNORED_PREFIXES, Stamp, stamp_folder
from tercet.model_repo.ipc.problems import LoadError, Problem

NO_SUCH_MODEL = Problem("no repository holds such a model")


@dataclass(frozen=True, slots=True)
class Catalog:
    """The models' folders. Names come from listing the roots, so none can lead outside them."""

    paths: dict[str, list[Path]]
    notes: list[Problem]

    def read(
        self, name: str, config: str | None = None, options: LoadOptions = DEFAULT_OPTIONS
    ) -> ModelFolder:
        """Read a model's folder, or raise `LoadError`. `config` is JSON that replaces its own."""
        if name not in self.paths:
            raise LoadError(NO_SUCH_MODEL)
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
    """A scanner lists the roots in a thread. Callers that come together share one listing."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = roots
        self._lock = trio.Lock()
        self._begun = 0
        self._latest = (0, Catalog({}, []))  # Listings are numbered as they begin.

    async def scan(self) -> Catalog:
        """Return a listing that began after this call did."""
        too_early = self._begun
        async with self._lock:
            if self._latest[0] <= too_early:
                self._begun += 1
                self._latest = self._begun, await trio.to_thread.run_sync(find_models, self._roots)
            return self._latest[1]


def find_models(roots: Sequence[Path]) -> Catalog:
    """List the models in the roots. A root that is no repository raises `LoadError`."""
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


def _real_path(root: Path) -> Path:
    """Resolve links, except one such as /proc/PID/root, whose text names a different folder."""
    with suppress(OSError, RuntimeError):
        if (real := root.resolve()).samefile(root):
            return real
    return root.absolute()


def _entries(root: Path) -> list[Path]:
    try:
        entries = sorted(
            entry for entry in root.iterdir() if not entry.name.startswith(IGNORED_PREFIXES)
        )
    except OSError as error:
        message = f"cannot read the model repository: {error.strerror}"
        raise LoadError(Problem(message, file=str(root))) from None
    # Unlike `Path.is_dir`, this does not raise for a link that cannot be followed.
    versions = (entry for entry in entries if entry.name.isdecimal() and os.path.isdir(entry))  # noqa: PTH112
    if any(any(version.glob("model.*")) for version in versions):
        hint = f"a repository holds one folder for each model: try {root.parent}"
        raise LoadError(Problem("this is a model's own folder", hint, str(root)))
    return entries


def _is_being_written(path: Path) -> bool:
    """Whether any process has the file open for writing, in which case Linux refuses a lease."""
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
