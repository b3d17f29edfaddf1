"""What the soak has found, under the mock clock."""

import pytest
from trio.testing import wait_all_tasks_blocked

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Request, Response
from tests.support.sim import open_world, text_tensor


async def test_a_model_that_calls_just_after_the_deadline_does_not_hide_it(autojump_clock):
    async with open_world() as world:
        world.add_model("a", 10)
        world.add_model("b")
        call = world.call("a", "r", {"deadline_ms": 1000})
        await wait_all_tasks_blocked()
        # The deadline passes, and the model's messages are read before the request's task runs.
        autojump_clock.jump(2)
        instance = world.instances["a", 0]
        [work] = instance.works.values()
        with pytest.raises(InferenceError, match="its caller left") as refusal:
            instance.invoke(
                world.engine, [work], "b", Request([text_tensor("x", "")]), blocks=False
            )
        instance.respond(work, Response.failure(refusal.value.message, refusal.value.code))
        with pytest.raises(InferenceError) as answer:
            await call.result()
        assert answer.value.code is Code.DEADLINE_EXCEEDED
        await world.assert_clean()
