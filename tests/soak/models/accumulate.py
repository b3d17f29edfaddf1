"""y is the sum of a sequence's x so far. The server keeps the state."""

import trio

import tercet


async def infer(x, before, context: tercet.Context):
    if context.parameters.get("hold") == context.config["name"]:
        await trio.sleep_forever()
    return {"y": before + x, "after": before + x}
