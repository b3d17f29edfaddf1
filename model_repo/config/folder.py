"""A model's folder: its config with Triton's defaults filled in, and the versions to serve."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from google.protobuf import json_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tercet.model_repo.backends.table import (
    PYTHON_RUNTIME,
    backend_of,
    model_filenames,
)
from tercet.model_repo.config.backend import fill_backend
from tercet.model_repo.config.options import DEFAULT_OPTIONS, LoadOptions
from tercet.model_repo.config.source import ConfigSource
from tercet.model_repo.config.support import check_enums, check_support
from tercet.model_repo.config.untidy import fill_step_versions, tidy
from tercet.model_repo.ipc.problems import LoadError, Problem, config_error

_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
_MAX_INSTANCES = 1024
_OWN_FOLDER = "$$TRITON_MODEL_DIRECTORY"
ENVIRONMENT = "EXECUTION_ENV_PATH"


@dataclass(frozen=True, slots=True)
class ModelFolder:
    path: Path
    source: ConfigSource
    config: Any  # This is a `ModelConfig`, which the model's own files may yet add to.
    versions: list[int]
    notes: list[Problem]
    options: LoadOptions
    file: Path | None = None  # The model is this one file, and `path` is only where that lies.

    @property
    def is_ensemble(self) -> bool:
        return bool(self.config.platform == "ensemble")

    @property
    def environment(self) -> Path | None:
        """The folder or archive of the Python environment that it runs in, if it has its own."""
        if (
            ENVIRONMENT not in self.config.parameters
            or not backend_of(self.config).allows_environment
        ):
            return None
        text = self.config.parameters[ENVIRONMENT].string_value.strip()
        return Path(text.replace(_OWN_FOLDER, str(self.path))).absolute() if text else None

    @property
    def backend_file(self) -> Path | None:
        """The code of its Python-based backend, if it has one."""
        if self.config.runtime != PYTHON_RUNTIME or self.options.backend_directory is None:
            return None
        return Path(self.options.backend_directory, self.config.backend, PYTHON_RUNTIME)

    def check_files(self, version: int) -> None:
        """Raise `LoadError` if the version lacks the file that its backend needs."""
        if self.backend_file is not None or not backend_of(self.config).formats:
            return
        file = self.path / str(version) / self.config.default_model_filename
        try:
            exists = file.exists()
        except OSError as error:  # The server's user may have no right to enter the folder.
            raise LoadError(Problem(str(error.strerror), file=str(file))) from None
        if not exists:
            hint = "name the model's file so, or set default_model_filename in config.pbtxt"
            raise LoadError(Problem("the file does not exist", hint, str(file)))


def looks_like_model(path: Path) -> bool:
    return any(
        entry.name == "config.pbtxt"
        or (entry.name == "configs" and any(entry.glob("*.pbtxt")))
        or entry.name in model_filenames()
        or (_VERSION.fullmatch(entry.name) and entry.is_dir())
        for entry in path.iterdir()
    )


def read_folder(
    path: Path, override: str | None = None, options: LoadOptions = DEFAULT_OPTIONS
) -> ModelFolder:
    """Read a folder, or raise `LoadError`. `override` is JSON that replaces its config."""
    notes: list[Problem] = []
    if override is None:
        source = ConfigSource.read(path, options.config_name)
        config = source.parse(notes)
    else:
        source, config = ConfigSource(path / "config.pbtxt", None), _parse_override(override)
        if paths := _outside_paths(config):
            _check_known(paths, ConfigSource.read(path, options.config_name))
    with source.locating():
        check_enums(config)
        present = [
            int(entry.name)
            for entry in path.iterdir()
            if _VERSION.fullmatch(entry.name) and entry.is_dir()
        ]
        _fill_name(config, path.name)
        if config.platform == "ensemble" or config.HasField("ensemble_scheduling"):
            _check_ensemble(config)
            notes += fill_step_versions(config, path, source, override)
        else:
            fill_backend(config, path, present, options.backend_directory)
            _fill_instances(config)
        notes += check_support(config)
        notes += tidy(config, path)
        versions = _choose_versions(config, sorted(present), notes)
    return ModelFolder(path, source, config, versions, [*map(source.locate, notes)], options)


def read_file(
    file: Path, override: str | None = None, options: LoadOptions = DEFAULT_OPTIONS
) -> ModelFolder:
    """Read a model that is one file, as `read_folder` does. A config may lie beside the file."""
    notes: list[Problem] = []
    source = ConfigSource.read(file.parent, options.config_name)
    if override is None:
        config = source.parse(notes)
    else:
        _check_known(_outside_paths(config := _parse_override(override)), source)
        source = ConfigSource(source.path, None)
    usual = [name for name in model_filenames() if Path(name).suffix == file.suffix]
    if not usual:
        hint = "name a folder of models, or a model's own file, such as model.py or model.onnx"
        raise LoadError(Problem("no backend serves such a file", hint, str(file)))
    with source.locating():
        check_enums(config)
        if config.name not in ("", file.stem):
            message = f"the config is for '{config.name}', but {file.name} is model '{file.stem}'"
            raise config_error(message, "name", hint="rename the file, or remove this line")
        _fill_name(config, file.stem)
        config.default_model_filename = file.name if file.name in usual else usual[0]
        fill_backend(config, file.parent, [], options.backend_directory)
        config.default_model_filename = str(file)  # Joined to a version's folder, it stays itself.
        _fill_instances(config)
        notes += [*check_support(config), *tidy(config, file.parent)]
        versions = _choose_versions(config, [1], notes)
    notes = [*map(source.locate, notes)]
    return ModelFolder(file.parent, source, config, versions, notes, options, file)


def instance_devices(group: Any) -> list[int]:
    """Return the device of each instance in an `instance_group`."""
    return (list(group.gpus) or [0]) * int(group.count)


def is_inside(relative: str) -> bool:
    path = PurePosixPath(relative)
    return relative.isprintable() and not path.is_absolute() and ".." not in path.parts


def _parse_override(text: str) -> Any:
    """Parse a config that a client has sent, which may name only files in the model's folder."""
    try:
        config = json_format.Parse(text.removeprefix("\N{BYTE ORDER MARK}"), ModelConfig())
    except (json_format.ParseError, RecursionError) as error:
        problem = str(error).partition("\n")[0]  # The rest lists every field.
        raise config_error(f"the config in the request is wrong: {problem}") from None
    files = [config.default_model_filename, *(output.label_filename for output in config.output)]
    files += [i.input_data_file for sample in config.model_warmup for i in sample.inputs.values()]
    files += [i.data_file for state in config.sequence_batching.state for i in state.initial_state]
    for file in files:
        if not is_inside(file):
            raise config_error(f"the config in the request names {file!r}, outside its folder")
    return config


def _outside_paths(config: Any) -> set[str]:
    """Return the paths outside its folder where a config says to find code or to write files."""
    paths = {
        value
        for accelerator in config.optimization.execution_accelerators.gpu_execution_accelerator
        for key, value in accelerator.parameters.items()
        if "path" in key
    }
    if ENVIRONMENT in config.parameters:
        text = config.parameters[ENVIRONMENT].string_value.strip()
        first, _, rest = text.partition("/")
        if not (first == _OWN_FOLDER and is_inside(rest)):
            paths.add(text)
    return paths - {""}


def _check_known(paths: set[str], own: ConfigSource) -> None:
    if unknown := paths - _outside_paths(own.parse()):
        raise config_error(
            f"the config in the request names {min(unknown)!r}, outside its folder",
            hint="it may name such a path only if the model's own config does",
        )


def _fill_name(config: Any, name: str) -> None:
    if not name.isprintable():
        raise config_error("the folder's name is not printable UTF-8 text", hint="rename it")
    if config.name and config.name != name:
        raise config_error(
            f"unexpected directory name '{name}' for model '{config.name}', "
            "directory name must equal model name",
            "name",
            hint="rename the folder, or remove this line",
        )
    config.name = name


def _check_ensemble(config: Any) -> None:
    if config.platform != "ensemble" or config.backend:
        hint = 'an ensemble has `platform: "ensemble"`, and no backend'
        message = f"ensemble scheduling cannot be set for model '{config.name}'"
        raise config_error(message, "ensemble_scheduling", hint=hint)
    if not config.ensemble_scheduling.step:
        raise config_error(f"must specify 'step' for ensemble '{config.name}'", "platform")
    for field in ("instance_group", "model_warmup", "runtime"):
        if getattr(config, field):
            message = f"{field} can not be specified for ensemble '{config.name}'"
            raise config_error(message, field, hint="set it on the models of its steps")


def _fill_instances(config: Any) -> None:
    backend = backend_of(config)
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    for index, group in enumerate(config.instance_group):
        if group.count > _MAX_INSTANCES:
            message = f"count must be from 1 to {_MAX_INSTANCES}; got {group.count}"
            raise config_error(message, "instance_group", index, "count")
        group.name = group.name or f"{config.name}_{index}"
        group.count = max(1, group.count)
        at = ("instance_group", index)
        if min(group.gpus, default=0) < 0 or (group.gpus and group.kind == group.KIND_CPU):
            raise config_error("gpus are numbered from 0, and KIND_CPU takes none", *at, "gpus")
        if group.kind == group.KIND_AUTO and group.gpus:
            group.kind = group.KIND_GPU
        if group.kind == group.KIND_GPU and not backend.allows_gpu:
            message = f"KIND_GPU is not supported by the backend '{config.backend}'"
            raise config_error(message, *at, "kind", hint="use KIND_CPU")
        if group.kind == group.KIND_AUTO and not backend.chooses_device:
            group.kind = group.KIND_CPU


def _choose_versions(config: Any, present: list[int], notes: list[Problem]) -> list[int]:
    policy = config.version_policy
    if not present:
        if backend_of(config).formats:
            hint = f"put {config.default_model_filename} in a folder named 1"
            raise config_error("at least one version must be available", hint=hint)
        # Such a model has no files, and Git does not keep an empty folder.
        present = sorted(n for n in policy.specific.versions if n >= 0) or [1]
    if policy.WhichOneof("policy_choice") is None:
        policy.latest.num_versions = 1
    if policy.HasField("all"):
        return present
    if policy.HasField("latest"):
        chosen = present[::-1][: policy.latest.num_versions]
    else:
        chosen = list(policy.specific.versions)
    if not chosen:
        raise config_error("the version policy selects no version", "version_policy")
    at = ("version_policy", "specific")
    missing = [f"version {n} is specified, but has no folder" for n in chosen if n not in present]
    if len(missing) == len(chosen):
        message = "at least one version must be available under the version policy of model"
        raise config_error(f"{message} '{config.name}': {missing[0]}", *at)
    notes += [Problem(message, field=at) for message in missing]
    return sorted(set(chosen) & set(present))
