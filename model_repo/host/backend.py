"""The base class of every backend, and the helpers that backends share.

A host calls `describe`, `initialize`, `serve` and `finalize`, in that order. A backend that runs
one batch at a time needs only `execute`, and one with an event loop of its own overrides `serve`.
"""

import inspect
import logging
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from tercet.model_repo.host.interrupts import Interrupted, Stopped
from tercet.model_repo.host.session import Batch, Session, Work
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.exception_groups import unwrap_group
from tercet.scheduler.messages import SequenceId

log = logging.getLogger("tercet.model")

STREAM_CONCURRENCY = 128


class Backend:
    def __init__(self, load: link.Load) -> None:
        self.load = load
        self.config = load.config
        self.concurrency = 1
        self.splits_batches = True  # A batch of joined rows that fails is run again in parts.
        self.sequence_ended: Callable[[SequenceId, str], object] | None = None

    def describe(self) -> link.Described:
        """Check the config against the model's files, and add what it leaves out."""
        return link.Described(self.config)

    def initialize(self, config: link.Config) -> None:
        self.config = config

    def watch_readiness(self, session: Session) -> None:
        """If the model can say whether it is ready, report that now and on each change."""

    def serve(self, session: Session) -> None:
        """Run batches, one at a time, until the server says to stop."""
        self.run_batches(session, partial(self.execute, session))

    def run_batches(
        self, session: Session, execute: Callable[[list[Work]], Awaitable[None] | None]
    ) -> tuple[Batch, Awaitable[None]] | None:
        """Run batches until the server says to stop, or `execute` leaves something to await."""
        while isinstance(command := session.receive(), link.Submit):
            if batch := session.begin(command):
                try:
                    if rest := execute(batch.works):
                        return batch, rest
                except BaseException as error:
                    self.fail(session, batch.works, error)
                session.end(batch)
            del command, batch  # An idle host keeps no tensors.
        return None

    def execute(self, session: Session, works: list[Work]) -> None:
        """Run one batch, and give each `Work` in it a final response with `session.respond`."""
        raise NotImplementedError

    def end_sequence(self, sequence: SequenceId, why: str) -> None:
        if self.sequence_ended is not None:
            try:
                self.sequence_ended(sequence, why)
            except Exception:
                log.exception("sequence_ended failed")

    def find_hook(self, model: object) -> None:
        """Take `sequence_ended` from a model's module or object, if it has one."""
        self.sequence_ended = getattr(model, "sequence_ended", None)
        if inspect.iscoroutinefunction(self.sequence_ended):
            hint = "write `def sequence_ended`, with no `async`"
            raise LoadError(Problem("`sequence_ended` is async", hint, str(model_file(self.load))))

    def finalize(self) -> None:
        pass

    def fail(self, session: Session, works: list[Work], error: BaseException) -> None:
        error = unwrap_group(error)
        if isinstance(error, InferenceError):
            session.fail(works, error.message, error.code)
            return
        if isinstance(error, Stopped) and all(work.cancelled or work.closed for work in works):
            session.fail(works, "cancelled")
            return
        if isinstance(error, Interrupted):
            log.warning("interrupted work that ignored its cancel", exc_info=error)
        else:
            log.error("failed to process a request", exc_info=error)
        session.fail(
            works,
            f"Failed to process the request(s) for model '{self.load.instance_name}', "
            f"message: {describe_exception(error)}",
        )


def model_file(load: link.Load) -> Path:
    if load.backend_file:
        return Path(load.backend_file)
    return Path(load.folder, str(load.version), load.config["default_model_filename"])


def is_models_own(load: link.Load, path: Path) -> bool:
    """Whether the file is the model's code. An environment in its folder does not count."""
    if Path(sys.prefix).is_relative_to(load.folder) and path.is_relative_to(sys.prefix):
        return False
    return path.is_relative_to(load.folder) or path == model_file(load)


def model_dims(tensor: link.Config) -> list[int]:
    """Return the shape of a config's input or output as the model sees it, without the batch."""
    return list(tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"])


def is_async(function: Callable[..., object]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def undecorated(function: Callable[..., object]) -> Callable[..., object]:
    """Find any async function behind plain decorators, such as `torch.no_grad()`."""
    found: Callable[..., object] = inspect.unwrap(function, stop=is_async)
    return found


def describe_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()


def when_all_cancelled(session: Session, works: list[Work], stop: Callable[[], None]) -> None:
    """Call `stop` once every request that shares a call of the model has been cancelled."""

    def check() -> None:
        if all(work.cancelled for work in works):
            stop()

    session.watch(works, check)
