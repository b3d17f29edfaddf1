"""y = 2(x + 1) + 1, from a child call and the second response of a stream that it then leaves."""

import tercet


async def infer(x, context: tercet.Context):
    passed = {key: value for key, value in context.parameters.items() if key in ("hold", "fail")}
    for model in ("add_one", "double"):
        x = (await context.infer(model, {"x": x}, parameters=passed))["y"]
    endless = {"count": 1 << 40, "pause_ms": 5}
    async with context.stream("count", {"x": x}, parameters=endless) as responses:
        await anext(responses)
        return (await anext(responses))["y"]
