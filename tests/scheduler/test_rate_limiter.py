from collections import Counter

import pytest
import trio

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.rate_limiter import ResourceError
from tercet.scheduler.spec import RateLimit, Resource, Sequencing
from tests.support.sim import in_sequence, open_world

R = Resource("r", 0)
ON = {"resources": {}}


def add(world, name, *limits, seconds=1, **fields):
    return world.add_model(name, seconds, instances=len(limits), rate_limits=limits, **fields)


def most_at_once(world):
    running = most = 0
    for event in world.log:
        running += {"start": 1, "end": -1}.get(event.kind, 0)
        most = max(most, running)
    return most


@pytest.mark.parametrize(
    ("limits", "a", "b", "most"),
    [
        ({}, {R: 1}, {R: 1}, 4),
        (ON, {R: 1}, {R: 1}, 1),
        (ON, {R: 4}, {R: 2}, 2),
        (ON, {R: 1}, {Resource("r", 1): 1}, 2),
        (ON, {R: 1}, {Resource("other", 0): 1}, 2),
        ({"resources": {Resource("r", None): 3}}, {R: 1}, {R: 1}, 3),
        ({"resources": {Resource("r", 1): 3}}, {R: 1}, {R: 1}, 1),
        ({"resources": {R: 4_000_000_007}}, {R: 1_300_000_003}, {R: 1_300_000_001}, 3),
    ],
)
async def test_executions_share_the_copies(autojump_clock, limits, a, b, most):
    async with open_world(limits) as world:
        add(world, "a", RateLimit(a), RateLimit(a))
        add(world, "b", RateLimit(b), RateLimit(b))
        for call in [world.call(model, "r") for model in "ab" * 10]:
            await call.result()
        assert most_at_once(world) == most
        await world.assert_clean()


async def test_priority_two_gets_half_the_turns_of_priority_one(autojump_clock):
    async with open_world(ON) as world:
        add(world, "a", RateLimit({R: 1}, 1))
        add(world, "b", RateLimit({R: 1}, 2))
        for _ in range(50):  # Turns that `b` did not want give it no claim on later ones.
            await world.call("a", "alone").result()
        for model in "ab" * 40:
            world.call(model, model)
        await trio.sleep(29.5)
        turns = Counter(world.seen("start"))
        assert (turns["a"], turns["b"]) in [(19, 11), (20, 10)]


async def test_a_large_need_is_not_starved_by_small_ones(autojump_clock):
    async with open_world(ON) as world:
        add(world, "small", RateLimit({R: 1}), RateLimit({R: 1}))
        add(world, "large", RateLimit({R: 2}))
        for number in range(100):
            world.call("small", "r", {"small.seconds": 1 + number % 3 / 7})
        await trio.sleep(3)
        with trio.fail_after(5):
            await world.call("large", "r").result()


@pytest.mark.parametrize("ending", ["cancel", "crash"])
async def test_resources_are_held_until_the_work_has_stopped(autojump_clock, ending):
    async with open_world(ON) as world:
        add(world, "a", RateLimit({R: 1}), seconds=5)
        add(world, "s", RateLimit({R: 1}), sequencing=Sequencing())
        with world.call("a", "r", {"a.deaf": 1}):
            await trio.sleep(1)
            waiting = world.call("s", "r", in_sequence(1, "SE"))
            if ending == "crash":
                world.instances["a", 0].terminate()
        await waiting.result()
        assert trio.current_time() == {"cancel": 6, "crash": 2}[ending]


async def test_a_resource_shrinks_when_its_largest_user_is_unloaded(autojump_clock):
    async with open_world(ON) as world:
        add(world, "a", RateLimit({R: 1}), RateLimit({R: 1}))
        large = add(world, "large", RateLimit({R: 2}))
        calls = [world.call("a", "r") for _ in range(5)]
        await trio.sleep(0.5)
        world.engine.retire(large)
        await calls[-1].result()
        assert world.times("start") == [0, 0, 1, 2, 3]


async def test_a_call_that_needs_its_callers_resource_fails_at_once(autojump_clock):
    async with open_world(ON) as world:
        add(world, "a", RateLimit({R: 1}))
        add(world, "b", RateLimit({R: 1}))
        with pytest.raises(InferenceError, match=r"wait for each other.*--rate-limit-resource"):
            await world.call("a", "r", {"a.calls": "b"}).result()
        assert trio.current_time() == 0


async def test_such_a_call_fails_when_its_model_comes_back(autojump_clock):
    async with open_world(ON) as world:
        add(world, "a", RateLimit({R: 1}))
        add(world, "b", RateLimit({R: 1}))
        await trio.sleep(1)
        world.instances["b", 0].instance_state.drain()
        call = world.call("a", "r", {"a.calls": "b"})
        await trio.sleep(1)
        world.instances["b", 0].terminate()
        with trio.fail_after(1), pytest.raises(InferenceError, match="wait for each other"):
            await call.result()


async def test_a_stream_that_holds_its_readers_resource_runs_ahead(autojump_clock):
    async with open_world(ON) as world:
        add(world, "p", RateLimit({R: 1}), seconds=0, decoupled=True, blocking=True)
        add(world, "c", RateLimit({R: 1}))
        world.add_ensemble("e", ("p", "x", "t"), ("c", "t", "y"), limit=2)
        assert len([r async for r in world.call("e", "r", {"p.count": 50}) if r.outputs]) == 50


async def test_resources_that_could_never_be_had_are_refused(autojump_clock):
    async with open_world({"resources": {Resource("r", None): 2}}) as world:
        add(world, "a", RateLimit({R: 2}))
        with pytest.raises(ResourceError, match='count for "r" is limited to 2'):
            add(world, "b", RateLimit({R: 3}))
        with pytest.raises(ResourceError, match="both global and device-specific"):
            add(world, "c", RateLimit({Resource("r", None): 1}))
