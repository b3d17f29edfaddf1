from dataclasses import replace

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.spec import Batching, QueuePolicy
from tercet.scheduler.statistics import Cause


def add(world, max_batch_size=4, instances=1, **batching):
    fields = {"max_batch_size": max_batch_size, "instances": instances}
    return world.add_model("m", batching=Batching(**batching), **fields)


async def batches(world):
    await trio.sleep(1000)
    return ["".join(ids) for _, ids in world.batches]


async def test_a_full_batch_goes_at_once_and_the_rest_after_the_delay(autojump_clock, world):
    add(world, delay=10)
    for name in "abcdef":
        world.call("m", name)
    assert await batches(world) == ["abcd", "ef"]
    assert world.times("submit") == [0] * 4 + [10] * 2


async def test_the_largest_preferred_size_is_chosen(autojump_clock, world):
    add(world, 8, preferred_sizes=frozenset([2, 4]))
    for name in "abcdefg":
        world.call("m", name)
    assert await batches(world) == ["abcd", "ef", "g"]


async def test_rows_count_towards_the_size(autojump_clock, world):
    add(world)
    for name, rows in zip("abcd", (3, 2, 2, 4), strict=True):
        world.call("m", name, rows=rows)
    assert await batches(world) == ["a", "bc", "d"]


async def test_only_matching_shapes_are_joined(autojump_clock, world):
    add(world, delay=10)
    for name, text in zip("abcd", ("xx", "yy", "zzz", "www"), strict=True):
        world.call("m", name, text=text)
    assert await batches(world) == ["ab", "cd"]


async def test_a_cancel_restarts_the_plan(autojump_clock, world):
    add(world, delay=10)
    with world.call("m", "a"):
        await trio.sleep(4)
        world.call("m", "b")
    assert await batches(world) == ["b"]
    assert world.times("submit") == [14]


async def test_priority_goes_first_and_arrival_order_second(autojump_clock, world):
    add(world, 1, priority_levels=3, default_priority=2)
    for name, priority in zip("abcde", (3, 0, 1, 99, 1), strict=True):
        world.call("m", name, {"priority": priority})
    assert await batches(world) == list("cebda")


async def test_a_full_queue_refuses_until_someone_leaves(autojump_clock, world):
    model = add(world, 1, default_policy=QueuePolicy(max_size=2))
    await wait_all_tasks_blocked()
    calls = [world.call("m", name) for name in "abcd"]
    with pytest.raises(InferenceError, match="Exceeds maximum queue size"):
        await calls[3].result()
    calls[1].cancel(Cause.CLIENT_LEFT)
    world.call("m", "e")
    assert await batches(world) == list("ace")
    assert model.counters.failures == {"REJECTED": 1, "CANCELED": 1}


async def test_a_queue_timeout_fires_on_the_clock(autojump_clock, world):
    add(world, 1, default_policy=QueuePolicy(timeout=5, allow_override=True))
    running = world.call("m", "a", {"m.seconds": 100})
    for call, when in [
        (world.call("m", "b", {"timeout": 2_000_000}), 2),
        (world.call("m", "c"), 5),
    ]:
        with pytest.raises(InferenceError, match="Request timeout expired"):
            await call.result()
        assert trio.current_time() == when
    await running.result()


@pytest.mark.parametrize(("override", "asked", "when"), [(False, 2, 5), (True, 9, 5), (True, 0, 5)])
async def test_a_request_can_only_shorten_its_timeout_and_only_if_allowed(
    autojump_clock, world, override, asked, when
):
    add(world, 1, default_policy=QueuePolicy(timeout=5, allow_override=override))
    world.call("m", "a", {"m.seconds": 100})
    await world.call("m", "b", {"timeout": asked * 1_000_000}).wait_until_released()
    assert trio.current_time() == when


async def test_each_priority_has_its_own_policy(autojump_clock, world):
    policies = {1: QueuePolicy(max_size=1), 2: QueuePolicy(timeout=3)}
    default = QueuePolicy(timeout=7)
    add(world, 1, priority_levels=3, default_priority=3, policies=policies, default_policy=default)
    await wait_all_tasks_blocked()
    world.call("m", "running", {"m.seconds": 10})
    calls = [world.call("m", "r", {"priority": priority}) for priority in (1, 1, 2, 2, 0)]
    ends = []
    for call in [*calls[1:], calls[0]]:
        ends.append(((await anext(call)).error is None, trio.current_time()))
    assert ends == [(False, 0), (False, 3), (False, 3), (False, 7), (True, 11)]


async def test_a_delayed_request_still_goes_before_a_lower_priority(autojump_clock, world):
    policies = {1: QueuePolicy(timeout=1, delay_late=True)}
    add(world, 1, priority_levels=2, default_priority=2, policies=policies)
    await wait_all_tasks_blocked()
    world.call("m", "a", {"m.seconds": 8})
    world.call("m", "b")
    world.call("m", "c", {"priority": 1})
    assert await batches(world) == list("acb")


async def test_ragged_inputs_share_a_batch_whatever_their_shapes(autojump_clock, world):
    add(world, delay=10)
    spec = world.specs["m"]
    ragged = {"x": replace(spec.inputs["x"], ragged=True)}
    world.specs["m"] = replace(spec, inputs=spec.inputs | ragged)
    world.reload("m")
    for name, text in zip("abc", ("x", "yy", "zzz"), strict=True):
        world.call("m", name, text=text)
    assert await batches(world) == ["abc"]


async def test_a_delayed_request_goes_behind_those_on_time(autojump_clock, world):
    add(world, 1, default_policy=QueuePolicy(timeout=5, delay_late=True))
    world.call("m", "a", {"m.seconds": 8})
    world.call("m", "b")
    await trio.sleep(6)
    world.call("m", "c")
    assert await batches(world) == list("acb")


@pytest.mark.parametrize(("preserve", "answered"), [(True, 9), (False, 1)])
async def test_preserve_ordering_holds_an_early_response(autojump_clock, world, preserve, answered):
    add(world, 1, instances=2, preserve_ordering=preserve)
    world.call("m", "slow", {"m.seconds": 9})
    await world.call("m", "quick").result()
    assert trio.current_time() == answered


async def test_a_cancelled_request_gives_up_its_turn(autojump_clock, world):
    add(world, 1, instances=2, preserve_ordering=True)
    world.call("m", "slow", {"m.seconds": 9, "m.deaf": 1, "deadline_ms": 3000})
    await world.call("m", "quick").result()
    assert trio.current_time() == 3
