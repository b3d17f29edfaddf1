"""A host's side of a `Snapshot`: import the code of the load, and report the model's own files."""

import linecache
import os
import sys
import sysconfig
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import cache_from_source, decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any
from zipfile import ZipFile

# These audit events change a file, which the arguments at these positions name.
_WRITES = {
    "open": (0,),
    "os.mkdir": (0,),
    "os.remove": (0,),
    "os.rename": (0, 1),
    "os.symlink": (1,),
    "sqlite3.connect": (0,),
}
_BESIDE_A_DATABASE = ("-journal", "-shm", "-wal")


def pin_files(folder: str, archive: str, journal: str) -> None:
    """From now on, modules under `folder` come from `archive`.

    `journal` gets the relative path of each file that the model writes there, and the absolute
    path of each module that it imports from there and that the archive lacks.
    """
    if not archive:
        return
    with ZipFile(archive) as files:
        names = (name for name in files.namelist() if name.endswith(".py"))
        sources = {str(Path(folder, name)): files.read(name) for name in names}
    prefix = f"{folder.rstrip('/')}/"
    descriptor = os.open(journal, os.O_WRONLY | os.O_APPEND)
    library = sysconfig.get_path("stdlib")

    def report_import(path: str) -> None:
        is_installed = path.startswith(library) or "-packages/" in path
        if path.startswith(prefix) and not is_installed:
            os.write(descriptor, os.fsencode(path) + b"\0")

    _import_from(sources, report_import)
    _report_writes(prefix, descriptor, sources)


def _absolute(path: str | bytes | os.PathLike[str]) -> str:
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100 (`resolve` would follow links.)


def _is_as_on_disk(file: Path, source: bytes) -> bool:
    """Whether a file and its bytecode match `source`. Python itself misses some quick edits."""
    cached = Path(cache_from_source(file))
    with suppress(OSError):
        is_stale = cached.exists() and cached.stat().st_ctime_ns <= file.stat().st_ctime_ns
        return not is_stale and file.read_bytes() == source
    return False


def _import_from(sources: dict[str, bytes], report_other: Callable[[str], None]) -> None:
    """Import these sources. A module keeps its path as `__file__`, to find the files beside it."""
    from_disk = SourceFileLoader.get_code

    def get_code(self: SourceFileLoader, fullname: str) -> CodeType | None:
        if (source := sources.get(_absolute(self.path))) is None:
            report_other(_absolute(self.path))
            return from_disk(self, fullname)
        # Tracebacks and `inspect.getsource` read these lines.
        lines = [f"{line}\n" for line in decode_source(source).removesuffix("\n").split("\n")]
        linecache.cache[self.path] = (len(source), None, lines, self.path)
        if _is_as_on_disk(Path(self.path), source):  # Cached bytecode is much quicker.
            return from_disk(self, fullname)
        return compile(source, self.path, "exec", dont_inherit=True)

    class DeletedModules(MetaPathFinder):
        def find_spec(
            self, name: str, path: Sequence[str] | None, target: object = None
        ) -> ModuleSpec | None:
            for entry in sys.path if path is None else path:
                stem = _absolute(Path(entry, name.rpartition(".")[2]))
                for file in (f"{stem}/__init__.py", f"{stem}.py"):
                    if file in sources:
                        return spec_from_file_location(name, file)
            return None

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    sys.meta_path.append(DeletedModules())


def _report_writes(prefix: str, journal: int, sources: dict[str, bytes]) -> None:
    """Report each path before it changes, so the server never takes it for an edit."""
    reported: set[str] = set()

    def report(path: str) -> None:
        if path.startswith(prefix) and path not in reported:
            reported.add(path)
            sources.pop(path, None)
            os.write(journal, os.fsencode(path.removeprefix(prefix)) + b"\0")

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _WRITES or (event == "open" and not arguments[2] & os.O_CREAT):
            return
        for index in _WRITES[event]:
            with suppress(TypeError, OSError):  # It may be a descriptor, which has no path.
                path = _absolute(arguments[index])
                if event == "sqlite3.connect":
                    for suffix in _BESIDE_A_DATABASE:
                        report(path + suffix)
                # `tempfile` opens a folder, and `makedirs` tries to make one that exists.
                if not Path(path).is_dir():
                    report(path)

    sys.addaudithook(audit)
