"""CUDA kernels, run by PyCUDA. With no GPU, a model runs on its NumPy reference if it has one."""

from pathlib import Path

from tercet.model_repo.backends.cuda import api
from tercet.model_repo.backends.cuda.backend import CudaBackend, InferBackend, Model
from tercet.model_repo.backends.cuda.declared import LAUNCH_PARAMETERS, Declaration
from tercet.model_repo.backends.cuda.driver import Device
from tercet.model_repo.backends.cuda.missing import Missing, Unusable
from tercet.model_repo.backends.cuda.settings import Settings
from tercet.model_repo.backends.python import import_model_file
from tercet.model_repo.host.backend import Backend, log, model_file
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import LoadError, Problem, config_error


def open_cuda_model(load: link.Load) -> Backend:
    source = model_file(load)
    launcher, reference = source.with_name("launch.py"), source.with_name("reference.py")
    # The config is checked even where no kernel will run.
    settings = Settings.read(load.config)
    declaration = _declaration(load.config, launcher)
    notes = declaration.notes if declaration else []

    try:
        if load.instance_kind == "CPU":
            raise Missing("its instance_group is KIND_CPU", "use KIND_GPU")
        device = Device(load.device or 0, source, settings)
    except Missing as missing:
        if load.instance_kind == "GPU" or not reference.exists():
            remedy = "use KIND_AUTO" if reference.exists() else "add a reference.py"
            hint = f"{missing.hint}; or {remedy}, to run on the CPU"
            problem = Problem(f"the model needs a GPU, but {missing.what}", hint, str(source))
            raise LoadError(problem) from None
        if isinstance(missing, Unusable):  # The start-up table may not show this instance.
            log.warning("running on the NumPy reference, since %s: %s", missing.what, missing.hint)
        model = _import(load, reference, notes)
        if declaration is not None:
            model = model._replace(infer=declaration.checking(model.infer, reference))
        return InferBackend(load, model, f"on its NumPy reference, since {missing.what}")

    if declaration is not None:
        model = Model(declaration.launching(device.kernels), source, notes)
        return CudaBackend(load, model, device)
    with api.loading(device):
        return CudaBackend(load, _import(load, launcher, notes), device)


def _declaration(config: link.Config, launcher: Path) -> Declaration | None:
    """Read the launch that the config declares. Return None if the model has a launch.py."""
    if not launcher.exists():
        return Declaration(config)
    for name in LAUNCH_PARAMETERS:
        if name in config["parameters"]:
            message = f"the model has both a launch.py and the parameter '{name}'"
            raise config_error(message, "parameters", name, hint="remove one of them")
    return None


def _import(load: link.Load, path: Path, notes: list[Problem]) -> Model:
    module = import_model_file(load, path)
    if not hasattr(module, "infer"):
        hint = "define `async def infer(...)`"
        raise LoadError(Problem("the file defines no model", hint, str(path)))
    return Model(module.infer, path, notes, module)
