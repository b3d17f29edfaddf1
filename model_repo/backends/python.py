"""Import a `model.py`, and see which of the two Python APIs it is written for."""

import importlib
import sys
import sysconfig
from importlib import machinery
from importlib.abc import PathEntryFinder
from pathlib import Path
from types import ModuleType

from tercet.model_repo import link
from tercet.model_repo.backends.base import Backend, model_file
from tercet.model_repo.host import importable
from tercet.model_repo.host import triton_python_backend_utils as pb_utils
from tercet.model_repo.problems import LoadError, Problem


def open_python_model(load: link.Load) -> Backend:
    path = model_file(load)
    pb_utils._model_dir = str(path.parent)
    module = import_model_file(load, path)
    if hasattr(module, "TritonPythonModel"):
        from tercet.model_repo.backends.triton import TritonBackend

        return TritonBackend(load, module.TritonPythonModel)
    if hasattr(module, "infer"):
        from tercet.model_repo.backends.native import NativeBackend

        backend = NativeBackend(load, module.infer)
        backend.find_hook(module)
        return backend
    hint = "define `async def infer(...)`, or Triton's `class TritonPythonModel`"
    raise LoadError(Problem("the file defines no model", hint, str(path)))


def import_model_file(load: link.Load, path: Path) -> ModuleType:
    _cache_no_bytecode(Path(load.folder))
    _add_to_path(Path(importable.__file__).parent, path.parent, Path(load.folder))
    # As in Triton the version's folder is the package, so relative imports work too.
    return importlib.import_module(f"{load.version}.{path.stem}")


class _UncachedLoader(machinery.SourceFileLoader):
    def set_data(self, path: str, data: object, *, _mode: int = 0) -> None:
        pass


def _cache_no_bytecode(folder: Path) -> None:
    """Python would miss an edit that keeps a file's size, within the second that it was cached."""
    find = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_UncachedLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def hook(entry: str) -> PathEntryFinder:
        if not Path(entry).is_relative_to(folder):
            raise ImportError
        return find(entry)

    sys.path_hooks.insert(0, hook)


def _add_to_path(*folders: Path) -> None:
    """A model's own files come before installed packages, but cannot hide the standard library."""
    stdlib = Path(sysconfig.get_path("stdlib"))
    first = [entry for entry in sys.path if Path(entry) in (stdlib, stdlib / "lib-dynload")]
    sys.path[:] = dict.fromkeys([*first, *map(str, folders), *sys.path])
