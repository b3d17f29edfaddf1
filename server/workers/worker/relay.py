"""Shares one of a worker's instances among its front ends.

The instance reports to the relay as it would to a scheduler, and each front end treats the relay as
the instance. The relay renumbers jobs, since two front ends may use the same ids. It decides only
what no single front end can: it stops the work of a front end that has gone, and it never
interrupts or kills an instance while live work is running there.
"""

import math
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Protocol

import trio

from tercet.model_repo.ipc import link
from tercet.scheduler.custom_metrics import Key, Series, keep
from tercet.scheduler.errors import Code
from tercet.scheduler.instance import Instance
from tercet.scheduler.instance_state import MIN_UNWIND
from tercet.scheduler.messages import Job, Response, SequenceId
from tercet.scheduler.spec import ModelSpec
from tercet.server.workers.protocol import messages
from tercet.server.workers.protocol.frames import LinkError, TooLongError
from tercet.server.workers.worker.child_call_router import ChildCallRouter
from tercet.server.workers.worker.sessions import FrontEndSession, RemoteJob

# A front end cancels at the deadline itself. A worker does so this much later, in case it cannot.
_DEADLINE_SLACK = 0.05
# After so long without a free slot, other front ends are told to send their work elsewhere.
_LONG_WORK = 0.05
_ENFORCE_PERIOD = 0.025


class Runner(Instance, Protocol):
    """An instance that may call other models."""

    on_child_call: Callable[[link.ChildCallMessage], None]

    def reply(self, reply: link.Reply) -> None: ...


class Relay:
    def __init__(self, instance: Runner, spec: ModelSpec) -> None:
        self.instance = instance
        self.sessions: dict[FrontEndSession, None] = {}
        # This maps a batch's first job id here to its front end, and its first job id there.
        self.batches: dict[int, tuple[FrontEndSession, int]] = {}
        self._grace = spec.cancel_grace
        self._sequencing = spec.sequencing
        self._sequences: dict[SequenceId, None] = {}  # The model believes that these are open.
        self._sequences_are_lost = False  # Their front end has gone, and the model is not yet told.
        self._gauges: dict[str, link.Measured] = {}
        self._series: dict[Key, Series] = {}
        self._router = ChildCallRouter(instance.reply)
        self._job_ids = count(1)
        self._remote_jobs: dict[int, RemoteJob] = {}
        # These batches wait for a slot. Each front end sends no more than the instance has slots.
        self._held: deque[tuple[FrontEndSession, list[Job]]] = deque()
        self._progressed_at = 0.0  # A batch last started or finished at this time.
        self._busy = False
        # This is set while abandoned work is overdue. It is infinite if live work delays the
        # interrupt.
        self._interrupted_at: float | None = None
        self._must_terminate = False  # The process is to be killed, once no live work runs in it.
        self._timer = trio.CancelScope()
        instance.on_child_call = self._run_child_call

    # The front ends' connections call the methods below.

    def open(self, session: FrontEndSession) -> None:
        self.sessions[session] = None
        for gauge in self._gauges.values():
            session.send(gauge)
        for series in self._series.values():
            session.send(link.Recorded(series))
        if self._busy:
            session.send(messages.Busy(True))
        self._wake_by(trio.current_time())

    def close(self, session: FrontEndSession) -> None:
        """Cancel all the work of a front end that has gone."""
        session.is_open = False
        del self.sessions[session]
        for remote_job in list(session.remote_jobs.values()):
            if self._grace is not None:
                remote_job.overdue_at = trio.current_time() + self._grace
                self._wake_by(remote_job.overdue_at)
            self._cancel(remote_job)
        self._router.close(session)
        self._sequences_are_lost = bool(self._sequences)
        self._wake_by(trio.current_time())

    def handle(self, session: FrontEndSession, message: messages.ToInstance) -> None:
        """Act on a front end's message. Raises `LinkError` if it breaks the protocol."""
        if isinstance(message, link.Submit):
            self._submit(session, message.jobs)
        elif isinstance(message, link.Cancel | link.Credit):
            self._apply_urgent(session, message)
        elif isinstance(message, link.Reply):
            self._router.deliver(session, message)
        elif isinstance(message, link.EndSequence):
            # While old sequences are lost, work is held, so the model has not seen this one.
            if not self._sequences_are_lost:
                self._sequences.pop(message.sequence, None)
                self.instance.end_sequence(message.sequence, message.why)
        elif isinstance(message, link.Interrupt):
            self.instance.interrupt()  # A host does so only if all that it runs is cancelled.
        else:  # The message is `Terminate`.
            self._must_terminate = True
            self._wake_by(trio.current_time())

    def _submit(self, session: FrontEndSession, jobs: list[Job]) -> None:
        if not jobs:
            raise LinkError("it sent an empty batch")
        for job in jobs:
            if job.job_id <= session.last_job_id:
                raise LinkError("it sent job ids that do not rise")
            session.last_job_id = job.job_id
        for job in jobs:
            deadline = math.inf
            if job.timeout < math.inf:
                deadline = trio.current_time() + job.timeout
                self._wake_by(deadline + _DEADLINE_SLACK)
            session.remote_jobs[job.job_id] = RemoteJob(session, job.job_id, deadline)
        self._held.append((session, jobs))
        if session.early:
            for job in jobs:
                for message in session.early.pop(job.job_id, ()):
                    self._apply_urgent(session, message)
        self._forward()

    def _apply_urgent(self, session: FrontEndSession, message: link.Cancel | link.Credit) -> None:
        if (remote_job := session.remote_jobs.get(message.job_id)) is None:
            if message.job_id > session.last_job_id:
                session.early.setdefault(message.job_id, []).append(message)
        elif isinstance(message, link.Cancel):
            self._cancel(remote_job)
        elif remote_job.job_id:
            self.instance.credit(remote_job.job_id, message.count, message.size)
        else:
            remote_job.early_credit += message.count
            remote_job.early_credit_bytes += message.size

    def _cancel(self, remote_job: RemoteJob) -> None:
        if not remote_job.cancelled:
            remote_job.cancelled = True
            if remote_job.job_id:
                self.instance.cancel(remote_job.job_id)
                self._router.abandon_unwanted()
            else:
                self._drop_cancelled()

    def _fail(self, remote_job: RemoteJob, message: str, code: Code) -> None:
        failure = Response.failure(message, code)
        remote_job.session.send(link.Responded(remote_job.front_end_job_id, failure))
        self._cancel(remote_job)

    def _drop_cancelled(self) -> None:
        held, self._held = self._held, deque()
        self._held.extend(batch for batch in held if self._wanted(*batch))

    def _wanted(self, session: FrontEndSession, jobs: list[Job]) -> list[Job]:
        """Return a held batch's live jobs and release the rest. With none live, finish it."""
        wanted = []
        for job in jobs:
            if (remote_job := session.remote_jobs.get(job.job_id)) is None:
                continue
            if remote_job.cancelled:
                del session.remote_jobs[job.job_id]
                session.send(link.Released(job.job_id))
            else:
                wanted.append(job)
        if not wanted:
            session.send(link.Finished(jobs[0].job_id, None))
        return wanted

    def _forward(self) -> None:
        # An instance with one slot has a queue of its own, which saves each call a round trip.
        slots = self.instance.concurrency
        while self._held and (slots == 1 or len(self.batches) < slots):
            if self._must_terminate or self._interrupted_at is not None or self._sequences_are_lost:
                return
            session, jobs = self._held.popleft()
            first_job_id = jobs[0].job_id
            if jobs := self._wanted(session, jobs):
                for job in jobs:
                    self._renumber(job, session.remote_jobs[job.job_id])
                self.batches[jobs[0].job_id] = (session, first_job_id)
                self.instance.submit(jobs)

    def _renumber(self, job: Job, remote_job: RemoteJob) -> None:
        job.job_id = remote_job.job_id = next(self._job_ids)
        self._remote_jobs[job.job_id] = remote_job
        if remote_job.deadline < math.inf:
            job.timeout = max(0, remote_job.deadline - trio.current_time())
        job.credit += remote_job.early_credit
        job.credit_bytes += remote_job.early_credit_bytes
        if self._sequencing is not None:
            parameters = job.request.parameters
            if isinstance(sequence := parameters.get("sequence_id"), int | str):
                self._sequences[sequence] = None
                if self._sequencing.iterative or parameters.get("sequence_end"):
                    remote_job.ends = sequence

    # The instance calls the methods below, which are those of `Reports`.

    def started(self, job_ids: list[int]) -> None:
        jobs = [self._remote_jobs[job_id] for job_id in job_ids]
        for job in jobs:
            job.started = True
        # This overtakes any tensor, since the front end may retry a job that it thinks unstarted.
        jobs[0].session.send_urgent(link.Started([job.front_end_job_id for job in jobs]))
        self._progressed_at = trio.current_time()
        if len(self.sessions) > 1:
            self._wake_by(self._progressed_at + _LONG_WORK)

    def responded(self, job_id: int, response: Response) -> None:
        remote_job = self._remote_jobs[job_id]
        try:
            if not remote_job.cancelled:
                remote_job.session.send(link.Responded(remote_job.front_end_job_id, response))
        except TooLongError as error:
            self._fail(remote_job, f"a response has {error}", Code.INTERNAL)

    def send_blocked(self, job_id: int) -> None:
        remote_job = self._remote_jobs[job_id]
        remote_job.session.send(link.SendBlocked(remote_job.front_end_job_id))

    def released(self, job_id: int, rescheduled: bool = False) -> None:
        remote_job = self._remote_jobs.pop(job_id)
        del remote_job.session.remote_jobs[remote_job.front_end_job_id]
        remote_job.session.send(link.Released(remote_job.front_end_job_id, rescheduled))
        if remote_job.ends is not None and not (rescheduled or remote_job.cancelled):
            self._sequences.pop(remote_job.ends, None)
        if self._sequences_are_lost or self._interrupted_at is not None:
            self._wake_by(trio.current_time())

    def finished(self, first_job_id: int, seconds: float | None) -> None:
        session, front_end_job_id = self.batches.pop(first_job_id)
        session.send(link.Finished(front_end_job_id, seconds))
        if self._held:
            self._forward()
        elif not self.batches:  # Nothing is coming that could share the write.
            session.mux.flush()
        self._progressed_at = trio.current_time()
        if self._busy:
            self._wake_by(self._progressed_at)

    def measured(self, name: str, description: str, value: float) -> None:
        gauge = self._gauges[name] = link.Measured(name, description, value)
        for session in self.sessions:
            session.send(gauge)

    def recorded(self, series: Series) -> None:
        keep(self._series, series)
        for session in self.sessions:
            session.send(link.Recorded(series))

    def _run_child_call(self, child_call: link.ChildCallMessage) -> None:
        if isinstance(child_call, link.Invoke | link.Manage):
            jobs = [self._remote_jobs[i] for i in child_call.job_ids if i in self._remote_jobs]
            self._router.begin(child_call, jobs, self.sessions)
        else:
            self._router.forward(child_call)

    def flush(self) -> None:
        for session in self.sessions:
            session.mux.flush()

    async def run_timers(self) -> None:
        """Enforce deadlines and grace periods, whenever `_wake_by` asks."""
        while True:
            with self._timer:
                await trio.sleep_forever()
            self._timer = trio.CancelScope()
            now = trio.current_time()
            self._expire(now)
            self._end_lost_sequences()
            self._enforce(now)
            self._report_busy(now)

    def _wake_by(self, time: float) -> None:
        if time < self._timer.deadline:
            self._timer.deadline = time

    def _expire(self, now: float) -> None:
        for job in [job for session in self.sessions for job in session.remote_jobs.values()]:
            if job.cancelled:
                continue
            if (due := job.deadline + _DEADLINE_SLACK) <= now:
                self._fail(job, "Deadline exceeded", Code.DEADLINE_EXCEEDED)
            else:
                self._wake_by(due)

    def _end_lost_sequences(self) -> None:
        """End a lost front end's sequences, before another front end can use the same ids."""
        if self._sequences_are_lost and not self._remote_jobs:
            for sequence in self._sequences:
                self.instance.end_sequence(sequence, "cancelled")
            self._sequences, self._sequences_are_lost = {}, False

    def _enforce(self, now: float) -> None:
        """Enforce the grace period on work whose front end has gone, and obey `Terminate`."""
        overdue_at = min((job.overdue_at for job in self._remote_jobs.values()), default=math.inf)
        if overdue_at > now and not self._must_terminate:
            self._interrupted_at = None
            self._wake_by(overdue_at)
            self._forward()
            return
        self._wake_by(now + _ENFORCE_PERIOD)
        if any(job.started and not job.cancelled for job in self._remote_jobs.values()):
            self._interrupted_at = math.inf
        elif self._must_terminate:
            self.instance.terminate()
        elif self._interrupted_at is None or self._interrupted_at == math.inf:
            self._interrupted_at = now
            self.instance.interrupt()
        elif now >= self._interrupted_at + max(self._grace or 0, MIN_UNWIND):
            self._must_terminate = True

    def _report_busy(self, now: float) -> None:
        """Tell the front ends whether work that they sent now would have to wait for long."""
        full = len(self.batches) >= self.instance.concurrency and len(self.sessions) > 1
        busy = full and now >= self._progressed_at + _LONG_WORK
        if full and not busy:
            self._wake_by(self._progressed_at + _LONG_WORK)
        busy |= self._must_terminate or self._interrupted_at is not None
        if busy != self._busy:
            self._busy = busy
            for session in self.sessions:
                session.send(messages.Busy(busy))
