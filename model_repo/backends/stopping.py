"""Set up a host so that a cancel stops a Python model's threads and frameworks."""

from tercet.model_repo.backends.parameters import boolean_parameter
from tercet.model_repo.host.frameworks import stop_frameworks
from tercet.model_repo.host.session import Session
from tercet.model_repo.host.threads import follow_threads
from tercet.model_repo.ipc.link import Config


def is_interruptible(config: Config) -> bool:
    name = "interruptible"
    return name not in config["parameters"] or boolean_parameter(config, name)


def enable_stopping(config: Config) -> None:
    """Call this before the model is imported, and run each call of it in a `ModelCall`."""
    interruptible = is_interruptible(config)
    if Session.current is not None:  # A unit test's process is not ours to patch.
        follow_threads()
        if interruptible:
            stop_frameworks(Session.current)
