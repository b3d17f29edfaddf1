"""Find the models that one or more repositories hold on disk."""

import fcntl
import os
import signal
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import msgspec
import trio

from tercet.model_repo.backends.table import model_filenames
from tercet.model_repo.config.folder import ModelFolder, looks_like_model, read_file, read_folder
from tercet.model_repo.config.options import DEFAULT_OPTIONS, LoadOptions
from tercet.model_repo.instances.stamps import IGNORED_PREFIXES, Stamp, is_config, stamp_model
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.model_repo.repository.mirror import Listing, Mirror, stamp_listing, versions_in
from tercet.model_repo.repository.urls import Root, StorageUrl

NO_SUCH_MODEL = Problem("no repository holds such a model")
_NOT_A_MODEL = "it has no config.pbtxt and no version folder"


@dataclass(frozen=True, slots=True)
class Catalog:
    """The models' folders or files. Names come from listing the roots, so none leads outside."""

    paths: dict[str, list[Path]]
    notes: list[Problem]
    versions: dict[str, int] = field(default_factory=dict)  # A root has named these versions.
    remote: dict[str, tuple[Mirror, Listing]] = field(default_factory=dict)

    async def fetch(
        self,
        name: str,
        config: str | None = None,
        options: LoadOptions = DEFAULT_OPTIONS,
        limiter: trio.CapacityLimiter | None = None,
    ) -> ModelFolder:
        """Call `read` in a thread. From cloud storage, download the versions to serve first."""
        read = partial(trio.to_thread.run_sync, self.read, name, config, options, limiter=limiter)
        if name not in self.remote or len(self.paths[name]) > 1:
            return await read()
        mirror, listing = self.remote[name]
        # The newest version's files may be all that says which backend the model needs.
        await mirror.fetch(name, listing, versions_in(listing)[-1:])
        folder = await read()
        await mirror.fetch(name, listing, folder.versions)
        return folder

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

    def at_source(self, name: str, problem: Problem) -> Problem:
        """Have a problem name the file in cloud storage, and not the server's copy of it."""
        if name not in self.remote or len(self.paths[name]) > 1:
            return problem
        file, copy = Path(problem.file), self.paths[name][0]
        if not file.is_relative_to(copy):
            return problem
        source = f"{self.remote[name][0].url}/{file.relative_to(copy.parent)}"
        return msgspec.structs.replace(problem, file=source)

    def stamp(self, name: str, imported: Iterable[Path] = ()) -> Stamp:
        stamp: Stamp = {}
        for root in self.paths.get(name, ()):
            stamp[Path()] = (*stamp.get(Path(), ()), hash(root))
            is_remote = name in self.remote
            stamp |= (
                stamp_listing(self.remote[name][1]) if is_remote else stamp_model(root, imported)
            )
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

    def __init__(self, roots: Sequence[Root]) -> None:
        self._roots = [Mirror(r) if isinstance(r, StorageUrl) else r for r in dict.fromkeys(roots)]
        self._lock = trio.Lock()
        self._begun = 0
        self._latest = (0, Catalog({}, []))  # Listings are numbered as they begin.

    async def scan(self) -> Catalog:
        """Return a listing that began after this call did."""
        too_early = self._begun
        async with self._lock:
            if self._latest[0] <= too_early:
                self._begun += 1
                find = partial(find_models, self._roots)
                found = await trio.to_thread.run_sync(find, abandon_on_cancel=True)
                self._latest = self._begun, found
            return self._latest[1]

    def close(self) -> None:
        """Remove the copies of what is in cloud storage. This blocks."""
        for root in self._roots:
            if isinstance(root, Mirror):
                root.close()


def find_models(roots: Sequence[Path | Mirror]) -> Catalog:
    """List the models in the roots, each of which is a repository or one model's file.

    A root that is neither raises `LoadError`.
    """
    catalog = Catalog({}, [])
    for root in dict.fromkeys(r if isinstance(r, Mirror) else _real_path(r) for r in roots):
        if isinstance(root, Mirror):
            _add_remote(catalog, root)
            continue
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
                reason = _NOT_A_MODEL
            except OSError as error:
                reason = str(error.strerror)
            catalog.notes.append(Problem(f"skipped: {reason}", file=str(path)))
    return catalog


def _add_remote(catalog: Catalog, mirror: Mirror) -> None:
    if not (folders := mirror.list_folders()):  # To storage, a wrong path is an empty one.
        hint = "check its spelling; a repository holds one folder for each model"
        catalog.notes.append(Problem("there is no folder at this address", hint, str(mirror.url)))
    for path, listing in sorted(folders.items()):
        if path.name.isdecimal() and any(_is_model_file(str(file)) for file in listing):
            raise _own_folder(str(mirror.url), str(mirror.url).rpartition("/")[0])
        if versions_in(listing) or any(map(is_config, listing)):
            catalog.paths.setdefault(path.name, []).append(path)
            catalog.remote[path.name] = mirror, listing
        else:
            place = f"{mirror.url}/{path.name}"
            catalog.notes.append(Problem(f"skipped: {_NOT_A_MODEL}", file=place))


def _is_model_file(name: str) -> bool:
    return name.startswith("model.") or name in model_filenames()


def _own_folder(root: str, parent: str) -> LoadError:
    hint = f"a repository holds one folder for each model: try {parent}"
    return LoadError(Problem("this is a model's own folder", hint, root))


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
    if any(_is_model_file(file.name) for version in versions for file in version.glob("*.*")):
        raise _own_folder(str(root), str(root.parent))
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
