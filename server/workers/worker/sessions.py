"""What a relay knows of each front end, and of each of its jobs."""

import math

import msgspec

from tercet.model_repo.ipc import link
from tercet.scheduler.messages import SequenceId
from tercet.server.workers.protocol import messages
from tercet.server.workers.protocol.multiplexer import Multiplexer


class FrontEndSession:
    """One front end's use of one instance, or of a process that is loading."""

    def __init__(self, mux: Multiplexer[messages.ToWorker], channel: int) -> None:
        self.mux = mux
        self.channel = channel
        self.remote_jobs: dict[int, RemoteJob] = {}  # The keys are the front end's job ids.
        self.last_job_id = 0
        # These cancels and credits overtook their jobs on the link.
        self.early: dict[int, list[link.Cancel | link.Credit]] = {}
        self.is_open = True

    def send(self, message: link.Message) -> None:
        """Send a message, unless the front end has gone. Raises `TooLongError`."""
        if self.is_open:
            self.mux.send(self.channel, message)

    def send_urgent(self, message: link.Message) -> None:
        if self.is_open:
            self.mux.send_urgent(self.channel, message)


class RemoteJob(msgspec.Struct, eq=False):
    """A job, from its arrival to its release."""

    session: FrontEndSession
    front_end_job_id: int
    deadline: float
    job_id: int = 0  # This is its id in the instance, once it has been sent there.
    early_credit: int = 0  # These two hold the credit that came before then.
    early_credit_bytes: int = 0
    started: bool = False
    cancelled: bool = False
    overdue_at: float = math.inf  # This is set when its front end goes.
    ends: SequenceId | None = None  # The job is the last request of this sequence.
