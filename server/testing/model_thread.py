"""One Python model in a thread of the test's own process, with the test as its server.

The thread runs the real backend on a real link, so a model behaves as it does in a host. What a
host would do to its whole process, such as to exit with the link, is left out.
"""

import itertools
import math
import select
import socket
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from tercet.model_repo.backends.python import open_python_model
from tercet.model_repo.backends.triton import pb_utils
from tercet.model_repo.host.backend import Backend, is_models_own, model_file
from tercet.model_repo.host.child_calls import ChildCallClient
from tercet.model_repo.host.controls import Controls
from tercet.model_repo.host.session import Session, Work
from tercet.model_repo.ipc import framing, link
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Job, Request, Response, SequenceId

StandIn = Callable[[link.Invoke], Iterator[Response]]
Around = Callable[["ModelThread"], AbstractContextManager[object]]  # It spans the thread's life.

_FINALIZE_TIMEOUT = 10
_STUCK_TIMEOUT = 0.5  # A model that has already missed a time limit gets only this long to end.
_job_ids = itertools.count(1)
_open: list["ModelThread"] = []
_before: list[list[Any]] = []  # This saves `sys.path` and `sys.path_hooks` while any model is open.


class Stuck(BaseException):
    """The model has missed a time limit. Unlike `TimeoutError`, this cannot be the model's own."""


class ModelThread:
    """One thread at a time may use it, and delivers its signals and replies. Any may `cancel`."""

    backend: Backend

    def __init__(self, load: link.Load, stand_in: StandIn, resources: ExitStack) -> None:
        self._load = load
        self._stand_in = stand_in
        self._work, self._far_work = map(resources.enter_context, socket.socketpair())
        self._signals, far_signals = map(resources.enter_context, socket.socketpair())
        self.session = Session(self._far_work, far_signals)
        self._reader = framing.Reader[link.Report](link.Report)
        self._reports: list[link.Report] = []
        self._children: dict[int, Iterator[Response]] = {}
        self._crash: BaseException | None = None
        self._raised: dict[int, BaseException] = {}
        self._thread = threading.Thread(target=self._run, name=load.instance_name, daemon=True)
        self._running = False
        self._live: set[int] = set()
        self._cancelled = False
        self._cleanups: set[int] = set()  # A cancel does not reach these child calls.
        self._sequence_ended = threading.Event()
        self._deadline = math.inf
        self._finalize_timeout: float = _FINALIZE_TIMEOUT

    def is_own(self, file: Path) -> bool:
        return is_models_own(self._load, file) and not _is_a_test(file)

    @contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        """Make a wait for the model raise `Stuck`, once that time has passed."""
        self._deadline = time.monotonic() + seconds
        try:
            yield
        finally:
            self._deadline = math.inf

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
        live = self._live = set(indices)
        self._cancelled = False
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
            self._cancel_and_wait(requests)
            raise
        else:
            self._end_sequences(requests)
        finally:
            self._running = False

    def cancel(self) -> None:
        """Cancel the running batch. Its model has been told when this returns."""
        self._cancelled = True
        for job_id in list(self._live):
            self._signal(link.Cancel(job_id))

    def stop(self) -> None:
        self._make_current()
        with suppress(OSError, Stuck), self.time_limit(self._finalize_timeout):
            self.cancel()
            framing.send(self._work, [link.Stop()])
            with suppress(EOFError):
                while True:
                    self._receive()

    def _cancel_and_wait(self, requests: list[Request]) -> None:
        self.cancel()
        while self._live and self._thread.is_alive():
            if isinstance(report := self._receive(), link.Released):
                self._live.discard(report.job_id)
        self._raised.clear()
        self._end_sequences(requests)

    def _end_sequences(self, requests: list[Request]) -> None:
        """A cancel ends its request's sequence. Return once the model has been told."""
        if self._cancelled and self.session.controls is not None:
            for request in requests:
                sequence: Any = request.parameters["sequence_id"]
                self._sequence_ended.clear()
                framing.send(self._work, [link.EndSequence(sequence, "cancelled")])
                self._sequence_ended.wait(_FINALIZE_TIMEOUT)

    def _on_sequence_end(self, sequence: SequenceId, why: str) -> None:
        self.backend.end_sequence(sequence, why)
        self._sequence_ended.set()

    def _wait_for_report(self) -> None:
        if self._deadline < math.inf:
            poller, left = select.poll(), self._deadline - time.monotonic()
            poller.register(self._work, select.POLLIN)
            if left < 0 or not poller.poll(1000 * left):
                self._finalize_timeout = _STUCK_TIMEOUT
                raise Stuck

    def _signal(self, signal: link.Cancel | link.Credit) -> None:
        with self.session.lock:
            framing.send(self._signals, [signal])
            self.session.read_signals()

    def _receive(self) -> link.Report:
        """Run child calls until another report comes. If the thread has ended, raise the cause."""
        while True:
            while not self._reports:
                self._wait_for_report()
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
        number, reply = call.number, self.session.child_calls.reply
        if isinstance(call, link.Invoke) and call.cleanup:
            self._cleanups.add(number)
        if isinstance(call, link.Manage):
            message = "models cannot be loaded or unloaded here: use `tercet.testing.serve`"
            reply(link.Reply(number, Response.failure(message, Code.UNSUPPORTED)))
        elif isinstance(call, link.Abandon):
            self._children[number] = iter([Response.failure("cancelled", Code.CANCELLED)])
        elif self._cancelled and self._live and number not in self._cleanups:
            reply(link.Reply(number, Response.failure("cancelled", Code.CANCELLED)))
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
        ChildCallClient.current = self.session.child_calls
        pb_utils._model_dir = str(model_file(self._load).parent)

    def _run(self) -> None:
        session = self.session
        # A host's main thread is no daemon, and the threads that a model starts inherit that.
        # Python has already noted that it need not wait for this thread.
        if Session.current is session:
            self._thread._daemonic = False  # type: ignore[attr-defined]
        try:
            backend = self.backend = open_python_model(self._load)
            backend.fail = self._fail  # type: ignore[method-assign]
            backend.splits_batches = False  # That would hide a fault that only a batch shows.
            session.enqueue(backend.describe())
            if isinstance(command := session.receive(), link.Initialize):
                backend.initialize(command.config)
                if "sequence_batching" in command.config:
                    session.controls = Controls(command.config)
                    session.on_sequence_end = self._on_sequence_end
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
        self._raised |= dict.fromkeys([w.job_id for w in works if not w.cancelled], error)
        session.fail(works, repr(error))


@contextmanager
def open_model_thread(load: link.Load, stand_in: StandIn, around: Around) -> Iterator[ModelThread]:
    """Open a model's thread, and hide other models' modules, whose names (`1.model`) collide."""
    with ExitStack() as resources:
        thread = ModelThread(load, stand_in, resources)
        for other in _open:
            _forget_modules(other._load)
        if not _open:
            _before[:] = [list(sys.path), list(sys.path_hooks)]
        _open.append(thread)
        resources.callback(_close, thread)
        resources.enter_context(around(thread))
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
