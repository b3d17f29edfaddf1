"""A loopback proxy that delays what passes it, as a long network would."""

import math
import socket
import threading
from contextlib import contextmanager, suppress

import trio


async def _forward(source, sink, delay):
    send, receive = trio.open_memory_channel(math.inf)

    async def deliver():
        async for due, data in receive:
            await trio.sleep_until(due)
            await sink.send_all(data)
        await sink.send_eof()

    async with trio.open_nursery() as nursery, send:
        nursery.start_soon(deliver)
        while data := await source.receive_some(1 << 20):
            send.send_nowait((trio.current_time() + delay, data))


@contextmanager
def delayed(port, round_trip):
    """Yields the port that leads to `port`."""
    scope, tokens, started = trio.CancelScope(), [], threading.Event()

    async def connect(near):
        with suppress(ExceptionGroup):  # An end has hung up.
            async with (
                await trio.open_tcp_stream("127.0.0.1", port) as far,
                trio.open_nursery() as both,
            ):
                both.start_soon(_forward, near, far, round_trip / 2)
                both.start_soon(_forward, far, near, round_trip / 2)

    async def run():
        tokens.append(trio.lowlevel.current_trio_token())
        started.set()
        with scope:
            listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
            await trio.serve_listeners(connect, listeners)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=trio.run, args=[run])).start()
        started.wait()
        try:
            yield listener.getsockname()[1]
        finally:
            tokens[0].run_sync_soon(scope.cancel)
            thread.join()
