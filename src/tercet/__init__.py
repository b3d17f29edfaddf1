"""Tercet: an inference server in which work stops when its caller leaves.

The names in `__all__`, here and in `tercet.testing` and `tercet.cuda`, are the whole public Python
API. They are imported on first use, because every host process imports this module.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tercet.model_repo.backends.native.batching import batch
    from tercet.model_repo.backends.native.context import Context
    from tercet.model_repo.host.calls import raise_if_cancelled
    from tercet.scheduler.errors import Code, InferenceError
    from tercet.scheduler.policies import AskAgain, CancelPolicy, Moment, QueueOrder, RequestView
    from tercet.server.client.base import Client
    from tercet.server.client.remote import connect
    from tercet.server.embedded import Server, open_engine, open_server
    from tercet.server.workers.protocol.settings import WorkerError
    from tercet.server.workers.worker.program import Worker

__version__ = "0.1.0"
__all__ = [
    "AskAgain",
    "CancelPolicy",
    "Client",
    "Code",
    "Context",
    "InferenceError",
    "Moment",
    "QueueOrder",
    "RequestView",
    "Server",
    "Worker",
    "WorkerError",
    "batch",
    "connect",
    "open_engine",
    "open_server",
    "raise_if_cancelled",
]

_MODULES = {
    "model_repo.backends.native.batching": ["batch"],
    "model_repo.backends.native.context": ["Context"],
    "model_repo.host.calls": ["raise_if_cancelled"],
    "scheduler.errors": ["Code", "InferenceError"],
    "scheduler.policies": ["AskAgain", "CancelPolicy", "Moment", "QueueOrder", "RequestView"],
    "server.client.base": ["Client"],
    "server.client.remote": ["connect"],
    "server.embedded": ["Server", "open_engine", "open_server"],
    "server.workers.protocol.settings": ["WorkerError"],
    "server.workers.worker.program": ["Worker"],
}

if find_spec("tercet.scheduler") is None:
    raise ImportError(
        "Tercet was installed from a checkout without symbolic links, so its packages are missing. "
        "Clone it with `git clone -c core.symlinks=true` and install it again."
    )


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"tercet.{module}"), name)
    raise AttributeError(f"module 'tercet' has no attribute {name!r}")


def __dir__() -> list[str]:
    """List the public names, which `help` and completion would otherwise not find."""
    return [*globals(), *__all__]
