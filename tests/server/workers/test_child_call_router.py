"""A model's calls, where the requests that they may be for belong to several front ends."""

import math

import pytest

from tercet.model_repo.ipc import link
from tercet.scheduler.errors import Code
from tercet.scheduler.messages import Request, Response
from tercet.server.workers.protocol.frames import LinkError
from tercet.server.workers.worker.child_call_router import ChildCallRouter
from tercet.server.workers.worker.sessions import FrontEndSession, RemoteJob


class Sent(list):
    def send(self, channel, message):
        self.append(message)


def invoke():
    return link.Invoke(1, [], "callee", None, Request([]), stream=True, blocking=False)


def test_such_a_call_is_abandoned_only_when_all_have_left():
    one, other = FrontEndSession(Sent(), 1), FrontEndSession(Sent(), 1)
    remote_jobs = [RemoteJob(one, 7, math.inf), RemoteJob(other, 7, math.inf)]
    (router := ChildCallRouter([].append)).begin(invoke(), remote_jobs, [one, other])
    for remote_job in remote_jobs:
        assert one.mux == [invoke()]  # With no job ids, so that no one request owns it.
        remote_job.cancelled = True
        router.abandon_unwanted()
    assert (one.mux[1:], other.mux) == ([link.Abandon(1)], [])


def test_it_belongs_to_the_one_front_end_that_still_wants_it():
    one, other = FrontEndSession(Sent(), 1), FrontEndSession(Sent(), 1)
    remote_jobs = [RemoteJob(one, 7, math.inf, cancelled=True), RemoteJob(other, 8, math.inf)]
    (router := ChildCallRouter([].append)).begin(invoke(), remote_jobs, [one, other])
    assert (one.mux, other.mux[0].job_ids) == ([], [8])
    with pytest.raises(LinkError):
        router.deliver(one, link.Reply(1, Response()))


def test_a_cleanup_call_goes_to_another_front_end_if_its_own_has_gone():
    gone, other = FrontEndSession(Sent(), 1), FrontEndSession(Sent(), 1)
    gone.is_open, (cleanup := invoke()).cleanup = False, True
    (router := ChildCallRouter([].append)).begin(
        cleanup, [RemoteJob(gone, 7, math.inf, cancelled=True)], [other]
    )
    router.abandon_unwanted()
    assert (other.mux, cleanup.job_ids) == ([cleanup], [])


def test_a_stream_whose_front_end_went_between_reads_ends_at_the_next():
    session, replies = FrontEndSession(Sent(), 1), []
    (router := ChildCallRouter(replies.append)).begin(invoke(), [], [session])
    router.deliver(session, link.Reply(1, Response([], final=False)))
    router.close(session)
    assert len(replies) == 1
    router.forward(link.Read(1))
    assert (replies[1].response.code, router.calls) == (Code.UNAVAILABLE, {})
