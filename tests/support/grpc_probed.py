"""`tercet`, with a task that keeps checking its liveness over HTTP and gRPC, on new connections.

It appends to the file `waits` how much of the server's CPU time each check waited for. A check from
another process would also count the time for which that process was not running.
"""

import time
from pathlib import Path

import trio

from tercet.server.cli.main import main
from tercet.server.serve.lifecycle import ProcessHooks
from tests.support import grpc_wire as h2

CHECKS = {
    "http": (b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n", b" 200 "),
    "grpc": (h2.GREETING + h2.call(1, "ServerLive"), h2.message(b"\x08\x01")),
}


async def keep_checking(port, question, answer):
    with Path("waits").open("a", buffering=1) as waits:  # noqa: ASYNC230
        while True:
            start, heard = time.process_time(), b""
            with trio.socket.socket() as sock:
                await sock.connect(("127.0.0.1", port))
                await sock.send(question)
                while answer not in heard:
                    heard += (data := await sock.recv(4096))
                    assert data, heard
            print(time.process_time() - start, file=waits)
            await trio.sleep(0.01)


def listening(hooks, engine, state, endpoints, listening=ProcessHooks.listening):
    listening(hooks, engine, state, endpoints)
    for endpoint in endpoints:
        if endpoint.flag in CHECKS:
            port = int(endpoint.port.address.rpartition(":")[2])
            trio.lowlevel.spawn_system_task(keep_checking, port, *CHECKS[endpoint.flag])


if __name__ == "__main__":
    ProcessHooks.listening = listening
    main()
