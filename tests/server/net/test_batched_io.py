import select
import socket
from contextlib import ExitStack

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tercet.server.net.batched_io import BatchedIO
from tercet.server.net.connection import Connection


@pytest.fixture
async def batched():
    with select.epoll() as epoll:
        async with trio.open_nursery() as nursery:
            io = BatchedIO(epoll)
            nursery.start_soon(io.read)
            nursery.start_soon(io.write)
            yield io
            nursery.cancel_scope.cancel()


@pytest.fixture
def connect():
    def connect():
        client, served = map(stack.enter_context, socket.socketpair())
        served.setblocking(False)
        return trio.socket.from_stdlib_socket(client), Connection(served, 1)

    with ExitStack() as stack:
        yield connect


async def test_each_connection_gets_its_own_reply_and_its_own_next_request(batched, connect):
    async def converse(number):
        async def serve():
            for turn in range(3):
                result = await batched.exchange(connection, b"reply %d" % number)
                assert result == (b"", b"request %d.%d" % (number, turn))
                assert connection.idle_since is None

        client, connection = connect()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve)
            for turn in range(3):
                assert await client.recv(99) == b"reply %d" % number
                assert connection.idle_since is not None
                await client.send(b"request %d.%d" % (number, turn))

    async with trio.open_nursery() as nursery:
        for number in range(20):
            nursery.start_soon(converse, number)


async def test_what_does_not_fit_in_the_socket_comes_back(batched, connect):
    (client, connection), reply = connect(), bytes(range(256)) * 8192
    unsent, received = await batched.exchange(connection, reply)
    assert (received, connection.idle_since) == (b"", None)
    arrived = b""
    while len(arrived) < len(reply) - len(unsent):
        arrived += await client.recv(len(reply))
    assert unsent
    assert arrived + unsent == reply


async def test_a_peer_that_has_gone_ends_the_wait(batched, connect):
    client, connection = connect()
    client.shutdown(socket.SHUT_WR)
    assert await batched.exchange(connection, b"reply") == (b"", b"")
    client.close()
    assert await batched.exchange(connection, b"reply") == (b"reply", b"")


async def test_a_cancelled_wait_leaves_the_input_where_it_is(batched, connect):
    client, connection = connect()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(batched.exchange, connection, b"reply")
        assert await client.recv(99) == b"reply"
        nursery.cancel_scope.cancel()
    await client.send(b"request")
    await wait_all_tasks_blocked()
    assert await connection.receive_some() == b"request"
    await client.send(b"another")
    assert await batched.exchange(connection, b"reply") == (b"", b"another")
