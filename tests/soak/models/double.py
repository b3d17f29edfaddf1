"""y = 2x. As in each model here, `hold` names a model that waits for a cancel, and `fail` one that
raises."""

import trio

import tercet


async def infer(x, context: tercet.Context):
    name = context.config["name"]
    if context.parameters.get("hold") == name:
        await trio.sleep_forever()
    if context.parameters.get("fail") == name:
        raise tercet.InferenceError("asked to fail")
    await trio.sleep(0.01)  # So that a kill finds work running.
    return 2 * x
