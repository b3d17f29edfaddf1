"""Keep a model's files as they were at its load, so that all its instances run the same code.

A model runs in its own folder, where it can find its neighbours and write. Its modules always come
from the snapshot. An instance that restarts after an edit runs in a folder rebuilt from the
snapshot. Files that are too large to copy are held open, which keeps them through a rename or a
removal. If one is overwritten in place, the instance does not restart.

Of a model that is one file, only the code is kept. The rest of its folder is somebody's project.
"""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Set
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import IO
from zipfile import ZipFile

import trio

from tercet.model_repo.config.folder import ModelFolder
from tercet.model_repo.instances.stamps import (
    Stamp,
    is_config,
    stamp_model,
    stamp_of_version,
    without,
    without_configs,
)
from tercet.model_repo.ipc.linux import memfd_create
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.model_repo.ipc.scratch import Scratch

_MAX_COPIED_BYTES = 256 << 20  # Modules are copied first, and then the smallest files.
_MAX_COPIED_FILES = 4096  # This many files may be copied, besides modules.
_MAX_HELD_FILES = 128  # Each file that is held open takes a descriptor.


class Snapshot:
    """Its methods block. Nothing has a name on disk until it is needed, so nothing can leak."""

    def __init__(self, folder: ModelFolder, version: int) -> None:
        self._folder = folder.path
        self._file = folder.file
        self._backend = folder.backend_file
        self._version = version
        self._resources = ExitStack()
        self._journal = self._resources.enter_context(_memory_file())
        self._archive: IO[bytes] | None = None
        self._stamp: Stamp = {}
        self._copied: dict[Path, int] = {}  # The value is the file's mode.
        self._held: dict[Path, IO[bytes]] = {}
        self._made_by_load: set[Path] = set()
        self._rebuilt: Path | None = None

    @property
    def addresses(self) -> dict[str, str]:
        """The fields of a `link.Load` that tell a host where this snapshot is."""
        assert self._archive is not None
        return {"archive": _address(self._archive), "journal": _address(self._journal)}

    def written(self) -> set[Path]:
        """Return the paths that the model has made or changed itself. This does not block."""
        return {path for path in self._reported() if not path.is_absolute()}

    def imported(self) -> set[Path]:
        """Return the modules that a model of one file has imported, and the snapshot lacks."""
        modules = [path for path in self._reported() if path.is_absolute()] if self._file else []
        return {path.relative_to(self._folder) for path in modules}

    def take(self) -> None:
        self._stamp = self._stamp_now()
        # A Python environment in the folder has too many files, and is not edited by hand.
        files = [p for p, marks in self._stamp.items() if marks and "site-packages" not in p.parts]
        files = [path for path in files if path.suffix == ".py" or not self._file]
        files.sort(key=lambda path: (path.suffix != ".py", self._stamp[path][0]))
        try:
            with ExitStack() as attempt:
                self._copy(attempt.enter_context(tempfile.TemporaryFile()), files)
                self._resources.push(attempt.pop_all())
        except OSError:  # There is no room for temporary files, but modules fit in memory.
            modules = [path for path in files if path.suffix == ".py"]
            self._copy(self._resources.enter_context(_memory_file()), modules)
        for path in [path for path in files if path not in self._copied][-_MAX_HELD_FILES:]:
            if (file := _open_regular(self._folder / path)) is not None:
                self._held[path] = self._resources.enter_context(file)

    def note_loaded(self) -> None:
        """Record the data files that changed during the load as ones that the model writes.

        A host cannot report what compiled code writes, such as a cache of a compiled graph.
        """
        changed = (p for p, marks in self._stamp_now().items() if marks != self._stamp.get(p))
        self._made_by_load = {path for path in changed if path.suffix != ".py"}

    def note_config(self) -> None:
        """Take the config as it is now for that of the load."""
        configs = {path: marks for path, marks in self._stamp_now().items() if is_config(path)}
        self._stamp = without_configs(self._stamp) | configs

    def folder(self, own: Set[Path]) -> Path:
        """Return a folder that now holds the files of the load, or raise `LoadError`.

        `own` is what the model has written, which stays as it is.
        """
        own = self._made_by_load | own
        now, then = without(self._stamp_now(), own), without(self._stamp, own)
        if now == then or (self._file and self._file.suffix == ".py"):
            return self._folder
        if self._file:
            message = "the file or its config has changed since the load"
            raise LoadError(Problem(message, "load the model again", str(self._file)))
        sources: dict[Path, Path] = {}
        for path, marks in then.items():
            if not marks or path in self._copied:
                continue
            if now.get(path) == marks and path not in self._held:
                sources[path] = self._folder / path
            elif path in self._held and _size_and_time(self._held[path]) == marks[:2]:
                sources[path] = Path(_address(self._held[path]))
            else:
                message = f"{path} has been overwritten since the load, and no copy was kept"
                hint = "load the model again; to replace a large file, rename a new one over it"
                raise LoadError(Problem(message, hint, str(self._folder)))
        self._rebuilt = self._rebuilt or self._rebuild(then, sources, own)
        return self._rebuilt

    def close(self) -> None:
        self._resources.close()

    def _stamp_now(self) -> Stamp:
        return stamp_of_version(stamp_model(self._file or self._folder), self._version)

    def _reported(self) -> list[Path]:
        descriptor = self._journal.fileno()
        names = os.pread(descriptor, os.fstat(descriptor).st_size, 0).split(b"\0")
        return [Path(os.fsdecode(name)) for name in names[:-1]]

    def _copy(self, archive: IO[bytes], files: list[Path]) -> None:
        self._archive, self._copied = archive, {}
        budget, others = _MAX_COPIED_BYTES, 0
        with ZipFile(archive, "w") as copies:
            for path in files:
                budget -= self._stamp[path][0]
                others += path.suffix != ".py"
                if budget < 0 or others > _MAX_COPIED_FILES:
                    break
                if str(path).isprintable() and (file := _open_regular(self._folder / path)):
                    with file, copies.open(str(path), "w") as copy:
                        shutil.copyfileobj(file, copy, 1 << 20)
                        self._copied[path] = os.fstat(file.fileno()).st_mode
            for module in self._backend.parent.rglob("*.py") if self._backend else ():
                copies.writestr(str(module), module.read_bytes())
        archive.flush()

    def _rebuild(self, stamp: Stamp, sources: dict[Path, Path], own: Set[Path]) -> Path:
        scratch = Scratch("snapshot")
        self._resources.callback(lambda: scratch.remove())
        root = scratch.path
        folder = root / self._folder.name
        folders = [Path(), *(path for path, marks in stamp.items() if not marks)]
        for path in folders:
            (folder / path).mkdir(parents=True, exist_ok=True)
        with ZipFile(self.addresses["archive"]) as copies:
            for path in self._copied.keys() & stamp.keys():
                Path(copies.extract(str(path), folder)).chmod(self._copied[path])
        for path, source in sources.items():
            (folder / path).symlink_to(source)
        # The model still reaches its own files, hidden ones, other versions and other models.
        links = {folder / path: self._folder / path for path in own}
        for path in folders:
            links |= {folder / path / p.name: p for p in (self._folder / path).glob(".*")}
        links |= {folder / p.name: p for p in self._folder.glob("*") if p.name.isdecimal()}
        links |= {root / p.name: p for p in self._folder.parent.glob("*")}
        for link, target in sorted(links.items()):
            with suppress(OSError):  # It is there already.
                if link.parent.resolve().is_relative_to(root.resolve()):
                    link.symlink_to(target)
        return folder


@asynccontextmanager
async def open_snapshot(folder: ModelFolder, version: int) -> AsyncIterator[Snapshot]:
    """Take a snapshot that lasts for the block, or raise `LoadError`."""
    snapshot = None
    try:
        try:
            snapshot = Snapshot(folder, version)
            await trio.to_thread.run_sync(snapshot.take)
        except OSError as error:
            problem = Problem(f"cannot keep its files: {error}", file=str(folder.path))
            raise LoadError(problem) from None
        yield snapshot
    finally:
        if snapshot is not None:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(snapshot.close)


def _memory_file() -> IO[bytes]:
    return os.fdopen(memfd_create("tercet-snapshot"), "w+b")


def _open_regular(path: Path) -> IO[bytes] | None:
    """Open a file, unless it is a pipe, a socket, or one that the model could not read either."""
    with suppress(OSError):
        return path.open("rb") if path.is_file() else None
    return None


def _address(file: IO[bytes]) -> str:
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


def _size_and_time(file: IO[bytes]) -> tuple[int, int]:
    found = os.fstat(file.fileno())
    return found.st_size, found.st_mtime_ns
