"""A connection's bounds, under the mock clock and with no socket."""

import pytest
import trio
import trio.testing

from tercet.server.grpc.transport.limits import MAX_UNSENT, Limits
from tercet.server.grpc.transport.quota import Resources
from tercet.server.grpc.transport.session import Session
from tercet.server.net.memory import Memory
from tests.support import grpc_wire as h2


class Peer:
    """A client whose writes wait for the server, and that reads only when asked to."""

    def __init__(self, nursery, resources, handler):
        self.stream, theirs = trio.testing.lockstep_stream_pair()
        self.ended = trio.Event()

        async def run():
            await Session(theirs, handler, resources).run(trio.Event())
            self.ended.set()

        nursery.start_soon(run)

    async def say(self, data):
        await self.stream.send_all(data)
        await trio.testing.wait_all_tasks_blocked()

    async def hear(self):
        heard = b""
        with trio.move_on_after(0.001):
            while True:
                heard += await self.stream.receive_some()
        return heard


async def echo(rpc):
    await rpc.send(await rpc.receive_one(bytes, bytes))


def begin_upload(stream, size):
    return h2.call(stream, "Echo", h2.message(bytes(200_000))[:size], end=False)


@pytest.fixture
def resources():
    return Resources(Limits(1 << 20, send_timeout=30), Memory())


@pytest.fixture
async def peer(nursery, resources):
    peer = Peer(nursery, resources, echo)
    await peer.say(h2.GREETING)
    return peer


async def test_a_flood_of_pings_from_a_client_that_does_not_read_is_not_read(autojump_clock, peer):
    pings, sent = h2.frame(h2.PING, 0, 0, bytes(8)) * 1000, 0
    with trio.move_on_after(1):
        while sent < 2 * MAX_UNSENT:
            await peer.stream.send_all(pings)
            sent += len(pings)
    assert sent < 1.1 * MAX_UNSENT
    assert len(await peer.hear()) >= sent


async def test_uploads_share_a_budget_that_small_calls_do_not_need(autojump_clock, peer, resources):
    resources.memory.requests.limit = 200_000
    await peer.say(begin_upload(1, 100_000) + begin_upload(3, 100_000))
    assert resources.memory.requests.held == 200_000
    await peer.say(begin_upload(5, 100_000) + h2.call(7, "Echo", h2.message(b"small")))
    heard = await peer.hear()
    assert heard.count(b"over 200000 bytes of requests are arriving") == 1
    assert b"small" in heard
    await peer.say(h2.frame(h2.RST_STREAM, 0, 1, h2.number(8)))
    assert resources.memory.requests.held == 100_000
    await peer.stream.aclose()
    await peer.ended.wait()
    assert resources.memory.requests.held == 0


async def test_an_upload_that_trickles_is_ended(autojump_clock, peer, resources):
    await peer.say(begin_upload(1, 5000))
    for _ in range(7):
        await trio.sleep(9)
        await peer.say(h2.frame(h2.DATA, 0, 1, b"x"))
    assert b"the request stalled for 60 seconds" in await peer.hear()
    assert resources.memory.requests.held == 0


async def test_unread_responses_share_a_budget_and_a_trickle_does_not_keep_one(
    autojump_clock, peer, resources
):
    resources.memory.responses.limit = 1500
    await peer.say(h2.frame(h2.SETTINGS, 0, 0, b"\0\4" + h2.number(0)))
    await peer.say(b"".join(h2.call(n, "Echo", h2.message(bytes(2995))) for n in (1, 3)))
    assert b"over 1500 bytes of responses are waiting" in await peer.hear()
    assert resources.memory.responses.held == 3000
    for _ in range(4):
        await trio.sleep(9)
        await peer.say(h2.frame(h2.WINDOW_UPDATE, 0, 1, h2.number(1)))
    assert b"slow reader" in await peer.hear()
    assert resources.memory.responses.held == 0


async def test_only_a_client_that_never_greets_is_dropped_for_silence(
    autojump_clock, nursery, resources, peer
):
    await Peer(nursery, resources, echo).ended.wait()
    await trio.sleep(3600)
    assert not peer.ended.is_set()


async def test_a_bug_in_a_handler_ends_only_its_call(autojump_clock, nursery, resources, caplog):
    async def handler(rpc):
        await rpc.send(b"%d apples" % (6 // await rpc.receive_one(len)))

    peer = Peer(nursery, resources, handler)
    await peer.say(h2.GREETING + h2.call(1, "Share") + h2.call(3, "Share", h2.message(b"ab")))
    heard = await peer.hear()
    assert b"internal error" in heard
    assert b"3 apples" in heard
    assert "ZeroDivisionError" in caplog.text


async def test_metadata_is_counted_while_its_call_is_open(autojump_clock, peer, resources):
    resources.metadata.limit = 300_000
    note = {"note": "x" * 60_000}
    await peer.say(h2.headers(1, "Echo", note) + h2.headers(3, "Echo", note))
    await peer.say(h2.call(5, "Echo", h2.message(b"small")))
    heard = await peer.hear()
    assert heard.count(b"over 300000 bytes") == 1
    assert b"small" in heard
    assert resources.memory.requests.held > 60_000
    await peer.say(h2.frame(h2.RST_STREAM, 0, 1, h2.number(8)))
    assert resources.memory.requests.held == 0


async def test_what_is_sent_ahead_of_a_handler_is_counted(autojump_clock, nursery, resources):
    async def deaf(rpc):
        await trio.sleep_forever()

    peer = Peer(nursery, resources, deaf)
    await peer.say(h2.GREETING + h2.call(1, "Deaf", bytes(100_000), end=False))
    assert resources.memory.requests.held == 100_000
