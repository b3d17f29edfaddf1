"""Import a `model.py`, and see which of the two Python APIs it is written for."""

import importlib
import sys
import sysconfig
from pathlib import Path

from tercet.model_repo import link
from tercet.model_repo.backends.base import Backend, model_file
from tercet.model_repo.host import importable
from tercet.model_repo.host import triton_python_backend_utils as pb_utils
from tercet.model_repo.problems import LoadError, Problem


def open_python_model(load: link.Load) -> Backend:
    path = model_file(load)
    pb_utils._model_dir = str(path.parent)
    _add_to_path(Path(importable.__file__).parent, path.parent, Path(load.folder))
    # As in Triton the version's folder is the package, so relative imports work too.
    module = importlib.import_module(f"{load.version}.{path.stem}")
    if hasattr(module, "TritonPythonModel"):
        from tercet.model_repo.backends.triton import TritonBackend

        return TritonBackend(load, module.TritonPythonModel)
    if hasattr(module, "infer"):
        from tercet.model_repo.backends.native import NativeBackend

        return NativeBackend(load, module.infer)
    hint = "define `async def infer(...)`, or Triton's `class TritonPythonModel`"
    raise LoadError(Problem("the file defines no model", hint, str(path)))


def _add_to_path(*folders: Path) -> None:
    """A model's own files come before installed packages, but cannot hide the standard library."""
    stdlib = Path(sysconfig.get_path("stdlib"))
    first = [entry for entry in sys.path if Path(entry) in (stdlib, stdlib / "lib-dynload")]
    sys.path[:] = dict.fromkeys([*first, *map(str, folders), *sys.path])
