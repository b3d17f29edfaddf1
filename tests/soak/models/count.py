"""Streams x, x + 1, ..., `count` times, `pause_ms` apart."""

import trio

import tercet


async def infer(x, context: tercet.Context):
    for number in range(context.parameters["count"]):
        await trio.sleep(context.parameters.get("pause_ms", 0) / 1000)
        yield x + number
