"""One Python model in a thread of the test's own process, with the test as its server.

The thread runs the real backend on a real link, so a model behaves as it does in a host. What a
host would do to its whole process, such as to exit with the link, is left out.
"""

import itertools
import socket
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from tercet.model_repo.backends.python import open_python_model
from tercet.model_repo.backends.triton import pb_utils
from tercet.model_repo.host.backend import Backend, is_models_own, model_file
from tercet.model_repo.host.child_calls import ChildCallClient
from tercet.model_repo.host.session import Session, Work
from tercet.model_repo.ipc import framing, link
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Job, Request, Response

StandIn = Callable[[link.Invoke], Iterator[Response]]

_FINALIZE_TIMEOUT = 10
_job_ids = itertools.count(1)
_open: list["ModelThread"] = []
_before: list[list[Any]] = []  # This saves `sys.path` and `sys.path_hooks` while any model is open.


class ModelThread:
    """Only one thread at a time may use it. It delivers signals and replies in that thread."""

    backend: Backend

    def __init__(self, load: link.Load, stand_in: StandIn, resources: ExitStack) -> None:
        self._load = load
        self._stand_in = stand_in
        self._work, self._far_work = map(resources.enter_context, socket.socketpair())
        self._signals, far_signals = map(resources.enter_context, socket.socketpair())
        self._session = Session(self._far_work, far_signals)
        self._reader = framing.Reader[link.Report](link.Report)
        self._reports: list[link.Report] = []
        self._children: dict[int, Iterator[Response]] = {}
        self._crash: BaseException | None = None
        self._raised: dict[int, BaseException] = {}
        self._thread = threading.Thread(target=self._run, name=load.instance_name, daemon=True)
        self._running = False

    def describe(self) -> link.Described:
        self._make_current()
        with _without_arguments():
            self._thread.start()
            described = self._receive()
        assert isinstance(described, link.Described)
        return described

    def initialize(self, config: link.Config) -> None:
        with _without_arguments():
            framing.send(self._work, [link.Initialize(config)])
            self._receive()

    def run(self, requests: list[Request]) -> Generator[tuple[int, Response], None, None]:
        """Run a batch, and yield each response with its request's index. Closing cancels it."""
        if self._running:
            raise RuntimeError("the model is still streaming: leave that `with` block first")
        self._make_current()
        jobs = [Job(next(_job_ids), request, 1, sys.maxsize) for request in requests]
        indices = {job.job_id: index for index, job in enumerate(jobs)}
        live = set(indices)
        framing.send(self._work, [link.Submit(jobs)])
        self._running = True
        try:
            while live:
                report = self._receive()
                if isinstance(report, link.Released):
                    live.discard(report.job_id)
                elif isinstance(report, link.Responded) and report.job_id in live:
                    if report.response.final and report.job_id in self._raised:
                        raise self._raised.pop(report.job_id)
                    yield indices[report.job_id], report.response
                    self._signal(link.Credit(report.job_id, 1, 0))
        except (Exception, GeneratorExit):  # After Ctrl-C or a timeout, the model may be stuck.
            self._cancel(live)
            raise
        finally:
            self._running = False

    def stop(self) -> None:
        self._make_current()
        with suppress(OSError):
            framing.send(self._work, [link.Stop()])
            self._work.settimeout(_FINALIZE_TIMEOUT)
            with suppress(EOFError):
                while True:
                    self._receive()

    def _cancel(self, live: set[int]) -> None:
        """Cancel the jobs, and return when the model has stopped."""
        for job_id in live:
            self._signal(link.Cancel(job_id))
        while live and self._thread.is_alive():
            if isinstance(report := self._receive(), link.Released):
                live.discard(report.job_id)
        self._raised.clear()

    def _signal(self, signal: link.Cancel | link.Credit) -> None:
        framing.send(self._signals, [signal])
        self._session.read_signals()

    def _receive(self) -> link.Report:
        """Run child calls until another report comes. If the thread has ended, raise the cause."""
        while True:
            while not self._reports:
                try:
                    self._reports = self._reader.read(self._work)
                except EOFError:
                    self._thread.join()
                    crash, self._crash = self._crash, None
                    if crash is None:
                        raise
                    raise crash from crash.__cause__
            report = self._reports.pop(0)
            if isinstance(report, link.ChildCallMessage):
                self._run_child_call(report)
            elif isinstance(report, link.Described | link.Ready | link.Responded | link.Released):
                return report

    def _run_child_call(self, call: link.ChildCallMessage) -> None:
        number, reply = call.number, self._session.child_calls.reply
        if isinstance(call, link.Manage):
            message = "models cannot be loaded or unloaded here: use `tercet.testing.serve`"
            reply(link.Reply(number, Response.failure(message, Code.UNSUPPORTED)))
        elif isinstance(call, link.Abandon):
            self._children[number] = iter([Response.failure("cancelled", Code.CANCELLED)])
        else:
            if isinstance(call, link.Invoke):
                self._children[number] = self._stand_in(call)
            response = Response.failure("the stand-in failed")
            try:
                response = next(self._children[number], Response())
            except InferenceError as error:
                response = Response.failure(error.message, error.code)
            finally:
                reply(link.Reply(number, response))

    def _make_current(self) -> None:
        """Point at this model the globals that a host, with its one model, sets only once."""
        ChildCallClient.current = self._session.child_calls
        pb_utils._model_dir = str(model_file(self._load).parent)

    def _run(self) -> None:
        session = self._session
        try:
            backend = self.backend = open_python_model(self._load)
            backend.fail = self._fail  # type: ignore[method-assign]
            backend.splits_batches = False  # That would hide a fault that only a batch shows.
            session.enqueue(backend.describe())
            if isinstance(command := session.receive(), link.Initialize):
                backend.initialize(command.config)
                session.enqueue(link.Ready())
                backend.serve(session)
                backend.finalize()
        except BaseException as error:
            self._crash = error
        finally:
            with suppress(OSError):
                self._far_work.shutdown(socket.SHUT_WR)

    def _fail(self, session: Session, works: list[Work], error: BaseException) -> None:
        """Keep the exception itself, so that the test gets it with its traceback."""
        self._raised |= dict.fromkeys([work.job_id for work in works], error)
        session.fail(works, repr(error))


@contextmanager
def open_model_thread(load: link.Load, stand_in: StandIn) -> Iterator[ModelThread]:
    """Open a model's thread, and hide other models' modules, whose names (`1.model`) collide."""
    with ExitStack() as resources:
        thread = ModelThread(load, stand_in, resources)
        for other in _open:
            _forget_modules(other._load)
        if not _open:
            _before[:] = [list(sys.path), list(sys.path_hooks)]
        _open.append(thread)
        resources.callback(_close, thread)
        try:
            yield thread
        finally:
            thread.stop()


def _without_arguments() -> AbstractContextManager[object]:
    """Hide pytest's arguments from a model that parses the command line as it loads."""
    return patch.object(sys, "argv", sys.argv[:1])


def _close(thread: ModelThread) -> None:
    _open.remove(thread)
    _forget_modules(thread._load)
    if not _open:
        sys.path[:], sys.path_hooks[:] = _before
        ChildCallClient.current = None


def _forget_modules(load: link.Load) -> None:
    for name, module in list(sys.modules.items()):
        file: Any = getattr(module, "__dict__", {}).get("__file__")
        is_its = isinstance(file, str) and is_models_own(load, Path(file))
        if name == str(load.version) or (is_its and not _is_a_test(Path(file))):
            del sys.modules[name]


def _is_a_test(file: Path) -> bool:
    return file.name == "conftest.py" or file.name.startswith("test_")
