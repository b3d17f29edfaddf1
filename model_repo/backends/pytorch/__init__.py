"""Triton's `pytorch` backend: TorchScript, `torch.export`, AOTInductor and `model.py`."""

from importlib.util import find_spec

from tercet.model_repo.host.backend import Backend
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import LoadError, Problem


def open_pytorch_model(load: link.Load) -> Backend:
    if find_spec("torch") is None:
        hint = "in Tercet's checkout: pip install '.[torch]'"
        raise LoadError(Problem("PyTorch is not installed", hint))
    from tercet.model_repo.backends.pytorch.backend import PyTorchBackend

    return PyTorchBackend(load)
