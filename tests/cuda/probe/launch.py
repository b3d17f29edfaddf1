"""Runs `obey`, and notes how far it got. Request parameters vary what it does around the launch."""

import journal
import numpy as np
import trio

import tercet
from tercet import cuda

counters = cuda.resident(np.zeros(2, np.int32))
kept = []


async def infer(x, context: tercet.Context):
    told, [name, *_] = context.parameters, context.request_ids
    if "counters" in told:
        return np.array(await cuda.download(counters))
    cuda.empty(told.get("scratch", 0) * len(x), np.uint8)
    source, target = await cuda.upload(x), await cuda.zeros(x.shape, x.dtype)
    if "keep" in told:
        kept.append(source)
        source = kept[0]
    if "pause" in told:
        journal.note("paused", name)
        with trio.CancelScope(shield=True):  # So that it is `launch` itself that must refuse.
            while not journal.is_open(name):  # noqa: ASYNC110
                await trio.sleep(0.005)
            await launch(source, target, told)
    else:
        await launch(source, target, told)
    for each in context.request_ids:
        journal.note("launched", each, rows=len(x))
    if "raise" in told:
        async with trio.open_nursery() as nursery:
            if told["raise"] == "while downloading":
                nursery.start_soon(cuda.download, target)
                await trio.sleep(0.05)
            raise tercet.InferenceError("changed its mind")
    [y] = await cuda.download(target)
    return y


def sequence_ended(sequence, why):
    journal.note("ended", str(sequence))


async def launch(source, target, told):
    rows, width = source.shape
    arguments = (source, target, width, counters, cuda.CANCEL)
    await cuda.launch("obey", *arguments, grid=rows, block=1, shared_bytes=told.get("shared", 0))
