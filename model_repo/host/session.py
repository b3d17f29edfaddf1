"""The host's end of the link.

The main thread reads orders and runs the model. A second thread reads signals, so a cancel arrives
while the model blocks. The main thread reads them too, just before each start: a model that holds
the GIL starves the second thread, and nothing may start that the server has already cancelled.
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

from tercet.model_repo.host.controls import Controls
from tercet.model_repo.host.interrupts import Interrupted, in_model_code
from tercet.model_repo.ipc import framing, link
from tercet.model_repo.logging import logs
from tercet.scheduler.custom_metrics import Key, Series
from tercet.scheduler.errors import Code
from tercet.scheduler.messages import Job, Request, Response, SequenceId

_INTERRUPT = signal.SIGRTMIN + 3  # One that no model is likely to want.
_INTERRUPT_RETRY_MS = 5
_JAM_DELAY = 0.02


class Work:
    """A job that has started. It is released when it is closed and its batch has ended."""

    cancelled = False
    closed = False  # Its final response has been sent.
    in_batch = True
    rescheduled = False  # It is to go back in line when its batch ends.
    filler = False  # It only keeps other work in its row, and the server does not know of it.
    row: int | None = None  # The row of the batch that its sequence owns, if it owns one.
    on_signal: Callable[[], None] | None = None  # Called from any thread, on a cancel or credit.
    on_cancel: Callable[[], None] | None = None  # Likewise, and first: it raises a kernel's flag.

    def __init__(self, job: Job) -> None:
        self.job_id = job.job_id
        self.request = job.request
        self.credit = job.credit
        self.credit_bytes = job.credit_bytes

    @classmethod
    def filling(cls, request: Request) -> "Work":
        work = cls(Job(0, request))
        work.filler = work.cancelled = work.closed = True
        return work

    @property
    def must_wait(self) -> bool:
        return (self.credit <= 0 or self.credit_bytes <= 0) and not (self.cancelled or self.closed)


@dataclass(slots=True)
class Batch:
    first_job_id: int
    works: list[Work]
    started_at: float


class Session:
    def __init__(self, work_socket: socket.socket, signal_lane: socket.socket) -> None:
        self.work_socket = work_socket
        self.on_interrupt: Callable[[], object] | None = None
        self.controls: Controls | None = None
        self.on_sequence_end: Callable[[SequenceId, str], None] = lambda sequence, why: None
        self.changed_series: dict[Key, Series] = {}  # Any thread may add one.
        self._signal_lane = signal_lane
        self._signals_due = select.poll()  # Far cheaper than a read that finds nothing.
        self._signals_due.register(signal_lane, select.POLLIN)
        self._order_reader = framing.Reader[link.Command](link.Command, writable=True)
        self._signal_reader = framing.Reader[link.Signal](link.Signal, 1 << 14)
        self._orders: deque[link.Command] = deque()
        self._outbox: deque[link.Message] = deque()
        self._write_lock = threading.Lock()
        self._lock = threading.RLock()  # Guards what follows, and each `Work`.
        self._room = threading.Condition(self._lock)
        self._works: dict[int, Work] = {}
        self._last_begun = 0
        self._withdrawn: set[int] = set()  # Cancelled before they began.
        self._interrupting = False
        self._apply_logging: Callable[[logs.LogSettings], None] = logs.configure_logging
        signal.signal(_INTERRUPT, self._handle_interrupt)
        threading.Thread(target=self._watch_signals, name="tercet signals", daemon=True).start()

    def receive(self) -> link.Command:
        while (order := self.poll(0)) is None:
            pass
        return order

    def poll(self, flags: int = socket.MSG_DONTWAIT) -> link.Command | None:
        """None means that every report has been written, and so that the host may wait."""
        while True:
            if not self._orders:
                self.flush()
                self._orders.extend(self._order_reader.read(self.work_socket, flags))
                if not self._orders:
                    return None
            if not isinstance(order := self._orders.popleft(), link.EndSequence):
                return order
            self.on_sequence_end(order.sequence, order.why)

    def enqueue(self, message: link.Message) -> None:
        """Queue a report. It is written before the host next waits or runs the model."""
        self._outbox.append(message)

    def post_for(self, job_ids: Sequence[int], child_call: link.Invoke | link.Manage) -> None:
        """Queue an errand for those jobs. If they have all been released, it is for none."""
        with self._lock:
            child_call.job_ids = self.unreleased(job_ids)
            if isinstance(child_call, link.Invoke) and not child_call.job_ids:
                child_call.cleanup = False
            self.enqueue(child_call)

    def unreleased(self, job_ids: Sequence[int]) -> list[int]:
        return [job_id for job_id in job_ids if job_id in self._works]

    def catch_up(self) -> None:
        with self._lock:
            self._read_signals()

    def flush(self) -> None:
        with self._write_lock:
            count = len(self._outbox)
            if self.changed_series:  # First, so that whoever has an answer finds them updated.
                for key in reversed(list(self.changed_series)):
                    self._outbox.appendleft(link.Recorded(self.changed_series.pop(key)))
                    count += 1
            if count:
                framing.send(self.work_socket, [self._outbox.popleft() for _ in range(count)])

    def begin(self, submit: link.Submit) -> Batch | None:
        """Start the jobs that are still wanted. If there are any, the caller must `end` them."""
        first_job_id = submit.jobs[0].job_id
        works = []
        with self._lock:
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
            rows.get(row) or Work.filling(self.controls.filler(like))
            for row in range(max(rows) + 1)
        ]

    def end(self, batch: Batch) -> None:
        seconds = time.perf_counter() - batch.started_at
        with self._lock:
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
        """Queue a response. One to work that is cancelled or closed is discarded."""
        with self._lock:
            if work.closed:
                return
            if not work.cancelled:
                self.enqueue(link.Responded(work.job_id, response))
            if response.final:
                work.closed = True
                if not work.in_batch:
                    self._release(work)
            else:
                work.credit -= 1
                work.credit_bytes -= response.size

    def respond_when_room(self, work: Work, response: Response) -> None:
        """Block this thread while the reader is behind, then send."""
        patience = _JAM_DELAY if threading.current_thread() is threading.main_thread() else None
        while True:
            with self._lock:
                if response.final or self._room.wait_for(lambda: not work.must_wait, patience):
                    self.respond(work, response)
                    break
                self.enqueue(link.SendBlocked(work.job_id))
                patience = None
            self.flush()
        self.flush()

    def fail(self, works: list[Work], message: str, code: Code = Code.INTERNAL) -> None:
        with self._lock:
            for work in works:
                self.respond(work, Response.failure(message, code))
            self._room.notify_all()

    def watch(self, works: list[Work], callback: Callable[[], None]) -> None:
        """Call back now, and then on each cancel or credit for any of the works."""
        with self._lock:
            for work in works:
                work.on_signal = callback
            callback()

    @property
    def has_lingering_work(self) -> bool:
        """Whether any work has outlived its batch."""
        with self._lock:
            return not all(work.in_batch for work in self._works.values())

    def _release(self, work: Work, *, rescheduled: bool = False) -> None:
        work.on_signal = None
        del self._works[work.job_id]
        self.enqueue(link.Released(work.job_id, rescheduled))

    def _watch_signals(self) -> None:
        poller = select.poll()
        poller.register(self._signal_lane, select.POLLIN)
        main_thread = threading.main_thread().ident
        assert main_thread is not None
        try:
            while True:
                poller.poll(_INTERRUPT_RETRY_MS if self._interrupting else None)
                with self._lock:
                    self._read_signals()
                    self._interrupting &= self._all_abandoned()
                if self._outbox:
                    self.flush()
                if self._interrupting:
                    signal.pthread_kill(main_thread, _INTERRUPT)
        except (EOFError, OSError):
            os._exit(1)  # The server has gone.

    def _read_signals(self) -> None:
        while self._signals_due.poll(0):
            for message in self._signal_reader.read(self._signal_lane, socket.MSG_DONTWAIT):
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
        else:
            work.credit += message.count
            work.credit_bytes += message.size
        self._room.notify_all()
        if work.on_signal is not None:
            work.on_signal()

    def _all_abandoned(self) -> bool:
        works = list(self._works.values())
        return bool(works) and all(work.cancelled or work.closed for work in works)

    def _handle_interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._interrupting and self._all_abandoned() and in_model_code(frame):
            self._interrupting = False
            raise Interrupted
