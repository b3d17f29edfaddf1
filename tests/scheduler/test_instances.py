"""Instances that come and go: routing, draining, and retrying after a death."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.routing import Routing
from tercet.scheduler.spec import Batching
from tercet.scheduler.statistics import Cause
from tests.support.sim import open_world, text_of


@pytest.mark.parametrize(
    ("routing", "loads"), [(Routing.LEAST_LOADED, [1, 1]), (Routing.ROUND_ROBIN, [0, 2])]
)
async def test_routing_chooses_among_free_instances(autojump_clock, routing, loads):
    async with open_world(routing=routing) as world:
        world.add_model("m", instances=2, concurrency=4)
        await wait_all_tasks_blocked()
        world.call("m", "long", {"m.seconds": 9})
        await world.call("m", "short").result()
        await wait_all_tasks_blocked()
        world.call("m", "next")
        assert sorted(len(instance.works) for instance in world.serving) == loads


@pytest.mark.parametrize(
    ("routing", "shares"),
    [(Routing.RANDOM, [1 / 3, 1 / 3, 1 / 3]), (Routing.POWER_OF_TWO, [2 / 3, 1 / 3, 0])],
)
def test_the_random_rules_have_their_shares(routing, shares):
    free = [SimpleNamespace(load=load, turn=0) for load in range(3)]
    random.seed(0)
    chosen = Counter(routing.choose(free).load for _ in range(3000))
    assert [chosen[load] / 3000 for load in range(3)] == pytest.approx(shares, abs=0.04)
    assert routing.choose(free[:1]) is free[0]


async def test_a_draining_instance_finishes_and_gets_no_more(autojump_clock, world):
    model = world.add_model("m", 5)
    running, waiting = world.call("m", "p"), world.call("m", "q")
    await trio.sleep(1)
    drained = world.instances["m", 0].instance_state.drain()
    assert not model.ready
    await drained.wait()
    assert (trio.current_time(), running.cause, world.seen("submit")) == (5, Cause.DONE, ["p"])
    world.join("m")
    await waiting.result()


@pytest.mark.parametrize(("retry", "submitted"), [(False, "pqr"), (True, "pqpqr")])
async def test_what_was_sent_across_a_partition_is_sent_again_only_if_that_is_safe(
    autojump_clock, world, retry, submitted
):
    world.add_model("m", 5, concurrency=2, retry=retry)
    started = world.call("m", "p")
    await trio.sleep(1)
    world.partition(world.instances["m", 0], 10)
    unreported, queued = world.call("m", "q"), world.call("m", "r")
    assert text_of(await queued.result()) == "r>m"
    assert "".join(world.seen("submit")) == submitted
    for call in (started, unreported):
        response = await anext(call)
        assert response.error is None if retry else response.code is Code.UNAVAILABLE


async def test_an_outage_fails_what_was_put_back_in_line(autojump_clock, world):
    model = world.add_model("m", instances=0, retry=True, batching=Batching(preserve_ordering=True))
    index = world.join("m")
    await wait_all_tasks_blocked()
    world.partition(world.instances["m", index], 1)
    call = world.call("m", "r")
    await trio.sleep(2)
    model.report_outage("it is gone")
    with trio.fail_after(1), pytest.raises(InferenceError, match="it is gone"):
        await call.result()


@pytest.mark.parametrize(("deaths", "cause"), [(2, Cause.DONE), (3, Cause.ERROR)])
async def test_retry_runs_a_request_three_times_at_most(autojump_clock, world, deaths, cause):
    world.add_model("m", 5, retry=True)
    call, _ = world.call("m", "p"), world.call("m", "q")
    for _ in range(deaths):
        await trio.sleep(1)
        world.instances["m", 0].terminate()
    await trio.sleep(20)
    assert (call.cause, world.seen("start")) == (cause, list("pppq"))


@pytest.mark.parametrize(("at", "cause"), [(0.5, Cause.DONE), (1.5, Cause.ERROR)])
async def test_a_stream_is_retried_only_before_its_first_response(autojump_clock, world, at, cause):
    world.add_model("m", decoupled=True, retry=True)
    call = world.call("m", "r")
    await trio.sleep(at)
    world.instances["m", 0].terminate()
    texts = [text_of(response) async for response in call if response.outputs]
    assert (call.cause, texts.count("r>m0")) == (cause, 1)


async def test_a_retry_cancels_the_first_attempts_child(autojump_clock, world):
    world.add_model("a", retry=True)
    callee = world.add_model("b", 5)
    call = world.call("a", "r", {"a.calls": "b"})
    await trio.sleep(1)
    world.partition(world.instances["a", 0], 1)
    assert text_of(await call.result()) == "r>b>a"
    assert callee.counters.outcomes == {Cause.CLIENT_LEFT: 1, Cause.DONE: 1}
