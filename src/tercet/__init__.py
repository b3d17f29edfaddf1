"""Tercet: an inference server in which work stops when its caller leaves.

The names in `__all__`, here and in `tercet.testing` and `tercet.cuda`, are the whole public Python
API. They are imported on first use, because every host process imports this module.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tercet.model_repo.backends.native.context import Context
    from tercet.scheduler.errors import Code, InferenceError
    from tercet.scheduler.policies import CancelPolicy, Moment, QueueOrder, RequestView
    from tercet.server.client.base import Client
    from tercet.server.client.remote import connect
    from tercet.server.embedded import Server, open_engine, open_server
    from tercet.server.workers.protocol.settings import WorkerError
    from tercet.server.workers.worker.program import Worker

__version__ = "0.1.0"
__all__ = [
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
    "connect",
    "open_engine",
    "open_server",
]

_HOMES = {
    "CancelPolicy": "tercet.scheduler.policies",
    "Client": "tercet.server.client.base",
    "Code": "tercet.scheduler.errors",
    "Context": "tercet.model_repo.backends.native.context",
    "InferenceError": "tercet.scheduler.errors",
    "Moment": "tercet.scheduler.policies",
    "QueueOrder": "tercet.scheduler.policies",
    "RequestView": "tercet.scheduler.policies",
    "Server": "tercet.server.embedded",
    "Worker": "tercet.server.workers.worker.program",
    "WorkerError": "tercet.server.workers.protocol.settings",
    "connect": "tercet.server.client.remote",
    "open_engine": "tercet.server.embedded",
    "open_server": "tercet.server.embedded",
}

if find_spec("tercet.scheduler") is None:
    raise ImportError(
        "Tercet was installed from a checkout without symbolic links, so its packages are missing. "
        "Clone it with `git clone -c core.symlinks=true` and install it again."
    )


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tercet' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    """For `help` and completion, which would otherwise show none of the public names."""
    return [*globals(), *__all__]
