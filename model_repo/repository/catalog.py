"""Find the models that one or more repositories hold on disk."""

import fcntl
import os
import signal
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import trio

from tercet.model_repo.config.folder import ModelFolder, looks_like_model, read_file, read_folder
from tercet.model_repo.config.options import DEFAULT_OPTIONS, LoadOptions
from tercet.model_repo.instances.stamps import IGNORED_PREFIXES, Stamp, stamp_model
from tercet.model_repo.ipc.problems import LoadError, Problem

NO_SUCH_MODEL = Problem("no repository holds such a model")


@dataclass(frozen=True, slots=True)
class Catalog:
    """The models' folders or files. Names come from listing the roots, so none leads outside."""

    paths: dict[str, list[Path]]
    notes: list[Problem]
    versions: dict[str, int] = field(default_factory=dict)  # A root has named these versions.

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
            folder = (read_file if path.is_file() else read_folder)(path, config, options)
        except OSError as error:
            raise LoadError(Problem(str(error.strerror), file=str(error.filename))) from None
        return replace(folder, versions=[self.versions[name]]) if name in self.versions else folder

    def stamp(self, name: str, imported: Iterable[Path] = ()) -> Stamp:
        stamp: Stamp = {}
        for root in self.paths.get(name, ()):
            stamp[Path()] = (*stamp.get(Path(), ()), hash(root))
            stamp |= stamp_model(root, imported)
        return stamp

    def file_being_written(self, name: str, files: Sequence[Path]) -> Path | None:
        paths = (
            (path.parent if path.is_file() else path) / file
            for path in self.paths.get(name, ())
            for file in files
        )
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
    """List the models in the roots, each of which is a repository or one model's file.

    A root that is neither raises `LoadError`.
    """
    catalog = Catalog({}, [])
    for root in dict.fromkeys(map(_real_path, roots)):
        if os.path.isfile(root):  # noqa: PTH113 (This one never raises.)
            _add_file(catalog, root)
            continue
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


def _add_file(catalog: Catalog, file: Path) -> None:
    """Add a model that is one file. A version's `model.py` stands for that version of its model."""
    if file.stem == "model" and file.parent.name.isdecimal():
        folder = file.parents[1]
        catalog.paths.setdefault(folder.name, []).append(folder)
        catalog.versions[folder.name] = int(file.parent.name)
    else:
        catalog.paths.setdefault(file.stem, []).append(file)


def _real_path(root: Path) -> Path:
    """Resolve links, except one such as /proc/PID/root, whose text names a different folder."""
    with suppress(OSError, RuntimeError):
        if root.is_file():  # A link's own name is the model's.
            return _real_path(root.parent) / root.name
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
