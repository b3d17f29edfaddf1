import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.spec import Batching
from tercet.scheduler.statistics import Cause
from tests.support.sim import open_world, text_of


async def test_leaving_the_block_tells_running_work_at_once(autojump_clock, world):
    world.add_model("m", 100)
    with world.call("m", "a") as call:
        await trio.sleep(1)
    assert call.cause is Cause.CLIENT_LEFT
    assert world.times("told") == [1]


async def test_queued_requests_that_leave_never_reach_an_instance(autojump_clock, world):
    world.add_model("m")
    with world.call("m", "first") as first:
        for number in range(10):
            with world.call("m", str(number)):
                await wait_all_tasks_blocked()
        await first.result()
    await trio.sleep(100)
    assert world.seen("submit") == ["first"]


async def test_work_goes_ahead_only_while_calls_are_short(autojump_clock, world):
    world.add_model("m", 0.0001)
    await world.call("m", "short").result()
    await wait_all_tasks_blocked()
    world.call("m", "long", {"m.seconds": 5})
    ahead = world.call("m", "ahead")
    await trio.sleep(1)
    world.call("m", "held")
    assert world.seen("submit") == ["short", "long", "ahead"]
    ahead.cancel(Cause.CLIENT_LEFT)
    await trio.sleep(10)
    assert world.seen("start") == ["short", "long", "held"]


async def test_a_token_is_held_until_the_work_has_really_stopped(autojump_clock, world):
    model = world.add_model("m", 10)
    with world.call("m", "a", {"m.deaf": 1, "deadline_ms": 2000}) as call:
        with pytest.raises(InferenceError) as raised:
            await call.result()
        assert (raised.value.code, trio.current_time()) == (Code.DEADLINE_EXCEEDED, 2)
    await trio.sleep(7)
    assert (model.statistics().live, model.statistics().tokens_held) == (1, 1)
    await trio.sleep(2)
    assert model.statistics().live == 0
    assert model.statistics().counters.cancel.sum == 8
    assert model.statistics().counters.outcomes == {Cause.DEADLINE: 1}


async def test_an_expired_deadline_never_starts(autojump_clock, world):
    world.add_model("m")
    await wait_all_tasks_blocked()
    with pytest.raises(InferenceError, match="Deadline exceeded"):
        await world.call("m", "a", {"deadline_ms": 0}).result()
    assert world.seen("submit") == []


@pytest.mark.parametrize(("deaf", "killed"), [(1, []), (2, [5])])
async def test_grace_interrupts_and_then_replaces(autojump_clock, world, deaf, killed):
    world.add_model("m", cancel_grace=2)
    with world.call("m", "stuck", {"m.deaf": deaf, "m.seconds": 1000}):
        following = world.call("m", "next")
        await trio.sleep(1)
    assert text_of(await following.result()) == "next>m"
    assert (world.times("interrupt"), world.times("killed")) == ([3], killed)


async def test_grace_spares_an_instance_that_holds_a_live_request(autojump_clock, world):
    world.add_model("m", concurrency=3, cancel_grace=1)
    live = world.call("m", "live", {"m.seconds": 20})
    with world.call("m", "stuck", {"m.deaf": 2, "m.seconds": 1000}):
        await trio.sleep(1)
    await trio.sleep(2)
    late = world.call("m", "late")
    assert text_of(await live.result()) == "live>m"
    assert "late" not in world.seen("submit")
    assert text_of(await late.result()) == "late>m"
    assert world.seen("killed") == ["stuck"]


async def test_a_batch_mate_is_unharmed(autojump_clock, world):
    world.add_model("m", max_batch_size=2, batching=Batching(delay=1), cancel_grace=0.01)
    with world.call("m", "a", {"m.deaf": 2}):
        mate = world.call("m", "b")
        await trio.sleep(0.5)
    assert text_of(await mate.result()) == "b>m"
    assert world.batches == [("m", ["a", "b"])]


async def test_a_crash_fails_only_what_had_started(autojump_clock, world):
    world.add_model("m", 0.0001)
    await world.call("m", "short").result()
    await wait_all_tasks_blocked()
    started = world.call("m", "started", {"m.seconds": 5})
    ahead = [world.call("m", name) for name in "ab"]
    await trio.sleep(1)
    world.instances["m", 0].terminate()
    with pytest.raises(InferenceError, match="died") as raised:
        await started.result()
    assert raised.value.code is Code.UNAVAILABLE
    assert [text_of(await call.result()) for call in ahead] == ["a>m", "b>m"]
    assert world.seen("start") == ["short", "started", "a", "b"]


async def test_shutdown_answers_everyone_and_admits_no_more(autojump_clock, world):
    world.add_model("m")
    calls = [world.call("m", name) for name in "abc"]
    await wait_all_tasks_blocked()
    world.engine.shut_down()
    assert [call.cause for call in calls] == [Cause.SHUTDOWN] * 3
    with pytest.raises(InferenceError, match="stopping"):
        world.call("m", "d")
    await trio.sleep(10)
    assert world.seen("submit") == ["a"]


@pytest.mark.parametrize("limit", [{"max_requests": 2}, {"max_request_bytes": 41}])
async def test_the_model_refuses_at_once_and_reopens(autojump_clock, limit):
    async with open_world(limit) as world:
        world.add_model("m")
        world.add_model("other")
        first, _ = world.call("m", "aaaa"), world.call("m", "bbbb")
        with pytest.raises(InferenceError, match="Exceeds maximum queue size"):
            world.call("m", "cccc")
        oversized = world.call("other", "x" * 100)
        await first.result()
        await wait_all_tasks_blocked()
        assert text_of(await world.call("m", "cccc").result()) == "cccc>m"
        await oversized.result()
        await world.assert_clean()
