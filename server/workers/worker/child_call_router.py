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
    # If its jobs belong to several front ends, only the worker sees when all are cancelled.
    owners: Sequence[RemoteJob] = ()
    awaited: bool = True  # The model is owed a reply.
    dropped: bool = False  # The model will ask for no more.


class ChildCallRouter:
    def __init__(self, reply: Callable[[link.Reply], None]) -> None:
        self.trips: dict[int, _Trip] = {}
        self._reply = reply

    def begin(
        self,
        call: link.Invoke | link.Manage,
        jobs: list[RemoteJob],
        shares: Collection[FrontEndSession],
    ) -> None:
        """Send a call to the front end of its `jobs`, or with no jobs to any of `shares`."""
        cleanup = isinstance(call, link.Invoke) and call.cleanup
        if cleanup:  # A cleanup call runs even if its jobs' front end has gone.
            jobs = [job for job in jobs if job.share.is_open]
        jobs = [job for job in jobs if not job.cancelled] or jobs
        share = jobs[0].share if jobs else next(iter(shares), None)
        if share is None or not share.is_open:
            self._fail(call.number, _GONE, Code.UNAVAILABLE)
            return
        own = [job.their_job_id for job in jobs if job.share is share]
        is_shared = len(own) < len(jobs) and not (jobs[0].cancelled or cleanup)
        call.job_ids = [] if is_shared else own
        try:
            share.post(call)
        except TooLongError as error:
            self._fail(call.number, f"the call to '{call.model}' has {error}", Code.INVALID_ARG)
        else:
            self.trips[call.number] = _Trip(share, jobs if is_shared else ())

    def follow(self, child_call: link.Read | link.Abandon) -> None:
        """Send a later message of a call to the front end that runs it."""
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
        """Pass a reply to the model. Raises `LinkError` if the model was not owed one."""
        trip = self.trips.get(reply.number)
        if trip is None or trip.share is not share or not trip.awaited:
            raise LinkError("it replied to a call that was not waiting")
        trip.awaited = False
        if reply.response.final or trip.dropped:
            del self.trips[reply.number]
        self._reply(reply)

    def abandon_unwanted(self) -> None:
        """Cancel each call that was for several front ends' jobs, if all of those are cancelled."""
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
