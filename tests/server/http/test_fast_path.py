"""The fast path spreads a burst of requests over turns of the event loop."""

import socket
from contextlib import ExitStack
from types import SimpleNamespace

import trio
import trio.testing

from tercet.server.extensions.access import Access
from tercet.server.http.bodies import Bodies
from tercet.server.http.fast_path import FastPath
from tercet.server.http.replies import Reply
from tercet.server.net.connection import Connection
from tercet.server.net.memory import Memory

INFER = b"POST /v2/models/m/infer HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n{}"
PROBE = b"GET /v2/health/ready HTTP/1.1\r\nHost: a\r\n\r\n"


async def test_a_probe_passes_most_of_a_burst():
    started, started_before_probe, done = [], [], trio.Event()

    async def infer(model, version, sent):
        if not started:
            prober.sendall(PROBE)
        started.append(model)
        if len(started) == 400:
            done.set()
        return Reply(200)

    state = SimpleNamespace(
        draining=False, is_ready=lambda: not started_before_probe.append(len(started))
    )
    bodies = Bodies(64, 64, Memory(), None)
    fast_path = FastPath(SimpleNamespace(infer=infer, generate=infer), state, bodies, Access())
    with ExitStack() as stack:
        async with trio.open_nursery() as nursery:
            for request in [INFER] * 400 + [b""]:
                prober, served = map(stack.enter_context, socket.socketpair())
                served.setblocking(False)
                prober.sendall(request)
                connection = Connection(served, 1)
                nursery.start_soon(fast_path.serve, connection, connection)
            await done.wait()
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
    assert started_before_probe[0] < 200
