"""The host's end of the link.

The main thread reads commands and runs the model. A second thread reads signals, so a cancel
arrives while the model blocks. The main thread reads them too, just before each start: a model that
holds the GIL starves the second thread, and nothing may start that the server has cancelled.
"""

import os
import select
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING

from tercet.model_repo.host.child_calls import ChildCallClient
from tercet.model_repo.host.controls import Controls
from tercet.model_repo.host.interrupts import Interrupted, in_model_code
from tercet.model_repo.ipc import framing, link
from tercet.model_repo.ipc.rings import Rings
from tercet.model_repo.logging import logs
from tercet.scheduler.custom_metrics import Key, Series
from tercet.scheduler.errors import Code
from tercet.scheduler.messages import Job, Request, Response, SequenceId
from tercet.scheduler.window import Window

if TYPE_CHECKING:
    from tercet.model_repo.host.calls import ModelCall

_INTERRUPT = signal.SIGRTMIN + 3  # No model is likely to use this signal.
_INTERRUPT_RETRY_MS = 5
_SEND_BLOCKED_DELAY = 0.02  # The main thread waits this long for credit before it says so.


class Work:
    """A job that has started. It is released once it is closed and its batch and threads end."""

    cancelled = False
    closed = False  # Its final response has been sent.
    in_batch = True
    rescheduled = False  # It is queued again when its batch ends.
    filler = False  # It pads an empty row of a sequence batch. The server does not know of it.
    row: int | None = None  # Its sequence owns this row of the batch.
    call: "ModelCall | None" = None  # This is the latest call of the model that it was in.
    holds = 0  # Its calls have started this many threads and tasks that still run.
    on_signal: Callable[[], None] | None = None  # Any thread may call this, on a cancel or credit.
    on_cancel: Callable[[], None] | None = None  # On a cancel, this is called before `on_signal`.

    def __init__(self, job: Job) -> None:
        self.job_id = job.job_id
        self.request = job.request
        self.window = Window(job.credit, job.credit_bytes)

    @classmethod
    def make_filler(cls, request: Request) -> "Work":
        work = cls(Job(0, request))
        work.filler = work.cancelled = work.closed = True
        return work

    @property
    def must_wait(self) -> bool:
        return self.window.full and not (self.cancelled or self.closed)


@dataclass(slots=True)
class Batch:
    first_job_id: int
    works: list[Work]
    started_at: float


class Session:
    current: "Session | None" = None  # This is set only in a host process.

    def __init__(
        self, work_socket: socket.socket, signal_socket: socket.socket, rings: Rings | None = None
    ) -> None:
        self.work_socket = work_socket
        self._rings = rings
        self.child_calls = ChildCallClient(self._enqueue_child_call, self.flush)
        self.on_interrupt: Callable[[], object] | None = None
        self.on_stopping: Callable[[bool], None] | None = None  # See `check_stops`.
        self.controls: Controls | None = None
        self.on_sequence_end: Callable[[SequenceId, str], None] = lambda sequence, why: None
        self.changed_series: dict[Key, Series] = {}  # Any thread may add one.
        self._signal_socket = signal_socket
        self._signals_due = select.poll()  # This is far cheaper than a read that finds nothing.
        self._signals_due.register(signal_socket, select.POLLIN)
        self._command_reader = framing.Reader[link.Command](
            link.Command, writable=True, rings=rings
        )
        self._signal_reader = framing.Reader[link.Signal](link.Signal, 1 << 14)
        self._commands: deque[link.Command] = deque()
        self._outbox: list[link.Message] = []
        # This queues a report, which is written before the host next waits or runs the model.
        self.enqueue = self._outbox.append
        self._write_lock = threading.Lock()
        self.lock = threading.RLock()  # It guards what follows, and each `Work`.
        self._credit_arrived = threading.Condition(self.lock)
        self._works: dict[int, Work] = {}
        self._last_begun = 0
        self._withdrawn: set[int] = set()  # These jobs were cancelled before they began.
        self._interrupting = False
        self._apply_logging: Callable[[logs.LogSettings], None] = logs.configure_logging

    def start(self, reply_socket: socket.socket) -> None:
        """Make this the session of the process, which from now on exits when the link closes."""
        Session.current, ChildCallClient.current = self, self.child_calls
        signal.signal(_INTERRUPT, self._handle_interrupt)
        _start_reader("tercet signals", self._watch_signals)
        _start_reader("tercet replies", lambda: self._watch_replies(reply_socket))

    def receive(self) -> link.Command:
        while (command := self.poll(0)) is None:
            pass
        return command

    def poll(self, flags: int = socket.MSG_DONTWAIT) -> link.Command | None:
        """Return the next command. If there is none yet, write all reports and return None."""
        while True:
            if not self._commands:
                self.flush()
                self._commands.extend(self._command_reader.read(self.work_socket, flags))
                if not self._commands:
                    return None
            if not isinstance(command := self._commands.popleft(), link.EndSequence):
                return command
            self.on_sequence_end(command.sequence, command.why)

    def unreleased(self, job_ids: Sequence[int]) -> list[int]:
        return [job_id for job_id in job_ids if job_id in self._works]

    def read_signals(self) -> None:
        """Apply the cancels and credit that have arrived, without waiting for the signal thread."""
        with self.lock:
            self._read_signals()

    def flush(self) -> None:
        with self._write_lock:
            messages = self._outbox[:]
            del self._outbox[: len(messages)]  # Another thread may have added more.
            if self.changed_series:  # Metrics go first, so an answered caller finds them current.
                keys = list(self.changed_series)
                messages[:0] = [link.Recorded(self.changed_series.pop(key)) for key in keys]
            if messages:
                framing.send(self.work_socket, messages, self._rings)

    def begin(self, submit: link.Submit) -> Batch | None:
        """Start the jobs that are still wanted. If there are any, the caller must `end` them."""
        first_job_id = submit.jobs[0].job_id
        works = []
        with self.lock:
            self._read_signals()
            for job in submit.jobs:
                if job.job_id in self._withdrawn:
                    self._withdrawn.remove(job.job_id)
                else:
                    work = self._works[job.job_id] = Work(job)
                    works.append(work)
            self._last_begun = submit.jobs[-1].job_id
            if not works:
                self.enqueue(link.Finished(first_job_id, None))
                return None
            self.enqueue(link.Started([work.job_id for work in works]))
        self.flush()
        if self.controls is not None:
            slots = {job.job_id: job.slot for job in submit.jobs}
            for work in works:
                work.row = slots[work.job_id]
                self.controls.add_to(work.request)
            works = self.in_rows(works)
        return Batch(first_job_id, works, time.perf_counter())

    def in_rows(self, works: list[Work]) -> list[Work]:
        """Where sequences own rows, put each work in its own, and fill the rows that have none."""
        if self.controls is None or works[0].row is None:
            return works
        rows, like = {work.row or 0: work for work in works}, works[0].request
        return [
            rows.get(row) or Work.make_filler(self.controls.filler(like))
            for row in range(max(rows) + 1)
        ]

    def end(self, batch: Batch) -> None:
        seconds = time.perf_counter() - batch.started_at
        with self.lock:
            for work in batch.works:
                work.in_batch = False
                if work.rescheduled and not work.closed:
                    work.closed = True
                    self._release(work, rescheduled=True)
                elif work.closed and not work.filler:
                    work.rescheduled = False
                    self._release(work)
            self.enqueue(link.Finished(batch.first_job_id, seconds))

    def respond(self, work: Work, response: Response) -> None:
        """Queue a response, or discard it if the work is cancelled or closed."""
        with self.lock:
            if work.closed:
                return
            work.window.spend(response)
            if not work.cancelled:
                self.enqueue(link.Responded(work.job_id, response))
            if response.final:
                work.closed = True
                if not work.in_batch:
                    self._release(work)

    def respond_blocking(self, work: Work, response: Response) -> None:
        """Block this thread while the reader is behind, then send."""
        timeout = (
            _SEND_BLOCKED_DELAY if threading.current_thread() is threading.main_thread() else None
        )
        while True:
            with self.lock:
                if response.final or self._credit_arrived.wait_for(
                    lambda: not work.must_wait, timeout
                ):
                    self.respond(work, response)
                    break
                self.enqueue(link.SendBlocked(work.job_id))
                timeout = None
            self.flush()
        self.flush()

    def fail(self, works: list[Work], message: str, code: Code = Code.INTERNAL) -> None:
        with self.lock:
            for work in works:
                self.respond(work, Response.failure(message, code))
            self._credit_arrived.notify_all()

    def watch(self, works: list[Work], callback: Callable[[], None]) -> None:
        """Call back now, and then on each cancel or credit for any of the works."""
        with self.lock:
            for work in works:
                work.on_signal = callback
            callback()

    @property
    def has_lingering_work(self) -> bool:
        """Whether any work has outlived its batch."""
        with self.lock:
            return not all(work.in_batch for work in self._works.values())

    @property
    def has_unattended_work(self) -> bool:
        """Whether any wanted work has outlived its batch, with no thread or task of its own."""
        works = list(self._works.values())
        return not all(w.in_batch or w.holds or w.cancelled or w.closed for w in works)

    def hold(self, works: list[Work]) -> None:
        """Keep the works from being released until `unhold`. The caller has the lock."""
        for work in works:
            work.holds += 1

    def unhold(self, works: list[Work]) -> None:
        for work in works:
            work.holds -= 1
            if work.closed and not work.in_batch and self._works.get(work.job_id) is work:
                self._release(work)

    def check_stops(self) -> None:
        """Tell `on_stopping` whether any call is cancelled whose works are not yet released."""
        if self.on_stopping is not None:
            with self.lock:
                calls = (work.call for work in self._works.values() if work.cancelled)
                self.on_stopping(any(call is not None and call.cancelled for call in calls))

    def _enqueue_child_call(self, message: link.ChildCallMessage) -> None:
        """Queue a child call for those of its jobs that have not been released."""
        if isinstance(message, link.Read | link.Abandon):  # A finalizer must not take the lock.
            self.enqueue(message)
            return
        with self.lock:
            message.job_ids = self.unreleased(message.job_ids)
            if isinstance(message, link.Invoke) and not message.job_ids:
                message.cleanup = False
            self.enqueue(message)

    def _release(self, work: Work, *, rescheduled: bool = False) -> None:
        if work.holds and not rescheduled:
            return
        work.on_signal = work.call = None
        del self._works[work.job_id]
        if work.cancelled:
            self.check_stops()
        self.enqueue(link.Released(work.job_id, rescheduled))

    def _watch_signals(self) -> None:
        poller = select.poll()
        poller.register(self._signal_socket, select.POLLIN)
        main_thread = threading.main_thread().ident
        assert main_thread is not None
        while True:
            poller.poll(_INTERRUPT_RETRY_MS if self._interrupting else None)
            with self.lock:
                self._read_signals()
                self._interrupting &= self._all_abandoned()
            if self._outbox:
                self.flush()
            if self._interrupting:
                signal.pthread_kill(main_thread, _INTERRUPT)

    def _watch_replies(self, reply_socket: socket.socket) -> None:
        reader = framing.Reader[link.Reply](link.Reply, writable=True)
        while True:
            for reply in reader.read(reply_socket):
                if reply.response.error is not None:
                    self.read_signals()  # If a cancel is the reason, the model must see it first.
                self.child_calls.reply(reply)
                del reply

    def _read_signals(self) -> None:
        while self._signals_due.poll(0):
            for message in self._signal_reader.read(self._signal_socket, socket.MSG_DONTWAIT):
                if isinstance(message, link.Interrupt):
                    self._interrupting = self._all_abandoned()
                    if self._interrupting and self.on_interrupt is not None:
                        self.on_interrupt()
                elif isinstance(message, link.Logging):
                    self._apply_logging(message.settings)
                    self._apply_logging = logs.change_logging
                elif (work := self._works.get(message.job_id)) is not None:
                    self._signal(work, message)
                elif isinstance(message, link.Cancel) and message.job_id > self._last_begun:
                    self._withdrawn.add(message.job_id)
                    self.enqueue(link.Released(message.job_id))

    def _signal(self, work: Work, message: link.Cancel | link.Credit) -> None:
        if isinstance(message, link.Cancel):
            work.cancelled = True
            if (on_cancel := work.on_cancel) is not None:
                on_cancel()
            self.check_stops()
        else:
            work.window.grant(message.count, message.size)
        self._credit_arrived.notify_all()
        if work.on_signal is not None:
            work.on_signal()

    def _all_abandoned(self) -> bool:
        works = list(self._works.values())
        return bool(works) and all(work.cancelled or work.closed for work in works)

    def _handle_interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._interrupting and self._all_abandoned() and in_model_code(frame):
            self._interrupting = False
            raise Interrupted


def _start_reader(name: str, read: Callable[[], None]) -> None:
    def run() -> None:
        try:
            read()
        except (EOFError, OSError):
            os._exit(1)  # The server has gone.

    threading.Thread(target=run, name=name, daemon=True).start()
