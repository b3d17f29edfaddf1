"""Carries a model's calls to the front end whose request they are for, and the replies back.

The model is owed one reply for each `Invoke`, `Read` and `Manage`, whatever becomes of the link.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from tercet.model_repo.ipc import link
from tercet.scheduler.errors import Code
from tercet.scheduler.messages import Response
from tercet.server.workers.protocol.frames import LinkError, TooLongError
from tercet.server.workers.worker.sessions import Ride, Share

_GONE = "the front end that was to run this call has gone"


@dataclass(slots=True)
class _Trip:
    """A call that a front end is running."""

    share: Share
    # The jobs that it is for, if they are several front ends': only we see when all have left.
    sponsors: Sequence[Ride] = ()
    awaited: bool = True  # The model is owed a reply.
    dropped: bool = False  # The model will ask for no more.


class Courier:
    def __init__(self, reply: Callable[[link.Reply], None]) -> None:
        self.trips: dict[int, _Trip] = {}
        self._reply = reply

    def begin(
        self, errand: link.Invoke | link.Manage, rides: list[Ride], shares: Collection[Share]
    ) -> None:
        """`rides` are the jobs that it is for. With none, any front end will do."""
        cleanup = isinstance(errand, link.Invoke) and errand.cleanup
        if cleanup:  # It runs whatever has become of its jobs, and even of their front end.
            rides = [ride for ride in rides if ride.share.is_open]
        rides = [ride for ride in rides if not ride.cancelled] or rides
        owners = [*dict.fromkeys(ride.share for ride in rides)] or [*shares][:1]
        if not (owners and owners[0].is_open):
            self._fail(errand.number, _GONE, Code.UNAVAILABLE)
            return
        is_shared = len(owners) > 1 and not (rides[0].cancelled or cleanup)
        own = [ride.their_ticket for ride in rides if ride.share is owners[0]]
        errand.tickets = [] if is_shared else own
        try:
            owners[0].post(errand)
        except TooLongError as error:
            self._fail(errand.number, f"the call to '{errand.model}' has {error}", Code.INVALID_ARG)
        else:
            self.trips[errand.number] = _Trip(owners[0], rides if is_shared else ())

    def follow(self, errand: link.Read | link.Abandon) -> None:
        if (trip := self.trips.get(errand.number)) is None:
            if isinstance(errand, link.Read):
                self._fail(errand.number, _GONE, Code.UNAVAILABLE)
            return
        trip.share.post(errand)
        if isinstance(errand, link.Read):
            trip.awaited = True
        elif errand.for_good:
            trip.dropped = True
            if not trip.awaited:
                del self.trips[errand.number]

    def deliver(self, share: Share, reply: link.Reply) -> None:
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
            if trip.sponsors and all(ride.cancelled for ride in trip.sponsors):
                trip.sponsors = ()
                trip.share.post(link.Abandon(number))

    def close(self, share: Share) -> None:
        for number in [number for number, trip in self.trips.items() if trip.share is share]:
            if self.trips.pop(number).awaited:
                self._fail(number, _GONE, Code.UNAVAILABLE)

    def _fail(self, number: int, message: str, code: Code) -> None:
        self._reply(link.Reply(number, Response.failure(message, code)))
