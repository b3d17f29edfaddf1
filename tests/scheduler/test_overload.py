"""Goodput under the mock clock: a 20 ms model, and callers who wait 200 ms."""

import random

import pytest
import trio

from tercet.scheduler.policies import AdaptiveOrder
from tercet.scheduler.spec import Batching, QueuePolicy
from tercet.scheduler.statistics import Cause
from tests.support.sim import open_world

DEADLINE = {"deadline_ms": 200}


async def goodput(world, load, parameters, model="m", seconds=10):
    """As a share of what the model could serve."""
    draw, done = random.Random(0), []

    async def call():
        with trio.move_on_after(0.2), world.call(model, "r", parameters) as call:
            done.append((await anext(call)).error is None)

    async with trio.open_nursery() as nursery:
        with trio.move_on_after(seconds):
            while True:
                await trio.sleep(draw.expovariate(50 * load))
                nursery.start_soon(call)
    return sum(done) / (50 * seconds)


@pytest.mark.parametrize("model", ["m", "e"])
@pytest.mark.parametrize(
    ("parameters", "order", "policy"),
    [
        (DEADLINE, None, None),
        ({}, AdaptiveOrder(), None),
        ({}, None, QueuePolicy(max_size=4)),
        ({}, None, QueuePolicy(timeout=0.05)),
    ],
    ids=["deadlines", "adaptive", "queue size", "queue timeout"],
)
async def test_goodput_holds_at_twice_the_capacity(
    autojump_clock, model, parameters, order, policy
):
    async with open_world(queue_order=order) as world:
        world.add_model("m", 0.02, batching=policy and Batching(default_policy=policy))
        world.add_ensemble("e", ("m", "x", "y"))
        assert await goodput(world, 2, parameters, model) > 0.95
        await world.assert_clean()


async def test_first_in_first_out_collapses_without_deadlines(autojump_clock, world):
    world.add_model("m", 0.02)
    assert await goodput(world, 2, {"m.deaf": 1}) < 0.3


@pytest.mark.parametrize("order", [None, AdaptiveOrder()])
@pytest.mark.parametrize(("before", "seconds"), [(0.001, 0.02), (5, 0.02), (5, 0.1)])
async def test_a_wrong_estimate_heals(autojump_clock, order, before, seconds):
    async with open_world(queue_order=order) as world:
        world.add_model("m", seconds)
        for _ in range(10):
            await world.call("m", "r", {"m.seconds": before}).result()
        assert await goodput(world, 2, DEADLINE | {"m.deaf": 1}) * seconds / 0.02 > 0.9


@pytest.mark.parametrize("times", [(20, 20, 20), (20, 5, 15), (5, 5, 20), (5, 20, 15)])
async def test_a_step_leaves_time_for_those_after_it(autojump_clock, world, times):
    for name, milliseconds in zip("abc", times, strict=True):
        world.add_model(name, milliseconds / 1000)
    world.add_ensemble("inner", ("a", "x", "t"), ("b", "t", "y"))
    world.add_ensemble("e", ("inner", "x", "t"), ("c", "t", "y"))
    assert await goodput(world, 2, DEADLINE, "e") > 0.9


async def test_only_a_hopeless_request_with_another_behind_it_is_shed(autojump_clock, world):
    world.add_model("m", 1)
    for _ in range(3):
        await world.call("m", "r").result()
    world.call("m", "running")
    missed = world.call("m", "missed", {"deadline_ms": 500})
    hopeless = world.call("m", "hopeless", {"deadline_ms": 1500})
    world.call("m", "tight", {"deadline_ms": 2200})
    world.call("m", "probe", {"deadline_ms": 2500})
    assert "shed" in (await anext(hopeless)).error
    assert "shed" not in (await anext(missed)).error
    assert (hopeless.cause, trio.current_time()) == (Cause.DEADLINE, 4)
    await trio.sleep(10)
    assert world.seen("start")[3:] == ["running", "tight", "probe"]


@pytest.mark.parametrize("slow", [{}, {"deadline_ms": 1000, "m.deaf": 1}])
@pytest.mark.parametrize("together", [False, True])
async def test_quick_requests_after_slow_ones_are_not_shed(autojump_clock, world, slow, together):
    world.add_model("m", 0.001)
    for _ in range(3):
        calls = [
            world.call("m", "slow", slow | {"m.seconds": 1.2}) for _ in range(1 + 2 * together)
        ]
        for call in calls:
            await call.wait_until_released()
    for call in [world.call("m", "quick", {"deadline_ms": 1000}) for _ in range(5)]:
        await call.result()


async def test_a_caller_whose_own_timer_fires_first_counts_as_a_miss(autojump_clock, world):
    world.add_model("m", 0.02)
    assert await goodput(world, 2, {"deadline_ms": 201}) > 0.95


@pytest.mark.parametrize(
    ("parameters", "batching", "order"),
    [
        ({}, None, "adcb"),
        ({"sequence_id": 7}, None, "abcd"),
        ({}, Batching(preserve_ordering=True), "abcd"),
    ],
)
async def test_what_the_adaptive_order_may_move(autojump_clock, parameters, batching, order):
    async with open_world(queue_order=AdaptiveOrder()) as world:
        world.add_model("m", batching=batching)
        for name in "abcd":
            world.call("m", name, parameters)
        await trio.sleep(10)
        assert "".join(world.seen("start")) == order


async def test_a_streams_responses_reach_the_next_step_in_order(autojump_clock):
    events = []
    async with open_world(queue_order=AdaptiveOrder(), record=events.append) as world:
        world.add_model("p", 0, decoupled=True)
        world.add_model("c")
        world.add_ensemble("e", ("p", "x", "t"), ("c", "t", "y"))
        assert len([response async for response in world.call("e", "r", {"p.count": 9})]) == 9
    started = [event.request for event in events if (event.event, event.model) == ("started", "c")]
    assert started == sorted(started)
