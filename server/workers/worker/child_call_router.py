"""Carries a model's calls to the front end whose request they are for, and the replies back.

The model is owed one reply for each `Invoke`, `Read` and `Manage`, whatever becomes of the link.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from tercet.model_repo.ipc import link
from tercet.scheduler.errors import Code
from tercet.scheduler.messages import Response
from tercet.server.workers.protocol.frames import LinkError, TooLongError
from tercet.server.workers.worker.sessions import FrontEndSession, RemoteJob

_GONE = "the front end that was to run this call has gone"


@dataclass(slots=True)
class _Trip:
    """A call that a front end is running."""

    share: FrontEndSession
    # The jobs that it is for, if they are several front ends': only we see when all have left.
    owners: Sequence[RemoteJob] = ()
    awaited: bool = True  # The model is owed a reply.
    dropped: bool = False  # The model will ask for no more.


class ChildCallRouter:
    def __init__(self, reply: Callable[[link.Reply], None]) -> None:
        self.trips: dict[int, _Trip] = {}
        self._reply = reply

    def begin(
        self,
        child_call: link.Invoke | link.Manage,
        remote_jobs: list[RemoteJob],
        shares: Collection[FrontEndSession],
    ) -> None:
        """`remote_jobs` are the jobs that it is for. With none, any front end will do."""
        cleanup = isinstance(child_call, link.Invoke) and child_call.cleanup
        if cleanup:  # It runs whatever has become of its jobs, and even of their front end.
            remote_jobs = [remote_job for remote_job in remote_jobs if remote_job.share.is_open]
        remote_jobs = [
            remote_job for remote_job in remote_jobs if not remote_job.cancelled
        ] or remote_jobs
        owners = [*dict.fromkeys(remote_job.share for remote_job in remote_jobs)] or [*shares][:1]
        if not (owners and owners[0].is_open):
            self._fail(child_call.number, _GONE, Code.UNAVAILABLE)
            return
        is_shared = len(owners) > 1 and not (remote_jobs[0].cancelled or cleanup)
        own = [
            remote_job.their_job_id for remote_job in remote_jobs if remote_job.share is owners[0]
        ]
        child_call.job_ids = [] if is_shared else own
        try:
            owners[0].post(child_call)
        except TooLongError as error:
            self._fail(
                child_call.number, f"the call to '{child_call.model}' has {error}", Code.INVALID_ARG
            )
        else:
            self.trips[child_call.number] = _Trip(owners[0], remote_jobs if is_shared else ())

    def follow(self, child_call: link.Read | link.Abandon) -> None:
        if (trip := self.trips.get(child_call.number)) is None:
            if isinstance(child_call, link.Read):
                self._fail(child_call.number, _GONE, Code.UNAVAILABLE)
            return
        trip.share.post(child_call)
        if isinstance(child_call, link.Read):
            trip.awaited = True
        elif child_call.for_good:
            trip.dropped = True
            if not trip.awaited:
                del self.trips[child_call.number]

    def deliver(self, share: FrontEndSession, reply: link.Reply) -> None:
        """Raises `LinkError`."""
        trip = self.trips.get(reply.number)
        if trip is None or trip.share is not share or not trip.awaited:
            raise LinkError("it replied to a call that was not waiting")
        trip.awaited = False
        if reply.response.final or trip.dropped:
            del self.trips[reply.number]
        self._reply(reply)

    def abandon_unwanted(self) -> None:
        for number, trip in self.trips.items():
            if trip.owners and all(remote_job.cancelled for remote_job in trip.owners):
                trip.owners = ()
                trip.share.post(link.Abandon(number))

    def close(self, share: FrontEndSession) -> None:
        for number in [number for number, trip in self.trips.items() if trip.share is share]:
            if self.trips.pop(number).awaited:
                self._fail(number, _GONE, Code.UNAVAILABLE)

    def _fail(self, number: int, message: str, code: Code) -> None:
        self._reply(link.Reply(number, Response.failure(message, code)))
