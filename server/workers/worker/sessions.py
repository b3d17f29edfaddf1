"""What a relay knows of each front end, and of each of its jobs."""

import math

import msgspec

from tercet.model_repo.ipc import link
from tercet.scheduler.messages import SequenceId
from tercet.server.workers.protocol import messages
from tercet.server.workers.protocol.multiplexer import Multiplexer


class FrontEndSession:
    """One front end's use of one instance, or of a process that is loading."""

    def __init__(self, wire: Multiplexer[messages.ToWorker], channel: int) -> None:
        self.wire = wire
        self.channel = channel
        self.remote_jobs: dict[int, RemoteJob] = {}  # The keys are the front end's job ids.
        self.last_job_id = 0
        # These cancels and credits overtook their jobs on the link.
        self.early: dict[int, list[link.Cancel | link.Credit]] = {}
        self.is_open = True

    def post(self, message: link.Message) -> None:
        """Send a message, unless the front end has gone. Raises `TooLongError`."""
        if self.is_open:
            self.wire.post(self.channel, message)

    def signal(self, message: link.Message) -> None:
        if self.is_open:
            self.wire.signal(self.channel, message)


class RemoteJob(msgspec.Struct, eq=False):
    """A job, from its arrival to its release."""

    share: FrontEndSession
    their_job_id: int
    deadline: float
    job_id: int = 0  # This is its id in the instance, once it has been sent there.
    owed: int = 0  # These two hold the credit that came before then.
    owed_bytes: int = 0
    started: bool = False
    cancelled: bool = False
    overdue_at: float = math.inf  # This is set when its front end goes.
    ends: SequenceId | None = None  # The job is the last request of this sequence.
