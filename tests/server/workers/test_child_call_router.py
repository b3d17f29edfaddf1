"""A model's calls, where the requests that they may be for belong to several front ends."""

import math

import pytest

from tercet.model_repo.ipc import link
from tercet.scheduler.errors import Code
from tercet.scheduler.messages import Request, Response
from tercet.server.workers.protocol.frames import LinkError
from tercet.server.workers.worker.child_call_router import Courier
from tercet.server.workers.worker.sessions import Ride, Share


class Posts(list):
    def post(self, channel, message):
        self.append(message)


def invoke():
    return link.Invoke(1, [], "callee", None, Request([]), stream=True, blocking=False)


def test_such_a_call_is_abandoned_only_when_all_have_left():
    one, other = Share(Posts(), 1), Share(Posts(), 1)
    rides = [Ride(one, 7, math.inf), Ride(other, 7, math.inf)]
    (courier := Courier([].append)).begin(invoke(), rides, [one, other])
    for ride in rides:
        assert one.wire == [invoke()]  # With no tickets, so that no one request owns it.
        ride.cancelled = True
        courier.abandon_unwanted()
    assert (one.wire[1:], other.wire) == ([link.Abandon(1)], [])


def test_it_belongs_to_the_one_front_end_that_still_wants_it():
    one, other = Share(Posts(), 1), Share(Posts(), 1)
    rides = [Ride(one, 7, math.inf, cancelled=True), Ride(other, 8, math.inf)]
    (courier := Courier([].append)).begin(invoke(), rides, [one, other])
    assert (one.wire, other.wire[0].tickets) == ([], [8])
    with pytest.raises(LinkError):
        courier.deliver(one, link.Reply(1, Response()))


def test_a_cleanup_call_goes_to_another_front_end_if_its_own_has_gone():
    gone, other = Share(Posts(), 1), Share(Posts(), 1)
    gone.is_open, (cleanup := invoke()).cleanup = False, True
    (courier := Courier([].append)).begin(
        cleanup, [Ride(gone, 7, math.inf, cancelled=True)], [other]
    )
    courier.abandon_unwanted()
    assert (other.wire, cleanup.tickets) == ([cleanup], [])


def test_a_stream_whose_front_end_went_between_reads_ends_at_the_next():
    share, replies = Share(Posts(), 1), []
    (courier := Courier(replies.append)).begin(invoke(), [], [share])
    courier.deliver(share, link.Reply(1, Response([], final=False)))
    courier.close(share)
    assert len(replies) == 1
    courier.follow(link.Read(1))
    assert (replies[1].response.code, courier.trips) == (Code.UNAVAILABLE, {})
