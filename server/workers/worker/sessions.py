"""What a relay knows of each front end, and of each of its jobs."""

import math

import msgspec

from tercet.model_repo.ipc import link
from tercet.scheduler.messages import SequenceId
from tercet.server.workers.protocol import messages
from tercet.server.workers.protocol.multiplexer import Multiplexer


class FrontEndSession:
    """One front end's part of a relay."""

    def __init__(self, wire: Multiplexer[messages.ToWorker], channel: int) -> None:
        self.wire = wire
        self.channel = channel
        self.remote_jobs: dict[int, RemoteJob] = {}  # By the front end's tickets.
        self.last_job_id = 0
        # Signals that have overtaken their jobs.
        self.early: dict[int, list[link.Cancel | link.Credit]] = {}
        self.is_open = True

    def post(self, message: link.Message) -> None:
        """Raises `TooLongError`."""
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
    job_id: int = 0  # The instance's, once it has been sent there.
    owed: int = 0  # Credit that came before then, for responses and for bytes.
    owed_bytes: int = 0
    started: bool = False
    cancelled: bool = False
    overdue_at: float = math.inf  # Only once its front end has gone.
    ends: SequenceId | None = None  # The sequence of which it is the last request.
