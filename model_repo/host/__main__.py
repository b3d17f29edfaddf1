"""A host process: load one instance of a model, and serve it until told to stop."""

import faulthandler
import os
import signal
import socket
import sys
import threading
import traceback
from importlib import import_module
from pathlib import Path

from tercet.model_repo.backends.triton import custom_metrics
from tercet.model_repo.host.backend import Backend, describe_exception, is_models_own, log
from tercet.model_repo.host.child_calls import ChildCalls
from tercet.model_repo.host.controls import Controls
from tercet.model_repo.host.files import pin_files
from tercet.model_repo.host.session import Session
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.scheduler.tensors import reuse_buffers

_EXIT_PATIENCE = 2
# Backends are imported by name, so that each host loads only its own.
_OPENERS = {
    "cuda": ("cuda", "open_cuda_model"),
    "identity": ("identity", "IdentityBackend"),
    "llm": ("llm", "open_llm"),
    "onnxruntime": ("onnx.backend", "OnnxBackend"),
    "python": ("python", "open_python_model"),
}


def main() -> None:
    faulthandler.enable()
    sys.setswitchinterval(0.001)  # A model that computes in Python holds up a cancel this long.
    _leave_signals_to_the_server()
    reuse_buffers()
    work_socket, signal_lane, reply_lane = (socket.socket(fileno=int(fd)) for fd in sys.argv[1:4])
    del sys.argv[1:]  # A model may parse them as its own.
    for lane in (work_socket, signal_lane, reply_lane):
        lane.set_inheritable(False)
        os.register_at_fork(after_in_child=lane.close)
    session = Session(work_socket, signal_lane)
    ChildCalls.current = ChildCalls(session, reply_lane)
    custom_metrics.session = session

    load = session.receive()
    assert isinstance(load, link.Load)
    session.catch_up()  # The log settings must be in force before the model is imported.
    log.name = f"tercet.model.{load.instance_name}"
    try:
        pin_files(load.folder, load.archive, load.journal)
        backend = _open_backend(load, session)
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
    """A service manager signals every process, but a host must stay until the server has drained.

    An empty handler, unlike SIG_IGN, is not passed on to programs that the model runs.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def _open_backend(load: link.Load, session: Session) -> Backend:
    module, opener = _OPENERS["python" if load.backend_file else load.config["backend"]]
    if module == "python":
        from tercet.model_repo.backends.triton.origin import follow_threads

        follow_threads(session)
    backend: Backend = getattr(import_module(f"tercet.model_repo.backends.{module}"), opener)(load)
    return backend


def _explain(error: BaseException, load: link.Load) -> Problem:
    if isinstance(error, LoadError):
        return error.problem
    log.error("failed to load", exc_info=error)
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
    timer = threading.Timer(_EXIT_PATIENCE, os._exit, [0])
    timer.daemon = True
    timer.start()
