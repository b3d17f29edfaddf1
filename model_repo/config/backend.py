"""Choose a model's backend, platform and file, where its config leaves them out."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from tercet.model_repo.backends.table import (
    BACKENDS,
    FOREIGN_FILES,
    PYTHON_RUNTIME,
    WAYS_FORWARD,
    Format,
    backend_of,
)
from tercet.model_repo.ipc.problems import LoadError, config_error


def fill_backend(config: Any, path: Path, versions: list[int], directory: Path | None) -> None:
    """Complete the config, or raise `LoadError`. `directory` is the --backend-directory."""

    def is_present(filename: str) -> bool:
        return any((path / str(version) / filename).exists() for version in versions)

    added = added_backends(directory)
    field = "backend" if config.backend else "platform"
    config.backend = config.backend or _guess_backend(config, is_present, added)
    if config.runtime not in ("", PYTHON_RUNTIME, _library(config.backend)):
        hint = f'a Python-based backend has `runtime: "{PYTHON_RUNTIME}"`'
        raise config_error(f"runtime '{config.runtime}' is not supported", "runtime", hint=hint)
    if config.backend in added and (config.backend not in BACKENDS or not config.runtime):
        config.runtime = PYTHON_RUNTIME
    elif config.backend not in BACKENDS:
        raise _unsupported(config, field)
    elif config.runtime == PYTHON_RUNTIME and config.backend not in added:
        if config.backend != "pytorch":
            raise _unsupported(config, "runtime")
        config.runtime = ""  # Triton's Python runtime for PyTorch is part of our own backend.
        if not config.default_model_filename and is_present(PYTHON_RUNTIME):
            config.default_model_filename = PYTHON_RUNTIME
    if formats := backend_of(config).formats:
        chosen = _choose_format(config, formats, is_present)
        config.default_model_filename = config.default_model_filename or chosen.filename
        config.platform = config.platform or chosen.platform


def _library(backend: str) -> str:
    return f"libtriton_{backend}.so"


def added_backends(directory: Path | None) -> set[str]:
    """List the Python-based backends. A config's name for one thus cannot lead elsewhere.

    Triton's own folder has a model.py beside its PyTorch library, and we replace both.
    """
    folders = [file.parent for file in directory.glob(f"*/{PYTHON_RUNTIME}")] if directory else []
    return {folder.name for folder in folders if not (folder / _library("pytorch")).exists()}


def _guess_backend(config: Any, is_present: Callable[[str], bool], added: Collection[str]) -> str:
    formats = [(name, f) for name, row in BACKENDS.items() for f in row.formats]
    if platform := str(config.platform):
        # Triton's platforms are named like tensorflow_savedmodel, for a backend and a format.
        prefix = platform.partition("_")[0]
        names = [name for name, f in formats if f.platform == platform]
        names += [name for name in (platform, prefix) if name in added or name in WAYS_FORWARD]
        if not names:
            raise _unsupported(config, "platform")
        return names[0]
    files = [(name, f.filename) for name, f in formats] + [(n, f) for f, n in FOREIGN_FILES.items()]
    for name, filename in files:
        if config.default_model_filename == filename or is_present(filename):
            return name
    if "." not in config.name:
        hint = "put a model.py, model.onnx or model.pt in a folder named 1, or set `backend`"
        raise config_error("could not determine the model's backend", hint=hint)
    return str(config.name.partition(".")[2])  # Triton takes a name of the form MODEL.BACKEND.


def _unsupported(config: Any, field: str) -> LoadError:
    name = config.backend or config.platform
    what = f"backend '{name}'"
    if field == "platform" and config.platform:
        what = f"platform '{config.platform}'"
    hint = f"one in Python is DIR/{name}/model.py, with --backend-directory=DIR"
    if name in WAYS_FORWARD:
        hint = f"{WAYS_FORWARD[name]}; or add the backend: {hint}"
    elif not config.runtime:
        hint = f"the backends are {', '.join(BACKENDS)}; {hint}"
    return config_error(f"{what} is not supported", field, hint=hint)


def _choose_format(
    config: Any, formats: Sequence[Format], is_present: Callable[[str], bool]
) -> Format:
    """Narrow a backend's formats by the config's platform, type and file, then by the disk."""
    formats = [f for f in formats if f.platform == config.platform] or formats
    if "model_type" in config.parameters:
        model_type = config.parameters["model_type"].string_value.strip()
        formats = [f for f in formats if f.model_type == model_type] or formats
    formats = [f for f in formats if f.filename == config.default_model_filename] or formats
    return next((f for f in formats if len(formats) > 1 and is_present(f.filename)), formats[0])
