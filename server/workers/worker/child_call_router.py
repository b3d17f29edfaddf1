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
class _RoutedCall:
    """A call that a front end is running."""

    session: FrontEndSession
    # If its jobs belong to several front ends, only the worker sees when all are cancelled.
    owners: Sequence[RemoteJob] = ()
    awaited: bool = True  # The model is owed a reply.
    dropped: bool = False  # The model will ask for no more.


class ChildCallRouter:
    def __init__(self, reply: Callable[[link.Reply], None]) -> None:
        self.calls: dict[int, _RoutedCall] = {}
        self._reply = reply

    def begin(
        self,
        call: link.Invoke | link.Manage,
        jobs: list[RemoteJob],
        sessions: Collection[FrontEndSession],
    ) -> None:
        """Send a call to the front end of its `jobs`, or with no jobs to any of `sessions`."""
        cleanup = isinstance(call, link.Invoke) and call.cleanup
        if cleanup:  # A cleanup call runs even if its jobs' front end has gone.
            jobs = [job for job in jobs if job.session.is_open]
        jobs = [job for job in jobs if not job.cancelled] or jobs
        session = jobs[0].session if jobs else next(iter(sessions), None)
        if session is None or not session.is_open:
            self._fail(call.number, _GONE, Code.UNAVAILABLE)
            return
        own = [job.front_end_job_id for job in jobs if job.session is session]
        is_shared = len(own) < len(jobs) and not (jobs[0].cancelled or cleanup)
        call.job_ids = [] if is_shared else own
        try:
            session.send(call)
        except TooLongError as error:
            self._fail(call.number, f"the call to '{call.model}' has {error}", Code.INVALID_ARG)
        else:
            self.calls[call.number] = _RoutedCall(session, jobs if is_shared else ())

    def forward(self, call: link.Read | link.Abandon) -> None:
        """Send a later message of a call to the front end that runs it."""
        if (routed := self.calls.get(call.number)) is None:
            if isinstance(call, link.Read):
                self._fail(call.number, _GONE, Code.UNAVAILABLE)
            return
        routed.session.send(call)
        if isinstance(call, link.Read):
            routed.awaited = True
        elif call.for_good:
            routed.dropped = True
            if not routed.awaited:
                del self.calls[call.number]

    def deliver(self, session: FrontEndSession, reply: link.Reply) -> None:
        """Pass a reply to the model. Raises `LinkError` if the model was not owed one."""
        routed = self.calls.get(reply.number)
        if routed is None or routed.session is not session or not routed.awaited:
            raise LinkError("it replied to a call that was not waiting")
        routed.awaited = False
        if reply.response.final or routed.dropped:
            del self.calls[reply.number]
        self._reply(reply)

    def abandon_unwanted(self) -> None:
        """Cancel each call that was for several front ends' jobs, if all of those are cancelled."""
        for number, routed in self.calls.items():
            if routed.owners and all(job.cancelled for job in routed.owners):
                routed.owners = ()
                routed.session.send(link.Abandon(number))

    def close(self, session: FrontEndSession) -> None:
        for number in [n for n, routed in self.calls.items() if routed.session is session]:
            if self.calls.pop(number).awaited:
                self._fail(number, _GONE, Code.UNAVAILABLE)

    def _fail(self, number: int, message: str, code: Code) -> None:
        self._reply(link.Reply(number, Response.failure(message, code)))
