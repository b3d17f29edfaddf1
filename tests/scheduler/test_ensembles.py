import json

import pytest
import trio

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.graph import GraphError
from tercet.scheduler.spec import Batching, QueuePolicy
from tercet.scheduler.statistics import Cause
from tests.support.sim import text_of

DIAMOND = [("a", "x", "t"), ("b", "t", "u"), ("c", "t", "v"), ("d", ("u", "v"), "y")]


@pytest.fixture
def models(world):
    return {name: world.add_model(name) for name in "abcd"}


async def test_branches_run_in_parallel(autojump_clock, world, models):
    world.add_ensemble("e", *reversed(DIAMOND))
    assert text_of(await world.call("e", "r").result()) == "r>a>b&r>a>c>d"
    assert trio.current_time() == 3


async def test_a_failed_step_cancels_its_sibling_and_the_caller_does_not_wait(
    autojump_clock, world, models
):
    world.add_ensemble("e", *DIAMOND)
    call = world.call("e", "r", {"b.fail": 1, "c.seconds": 50, "c.deaf": 1})
    with pytest.raises(InferenceError, match="in ensemble 'e', b failed"):
        await call.result()
    assert (trio.current_time(), world.seen("told", "c")) == (2, ["r"])
    await trio.sleep(10)
    assert world.engine.statistics().live == 2  # The deaf step, and the request that owns it.
    await trio.sleep(100)
    assert world.seen("submit", "d") == []
    assert models["c"].counters.outcomes == {Cause.SIBLING_FAILED: 1}


async def test_a_deadline_reaches_a_nested_step(autojump_clock, world, models):
    world.add_ensemble("inner", ("a", "x", "t"), ("b", "t", "y"))
    world.add_ensemble("outer", ("inner", "x", "t"), ("inner", "t", "u"), ("c", "u", "y"))
    assert text_of(await world.call("outer", "r").result()) == "r>a>b>a>b>c"
    with pytest.raises(InferenceError, match="Deadline"):
        await world.call("outer", "late", {"deadline_ms": 1500}).result()
    assert world.seen("told", "b") == ["late"]
    assert models["b"].counters.outcomes[Cause.DEADLINE] == 1


async def test_only_the_steps_for_the_requested_outputs_run(autojump_clock, world, models):
    steps = [("a", "x", "y"), ("b", "x", "w"), ("c", "x", "unread")]
    world.add_ensemble("e", *steps, outputs=("y", "w"))
    response = await world.call("e", "r", {"c.seconds": 7}, outputs=("w",)).result()
    assert (text_of(response), trio.current_time()) == ("r>b", 7)
    assert world.seen("submit", "a") == []


async def test_an_omitted_tensor_fails_the_request_and_names_the_step(
    autojump_clock, world, models
):
    world.add_ensemble("e", ("a", "x", "t"), ("b", "t", "u"), ("c", "u", "y"))
    with pytest.raises(InferenceError, match="step 'a' left out 't', so step 'c' was skipped"):
        await world.call("e", "r", {"a.omit": 1}).result()


BRANCHES = [("a", "x", "t"), ("b", "t", "y"), ("c", "x", "w")]


async def test_a_skipped_branch_leaves_a_partial_answer(autojump_clock, world, models):
    world.add_ensemble("e", *BRANCHES, outputs=("y", "w"))
    response = await world.call("e", "r", {"a.omit": 1}).result()
    assert [tensor.name for tensor in response.outputs] == ["w"]
    assert world.seen("submit", "b") == []
    reasons = json.loads(response.parameters["missing_outputs"])
    assert reasons == {"y": "step 'a' left out 't', so step 'b' was skipped"}
    assert (await world.call("e", "r").result()).parameters == {}


async def test_only_the_outer_ensembles_outputs_are_named_as_missing(autojump_clock, world, models):
    world.add_ensemble("inner", ("a", "x", "t"), ("b", "t", "y"))
    world.add_ensemble("whole", ("inner", "x", "u"), ("c", ("x", "u"), "y"))
    world.add_ensemble("part", ("inner", "x", "w"), ("c", "x", "y"), outputs=("y", "w"))
    assert (await world.call("whole", "r", {"a.omit": 1}).result()).parameters == {}
    response = await world.call("part", "r", {"a.omit": 1}).result()
    assert json.loads(response.parameters["missing_outputs"]) == {"w": "step 'inner' left out 'w'"}


async def test_an_ensemble_counts_its_batches(autojump_clock, world):
    world.add_model("m", 2)
    ensemble = world.add_ensemble("e", ("m", "x", "y"))
    for parameters in ({}, {}, {"m.fail": 1}):
        await world.call("e", "r", parameters).wait_until_released()
    assert ensemble.statistics().counters.batches == {1: (2, 4)}


async def test_an_output_that_was_named_is_required(autojump_clock, world, models):
    world.add_ensemble("e", *BRANCHES, outputs=("y", "w"))
    call = world.call("e", "r", {"a.omit": 1, "c.seconds": 50}, outputs=("w", "y"))
    with pytest.raises(InferenceError, match="output 'y' cannot arrive: step 'a' left out 't'"):
        await call.result()
    assert (trio.current_time(), world.seen("told", "c")) == (1, ["r"])


async def test_an_optional_input_joins_a_skipped_branch(autojump_clock, world, models):
    world.add_ensemble("inner", ("a", "x", "t"), ("b", "t", "y"))
    world.add_ensemble("e", ("inner", "x", "u"), ("c", ("x", "u"), "y"))
    assert text_of(await world.call("e", "r").result()) == "r&r>a>b>c"
    assert text_of(await world.call("e", "r", {"a.omit": 1}, outputs=("y",)).result()) == "r>c"


async def test_steps_of_different_requests_share_a_batch(autojump_clock, world):
    world.add_model("m", max_batch_size=64, batching=Batching(delay=1))
    world.add_ensemble("e", ("m", "x", "y"))
    calls = [world.call("e", f"{number:02}") for number in range(64)]
    assert [text_of(await call.result()) for call in calls] == [f"{n:02}>m" for n in range(64)]
    assert len(world.batches) == 1


@pytest.mark.parametrize(("limit", "most"), [(1, 2), (4, 8), (0, 32)])
async def test_requests_wait_before_a_fast_step_that_feeds_a_slow_one(
    autojump_clock, world, limit, most
):
    world.add_model("fast", 0.01)
    world.add_model("slow", 1)
    world.add_ensemble("e", ("fast", "x", "t"), ("slow", "t", "y"), limit=limit)
    calls = [world.call("e", str(number)) for number in range(100)]
    for done, call in enumerate(calls):
        await trio.sleep(0.5)
        parked = {*world.seen("end", "fast")} - {"direct", *world.seen("end", "slow")}
        assert len(parked) <= most
        assert not limit or world.engine.model("slow").statistics().live <= limit
        if done == 50:
            await world.call("fast", "direct").result()
        await call.result()


async def test_a_full_queue_at_a_step_fails_the_request(autojump_clock, world):
    world.add_model("m", batching=Batching(default_policy=QueuePolicy(max_size=1)))
    world.add_ensemble("e", ("m", "x", "y"))
    await trio.sleep(1)  # For its instance to attach.
    calls = [world.call("e", name) for name in "abc"]
    await trio.sleep(10)
    [error] = [response.error for call in calls if (response := await anext(call)).error]
    assert error.startswith("in ensemble 'e', Exceeds maximum queue size")


@pytest.mark.parametrize("policy", [QueuePolicy(max_size=30), QueuePolicy(timeout=30.5)])
async def test_a_steps_queue_policy_holds_behind_the_gate(autojump_clock, world, policy):
    world.add_model("m", batching=Batching(default_policy=policy))
    world.add_ensemble("e", ("m", "x", "y"))
    calls = [world.call("e", str(number)) for number in range(100)]
    await trio.sleep(50)
    assert all(call.cause for call in calls)
    assert 31 <= len(world.seen("start")) < 50


@pytest.mark.parametrize("limit", [0, 1])
@pytest.mark.parametrize("steps", [("slow", "timed"), ("timed", "slow")])
async def test_a_steps_timeout_does_not_count_the_wait_for_another(
    autojump_clock, world, steps, limit
):
    world.add_model("slow", 1)
    world.add_model("timed", 0.001, batching=Batching(default_policy=QueuePolicy(timeout=0.5)))
    world.add_ensemble("e", (steps[0], "x", "t"), (steps[1], "t", "y"), limit=limit)
    for call in [world.call("e", str(number)) for number in range(100)]:
        await call.result()


async def test_a_steps_priorities_hold_at_the_gate(autojump_clock, world):
    world.add_model("m", batching=Batching(priority_levels=2, default_priority=2))
    world.add_ensemble("e", ("m", "x", "y"))
    for number in range(100):
        world.call("e", str(number))
    await world.call("e", "urgent", {"priority": 1}).result()
    assert trio.current_time() <= 3


async def test_an_ensemble_needs_an_output(autojump_clock, world, models):
    with pytest.raises(GraphError, match="must have an output"):
        world.add_ensemble("e", ("a", "x", "t"), outputs=())


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([("a", ("x", "u"), "t"), ("b", "t", "u"), ("c", "u", "y")], "cycle: . -> . -> ."),
        ([("a", "nowhere", "y")], "no step writes it"),
        ([("a", "x", "y"), ("b", "x", "y")], "written more than once"),
        ([("a", "x", "t")], "output 'y' .* is not written"),
        ([("absent", "x", "y")], "depends on 'absent'"),
    ],
)
async def test_a_bad_graph_is_refused(autojump_clock, world, models, steps, message):
    with pytest.raises(GraphError, match=message):
        world.add_ensemble("e", *steps)
