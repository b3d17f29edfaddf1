"""Copies x to y. With the parameter `native: "hold"`, it waits until let go or cancelled."""

import trio
from journal import MODEL, is_open, note

import tercet


async def infer(x, context: tercet.Context):
    names = context.request_ids
    for name in names:
        note("start", name, batch=len(names))
    try:
        while context.parameters.get(MODEL) == "hold" and not any(map(is_open, names)):  # noqa: ASYNC110
            await trio.sleep(0.002)
    except trio.Cancelled:
        for name in names:
            note("cancelled", name)
        raise
    for name in names:
        note("end", name)
    return x
