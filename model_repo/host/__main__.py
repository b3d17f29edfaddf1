"""A host process: load one instance of a model, and serve it until told to stop.

The program starts as a fork server, from which each host is forked.
"""

import faulthandler
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from tercet.model_repo.host import debugger
from tercet.model_repo.host.backend import (
    Backend,
    describe_exception,
    is_models_own,
    log,
    model_file,
)
from tercet.model_repo.host.controls import Controls
from tercet.model_repo.host.files import pin_files
from tercet.model_repo.host.forks import forget_modules_in, fork_hosts
from tercet.model_repo.host.session import Session
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.malloc import tune_malloc
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.model_repo.ipc.rings import Rings

_EXIT_TIMEOUT = 2


def main() -> None:
    faulthandler.enable()
    _leave_signals_to_the_server()
    requests, lifeline, *terminal = map(int, sys.argv[1:-1])
    del sys.argv[1:]  # A model may parse them as its own.
    for descriptor in terminal:
        os.set_inheritable(descriptor, False)
    server = os.getppid()
    _, *descriptors = fork_hosts(socket.socket(fileno=requests))  # The first is its own lifeline.
    os.close(lifeline)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    _run_host(descriptors, partial(debugger.install, server, terminal))


def _wake_without_preempting() -> None:
    """Let the server finish its turn when it wakes this thread, which keeps its share of the CPU.

    The threads that read cancels and replies have started already, so they still preempt.
    """
    with suppress(OSError):  # A sandbox may refuse it.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _run_host(descriptors: list[int], install_debugger: Callable[[str], None]) -> None:
    sys.setswitchinterval(0.001)  # A model that computes in Python holds up a cancel this long.
    tune_malloc(bounded=False)
    memory, *sockets = descriptors
    work, signals, replies, freed = (socket.socket(fileno=fd) for fd in sockets)
    rings = Rings(memory, freed, is_host=True)
    os.close(memory)
    for resource in (work, signals, replies, freed):
        os.register_at_fork(after_in_child=resource.close)
    session = Session(work, signals, rings)
    session.start(replies)
    _wake_without_preempting()

    load = session.receive()
    assert isinstance(load, link.Load)
    session.read_signals()  # The log settings must be in force before the model is imported.
    log.name = f"tercet.model.{load.instance_name}"
    install_debugger(load.instance_name)
    try:
        forget_modules_in([Path(load.folder), model_file(load).parent])
        pin_files(load.folder, load.archive, load.journal)
        backend: Backend = resolve_name(load.factory)(load)
        session.enqueue(backend.describe())
        initialize = session.receive()
        assert isinstance(initialize, link.Initialize)
        backend.initialize(initialize.config)
        backend.watch_readiness(session)
    except BaseException as error:
        session.enqueue(link.LoadFailed(_explain(error, load)))
        session.flush()
        return
    if "sequence_batching" in initialize.config:
        session.controls = Controls(initialize.config)
        session.on_sequence_end = backend.end_sequence
    session.enqueue(link.Ready())
    backend.serve(session)
    session.flush()
    backend.finalize()


def _leave_signals_to_the_server() -> None:
    """Ignore the signals that a service manager sends, to stay until the server has drained.

    An empty handler, unlike SIG_IGN, is not passed on to programs that the model runs.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: None)


def _explain(error: BaseException, load: link.Load) -> Problem:
    if isinstance(error, LoadError):
        return error.problem
    shown = error.__traceback__  # The frames that import the model tell its author nothing.
    while shown and not is_models_own(load, Path(shown.tb_frame.f_code.co_filename)):
        shown = shown.tb_next
    if shown is None and not isinstance(error, SyntaxError):
        shown = error.__traceback__
    log.error("failed to load", exc_info=(type(error), error, shown))
    message = describe_exception(error)
    if isinstance(error, SyntaxError):
        return Problem(f"SyntaxError: {error.msg}", file=error.filename or "", line=error.lineno)
    hint = ""
    if isinstance(error, ModuleNotFoundError):
        has_own = "EXECUTION_ENV_PATH" in load.config["parameters"]
        where = "in the model's environment" if has_own else f"for {sys.executable}"
        hint = f"install it {where}, or put it beside the model"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_models_own(load, Path(frame.filename)):
            return Problem(message, hint, frame.filename, frame.lineno)
    return Problem(message, hint, load.folder)


if __name__ == "__main__":
    try:
        main()
    except BaseException as error:
        if not isinstance(error, EOFError | OSError):  # Those mean that the link has gone.
            traceback.print_exc()
        os._exit(1)
    # Exit handlers may run, but a thread of the model's must not keep the process.
    timer = threading.Timer(_EXIT_TIMEOUT, os._exit, [0])
    timer.daemon = True
    timer.start()
