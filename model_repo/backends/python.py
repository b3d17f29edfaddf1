"""Import a `model.py`, and see which of the two Python APIs it is written for."""

import importlib
import sys
import sysconfig
from importlib import machinery
from importlib.abc import PathEntryFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from tercet.model_repo.backends.stopping import enable_stopping
from tercet.model_repo.backends.triton import importable, pb_utils
from tercet.model_repo.host.backend import Backend, is_models_own, model_file
from tercet.model_repo.host.inspection import follow_model
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import LoadError, Problem, config_error


def open_python_model(load: link.Load) -> Backend:
    path = model_file(load)
    if path.suffix not in machinery.all_suffixes():
        raise config_error("a Python model's file must end with '.py'", "default_model_filename")
    version_folder = Path(load.folder, str(load.version))
    pb_utils._model_dir = str(version_folder if load.backend_file else path.parent)
    enable_stopping(load.config)
    module = import_model_file(load, path)
    follow_model(module)
    if hasattr(module, "TritonPythonModel"):
        from tercet.model_repo.backends.triton.backend import TritonBackend

        return TritonBackend(load, module.TritonPythonModel)
    if hasattr(module, "infer"):
        from tercet.model_repo.backends.native.backend import NativeBackend

        backend = NativeBackend(load, module.infer)
        backend.find_hook(module)
        return backend
    hint = "define `def infer(...)`, or Triton's `class TritonPythonModel`"
    raise LoadError(Problem("the file defines no model", hint, str(path)))


def import_model_file(load: link.Load, path: Path) -> ModuleType:
    _cache_no_bytecode(load)
    api = Path(importable.__file__).parent
    if load.backend_file:
        _add_to_path(api, path.parent)
        return importlib.import_module(path.stem)
    _add_to_path(api, path.parent, Path(load.folder))
    if path.parent == Path(load.folder):
        return _import_single_file(path)
    # As in Triton the version's folder is the package, so relative imports work too.
    return importlib.import_module(".".join(path.relative_to(load.folder).with_suffix("").parts))


def _import_single_file(path: Path) -> ModuleType:
    """Import a model that is one file, even one with another module's name, as tokenize.py has."""
    name = path.stem.replace(".", "_")
    if name in sys.modules or name in sys.stdlib_module_names:
        name += "_model"
    loader = _UncachedLoader(name, str(path))
    spec = spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    loader.exec_module(module)
    return module


class _UncachedLoader(machinery.SourceFileLoader):
    def set_data(self, path: str, data: object, *, _mode: int = 0) -> None:
        pass


def _cache_no_bytecode(load: link.Load) -> None:
    """Cache none of the model's bytecode: Python misses an edit that keeps a size and second."""
    find = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_UncachedLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def hook(entry: str) -> PathEntryFinder:
        if not is_models_own(load, Path(entry)):
            raise ImportError
        return find(entry)

    sys.path_hooks.insert(0, hook)


def _add_to_path(*folders: Path) -> None:
    """Put a model's folders before installed packages, but after the standard library."""
    stdlib = Path(sysconfig.get_path("stdlib"))
    first = [entry for entry in sys.path if Path(entry) in (stdlib, stdlib / "lib-dynload")]
    sys.path[:] = dict.fromkeys([*first, *map(str, folders), *sys.path])
