"""A worker's share of one instance with each of its front ends.

To the instance a relay is its seat, and to each front end it is the instance. It renumbers tickets,
and decides only what no one front end can: nothing is forced while another's live work is running,
and the work of one that has gone is stopped.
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
from tercet.server.workers.worker.child_call_router import Courier
from tercet.server.workers.worker.sessions import Ride, Share

# A front end cancels at the deadline itself. A worker does so this much later, in case it cannot.
_DEADLINE_SLACK = 0.05
# After so long without a free slot, other front ends are told to send their work elsewhere.
_LONG_WORK = 0.05
_ENFORCE_PERIOD = 0.025


class Runner(Instance, Protocol):
    """An instance that may call other models."""

    on_errand: Callable[[link.Errand], None]

    def reply(self, reply: link.Reply) -> None: ...


class Relay:
    def __init__(self, instance: Runner, spec: ModelSpec) -> None:
        self.instance = instance
        self.shares: dict[Share, None] = {}
        # By each batch's first ticket here: its front end, and its first ticket there.
        self.batches: dict[int, tuple[Share, int]] = {}
        self._grace = spec.cancel_grace
        self._sequencing = spec.sequencing
        self._sequences: dict[SequenceId, None] = {}  # Those that the model takes for open.
        self._sequences_are_lost = False  # Their front end has gone, and the model is yet to hear.
        self._gauges: dict[str, link.Measured] = {}
        self._series: dict[Key, Series] = {}
        self._courier = Courier(instance.reply)
        self._tickets = count(1)
        self._rides: dict[int, Ride] = {}
        self._held: deque[tuple[Share, list[Job]]] = deque()  # Bounded by the front ends' seats.
        self._moved_at = 0.0  # When a batch last started or finished.
        self._occupied = False
        # Set while abandoned work is overdue: to infinity if live work keeps the interrupt back.
        self._interrupted_at: float | None = None
        self._condemned = False  # The process is to be killed, once no live work runs in it.
        self._alarm = trio.CancelScope()
        instance.on_errand = self._run_errand

    # The front ends' side.

    def open(self, share: Share) -> None:
        self.shares[share] = None
        for gauge in self._gauges.values():
            share.post(gauge)
        for series in self._series.values():
            share.post(link.Recorded(series))
        if self._occupied:
            share.post(messages.Occupied(True))
        self._wake_by(trio.current_time())

    def close(self, share: Share) -> None:
        """The front end has gone, so all of its work is cancelled."""
        share.is_open = False
        del self.shares[share]
        for ride in list(share.rides.values()):
            if self._grace is not None:
                ride.overdue_at = trio.current_time() + self._grace
                self._wake_by(ride.overdue_at)
            self._cancel(ride)
        self._courier.close(share)
        self._sequences_are_lost = bool(self._sequences)
        self._wake_by(trio.current_time())

    def handle(self, share: Share, message: messages.ToInstance) -> None:
        """Raises `LinkError`."""
        if isinstance(message, link.Submit):
            self._submit(share, message.jobs)
        elif isinstance(message, link.Cancel | link.Credit):
            self._signal(share, message)
        elif isinstance(message, link.Reply):
            self._courier.deliver(share, message)
        elif isinstance(message, link.EndSequence):
            # While old sequences are lost, work is held, so the model has not seen this one.
            if not self._sequences_are_lost:
                self._sequences.pop(message.sequence, None)
                self.instance.end_sequence(message.sequence, message.why)
        elif isinstance(message, link.Interrupt):
            self.instance.interrupt()  # A host does so only if all that it runs is cancelled.
        else:  # `Terminate`
            self._condemned = True
            self._wake_by(trio.current_time())

    def _submit(self, share: Share, jobs: list[Job]) -> None:
        if not jobs:
            raise LinkError("it sent an empty batch")
        for job in jobs:
            if job.ticket <= share.last_ticket:
                raise LinkError("it sent tickets that do not rise")
            share.last_ticket = job.ticket
        for job in jobs:
            deadline = math.inf
            if job.timeout < math.inf:
                deadline = trio.current_time() + job.timeout
                self._wake_by(deadline + _DEADLINE_SLACK)
            share.rides[job.ticket] = Ride(share, job.ticket, deadline)
        self._held.append((share, jobs))
        if share.early:
            for job in jobs:
                for signal in share.early.pop(job.ticket, ()):
                    self._signal(share, signal)
        self._forward()

    def _signal(self, share: Share, message: link.Cancel | link.Credit) -> None:
        if (ride := share.rides.get(message.ticket)) is None:
            if message.ticket > share.last_ticket:
                share.early.setdefault(message.ticket, []).append(message)
        elif isinstance(message, link.Cancel):
            self._cancel(ride)
        elif ride.ticket:
            self.instance.credit(ride.ticket, message.count, message.size)
        else:
            ride.owed += message.count
            ride.owed_bytes += message.size

    def _cancel(self, ride: Ride) -> None:
        if not ride.cancelled:
            ride.cancelled = True
            if ride.ticket:
                self.instance.cancel(ride.ticket)
                self._courier.abandon_unwanted()
            else:
                self._drop_cancelled()

    def _fail(self, ride: Ride, message: str, code: Code) -> None:
        ride.share.post(link.Responded(ride.their_ticket, Response.failure(message, code)))
        self._cancel(ride)

    def _drop_cancelled(self) -> None:
        held, self._held = self._held, deque()
        self._held.extend(batch for batch in held if self._wanted(*batch))

    def _wanted(self, share: Share, jobs: list[Job]) -> list[Job]:
        """Release those of a held batch that are cancelled, and finish it if that is all."""
        wanted = []
        for job in jobs:
            if (ride := share.rides.get(job.ticket)) is None:
                continue
            if ride.cancelled:
                del share.rides[job.ticket]
                share.post(link.Released(job.ticket))
            else:
                wanted.append(job)
        if not wanted:
            share.post(link.Finished(jobs[0].ticket, None))
        return wanted

    def _forward(self) -> None:
        # An instance with one slot has a queue of its own, which saves each call a round trip.
        slots = self.instance.concurrency
        while self._held and (slots == 1 or len(self.batches) < slots):
            if self._condemned or self._interrupted_at is not None or self._sequences_are_lost:
                return
            share, jobs = self._held.popleft()
            first_ticket = jobs[0].ticket
            if jobs := self._wanted(share, jobs):
                for job in jobs:
                    self._renumber(job, share.rides[job.ticket])
                self.batches[jobs[0].ticket] = (share, first_ticket)
                self.instance.submit(jobs)

    def _renumber(self, job: Job, ride: Ride) -> None:
        job.ticket = ride.ticket = next(self._tickets)
        self._rides[job.ticket] = ride
        if ride.deadline < math.inf:
            job.timeout = max(0, ride.deadline - trio.current_time())
        job.room += ride.owed
        job.room_bytes += ride.owed_bytes
        if self._sequencing is not None:
            parameters = job.request.parameters
            if isinstance(sequence := parameters.get("sequence_id"), int | str):
                self._sequences[sequence] = None
                if self._sequencing.iterative or parameters.get("sequence_end"):
                    ride.ends = sequence

    # The instance's reports.

    def started(self, tickets: list[int]) -> None:
        rides = [self._rides[ticket] for ticket in tickets]
        for ride in rides:
            ride.started = True
        # Ahead of any tensor: what the front end takes for unstarted, it may send elsewhere.
        rides[0].share.signal(link.Started([ride.their_ticket for ride in rides]))
        self._moved_at = trio.current_time()
        if len(self.shares) > 1:
            self._wake_by(self._moved_at + _LONG_WORK)

    def responded(self, ticket: int, response: Response) -> None:
        ride = self._rides[ticket]
        try:
            if not ride.cancelled:
                ride.share.post(link.Responded(ride.their_ticket, response))
        except TooLongError as error:
            self._fail(ride, f"a response has {error}", Code.INTERNAL)

    def jammed(self, ticket: int) -> None:
        ride = self._rides[ticket]
        ride.share.post(link.Jammed(ride.their_ticket))

    def released(self, ticket: int, *, rescheduled: bool = False) -> None:
        ride = self._rides.pop(ticket)
        del ride.share.rides[ride.their_ticket]
        ride.share.post(link.Released(ride.their_ticket, rescheduled))
        if ride.ends is not None and not (rescheduled or ride.cancelled):
            self._sequences.pop(ride.ends, None)
        if self._sequences_are_lost or self._interrupted_at is not None:
            self._wake_by(trio.current_time())

    def finished(self, first_ticket: int, seconds: float | None) -> None:
        share, their_ticket = self.batches.pop(first_ticket)
        share.post(link.Finished(their_ticket, seconds))
        if self._held:
            self._forward()
        elif not self.batches:  # Nothing is coming that could share the write.
            share.wire.flush()
        self._moved_at = trio.current_time()
        if self._occupied:
            self._wake_by(self._moved_at)

    def measured(self, name: str, description: str, value: float) -> None:
        gauge = self._gauges[name] = link.Measured(name, description, value)
        for share in self.shares:
            share.post(gauge)

    def recorded(self, series: Series) -> None:
        keep(self._series, series)
        for share in self.shares:
            share.post(link.Recorded(series))

    def _run_errand(self, errand: link.Errand) -> None:
        if isinstance(errand, link.Invoke | link.Manage):
            rides = [self._rides[ticket] for ticket in errand.tickets if ticket in self._rides]
            self._courier.begin(errand, rides, self.shares)
        else:
            self._courier.follow(errand)

    def flush(self) -> None:
        for share in self.shares:
            share.wire.flush()

    # What takes time.

    async def keep_time(self) -> None:
        while True:
            with self._alarm:
                await trio.sleep_forever()
            self._alarm = trio.CancelScope()
            now = trio.current_time()
            self._expire(now)
            self._end_lost_sequences()
            self._enforce(now)
            self._announce(now)

    def _wake_by(self, time: float) -> None:
        if time < self._alarm.deadline:
            self._alarm.deadline = time

    def _expire(self, now: float) -> None:
        for ride in [ride for share in self.shares for ride in share.rides.values()]:
            if ride.cancelled:
                continue
            if (due := ride.deadline + _DEADLINE_SLACK) <= now:
                self._fail(ride, "Deadline exceeded", Code.DEADLINE_EXCEEDED)
            else:
                self._wake_by(due)

    def _end_lost_sequences(self) -> None:
        """This must precede the next front end's work, which may use the same ids."""
        if self._sequences_are_lost and not self._rides:
            for sequence in self._sequences:
                self.instance.end_sequence(sequence, "cancelled")
            self._sequences, self._sequences_are_lost = {}, False

    def _enforce(self, now: float) -> None:
        """Do for work whose front end has gone what `Seat.enforce` would, and obey `Terminate`."""
        overdue_at = min((ride.overdue_at for ride in self._rides.values()), default=math.inf)
        if overdue_at > now and not self._condemned:
            self._interrupted_at = None
            self._wake_by(overdue_at)
            self._forward()
            return
        self._wake_by(now + _ENFORCE_PERIOD)
        if any(ride.started and not ride.cancelled for ride in self._rides.values()):
            self._interrupted_at = math.inf
        elif self._condemned:
            self.instance.terminate()
        elif self._interrupted_at is None or self._interrupted_at == math.inf:
            self._interrupted_at = now
            self.instance.interrupt()
        elif now >= self._interrupted_at + max(self._grace or 0, MIN_UNWIND):
            self._condemned = True

    def _announce(self, now: float) -> None:
        """Tell the front ends whether work that they sent now would have to wait for long."""
        full = len(self.batches) >= self.instance.concurrency and len(self.shares) > 1
        occupied = full and now >= self._moved_at + _LONG_WORK
        if full and not occupied:
            self._wake_by(self._moved_at + _LONG_WORK)
        occupied |= self._condemned or self._interrupted_at is not None
        if occupied != self._occupied:
            self._occupied = occupied
            for share in self.shares:
                share.post(messages.Occupied(occupied))
