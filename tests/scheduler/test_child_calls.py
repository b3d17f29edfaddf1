"""Models that call models."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tercet.scheduler.children import MAX_DEPTH
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Request
from tercet.scheduler.spec import Batching, Sequencing
from tercet.scheduler.statistics import Cause
from tests.support.sim import in_sequence, text_of, text_tensor

A_CALLS_B = {"a.calls": "b"}


@pytest.fixture
def callee(world):
    return world.add_model("b", 10)


def batch_of_two(world, first=(), second=()):
    world.add_model("a", max_batch_size=2, batching=Batching(delay=1))
    return world.call("a", "p", A_CALLS_B | dict(first)), world.call("a", "q", dict(second))


async def test_a_child_belongs_to_its_parent(autojump_clock, world, callee):
    world.add_model("a")
    call = world.call("a", "r", A_CALLS_B)
    await trio.sleep(1)
    [root] = world.engine.live_requests(10)
    assert (root.model, [step.model for step in root.steps]) == ("a", ["b"])
    assert text_of(await call.result()) == "r>b>a"


async def test_a_cancel_reaches_a_grandchild_at_once(autojump_clock, world, callee):
    world.add_model("a")
    world.add_model("c", 10)
    world.add_ensemble("e", ("b", "x", "y"))
    with world.call("a", "r", {"a.calls": "e", "b.calls": "c"}):
        await trio.sleep(1)
    assert world.seen("told") == ["r", "r/", "r//"]


async def test_a_child_inherits_the_deadline(autojump_clock, world, callee):
    world.add_model("a")
    call = world.call("a", "r", A_CALLS_B | {"deadline_ms": 3000})
    await trio.sleep(1)
    assert [child.deadline for child in call.children] == [3]
    await call.wait_until_released()
    assert (trio.current_time(), call.cause) == (3, Cause.DEADLINE)
    assert callee.counters.outcomes == {Cause.DEADLINE: 1}


async def test_a_childs_own_deadline_is_its_parents_error(autojump_clock, world, callee):
    world.add_model("a")
    world.child_parameters = {"deadline_ms": 2000}
    call = world.call("a", "r", A_CALLS_B)
    assert (await anext(call)).code is Code.DEADLINE_EXCEEDED
    assert (trio.current_time(), call.cause) == (2, Cause.ERROR)


@pytest.mark.parametrize("code", [Code.INVALID_ARG, Code.UNAVAILABLE, Code.UNSUPPORTED])
async def test_a_childs_error_keeps_its_code(autojump_clock, world, callee, code):
    world.add_model("a")
    response = await anext(world.call("a", "r", A_CALLS_B | {"b.fail": 1, "b.code": code}))
    assert (response.error, response.code) == ("b failed", code)


async def test_a_batchs_child_goes_on_for_those_who_stay(autojump_clock, world, callee):
    first, second = batch_of_two(world)
    await trio.sleep(1)
    first.cancel(Cause.CLIENT_LEFT)
    assert (len(first.children), len(second.children)) == (0, 1)
    assert text_of(await second.result()) == "q>a"
    assert callee.counters.outcomes == {Cause.DONE: 1}


@pytest.mark.parametrize("order", [1, -1])
async def test_a_batchs_child_is_cancelled_when_all_have_left(autojump_clock, world, callee, order):
    calls = batch_of_two(world)
    for call in calls[::order]:
        await trio.sleep(1)
        assert world.seen("told", "b") == []
        call.cancel(Cause.CLIENT_LEFT)
    assert world.seen("told", "b") == ["p/"]


@pytest.mark.parametrize("deadlines", [(2000, 5000), (5000, 2000), (5000, 5000)])
async def test_a_batchs_child_has_the_latest_deadline(autojump_clock, world, callee, deadlines):
    batch_of_two(world, *({"deadline_ms": deadline} for deadline in deadlines))
    await trio.sleep(100)
    assert [event.time for event in world.log if event[1:3] == ("told", "b")] == [5]


async def test_a_parent_that_is_done_is_released_after_its_child(autojump_clock, world, callee):
    world.add_model("a")
    call = world.call("a", "r", A_CALLS_B | {"a.forgets": 1})
    await call.result()
    assert trio.current_time() == 1
    await call.wait_until_released()
    assert (trio.current_time(), callee.counters.outcomes) == (10, {Cause.DONE: 1})


async def test_so_is_one_whose_response_is_held(autojump_clock, world, callee):
    world.add_model("a", instances=2, batching=Batching(preserve_ordering=True))
    world.call("a", "slow", {"a.seconds": 5})
    await world.call("a", "r", A_CALLS_B | {"a.forgets": 1}).wait_until_released()
    assert callee.counters.outcomes == {Cause.DONE: 1}


@pytest.mark.parametrize("trouble", ["fail", "crash", "shutdown", "deadline"])
async def test_a_child_that_nobody_waits_for_still_stops(autojump_clock, world, callee, trouble):
    world.add_model("a")
    parameters = {"a.forgets": 1, "a.fail": trouble == "fail", "deadline_ms": 3000}
    call = world.call("a", "r", A_CALLS_B | parameters)
    if trouble == "crash":
        await trio.sleep(0.5)
        world.instances["a", 0].terminate()
    elif trouble == "shutdown":
        await trio.sleep(2)
        world.engine.shut_down()
    await call.wait_until_released()
    assert trio.current_time() == {"crash": 0.5, "fail": 1, "shutdown": 2, "deadline": 3}[trouble]


async def test_a_stream_that_a_finished_parent_left_unread_is_cancelled(autojump_clock, world):
    world.add_model("a")
    callee = world.add_model("b", decoupled=True)
    call = world.call("a", "r", A_CALLS_B | {"a.forgets": 1, "b.count": 1000})
    await call.wait_until_released()
    assert callee.counters.outcomes == {Cause.SLOW_READER: 1}


async def test_a_stream_must_be_called_as_one(autojump_clock, world):
    world.add_model("b", decoupled=True)
    request = Request([text_tensor("x", "r")])
    with pytest.raises(InferenceError, match="decoupled"):
        world.engine.call_from_model([], "b", None, request, stream=False)


@pytest.mark.parametrize(
    ("parameters", "cycle"),
    [
        ({"a.calls": "a"}, "'a' -> 'a'"),
        ({"a.calls": "b", "b.calls": "a"}, "'a' -> 'b' -> 'a'"),
        ({"a.calls": "e"}, "'a' -> 'e' -> 'a'"),
    ],
)
@pytest.mark.parametrize("fields", [{}, {"concurrency": 4, "blocking": True}])
async def test_a_cycle_fails_at_once_and_is_named(
    autojump_clock, world, callee, parameters, cycle, fields
):
    world.add_model("a", **fields)
    world.add_ensemble("e", ("a", "x", "y"))
    with pytest.raises(InferenceError, match=f"wait for each other: {cycle}\\."):
        await world.call("a", "r", parameters).result()
    assert trio.current_time() == 0


async def test_of_two_requests_that_wait_for_each_other_one_fails(autojump_clock, world, callee):
    world.add_model("a")
    await wait_all_tasks_blocked()
    calls = world.call("a", "p", A_CALLS_B), world.call("b", "q", {"b.calls": "a"})
    [error] = [response.error for call in calls if (response := await anext(call)).error]
    assert "'a' -> 'b' -> 'a'" in error or "'b' -> 'a' -> 'b'" in error


@pytest.mark.parametrize("room", ["instances", "concurrency"])
async def test_recursion_works_while_there_is_room(autojump_clock, world, room):
    world.add_model("a", **{room: 3})
    assert text_of(await world.call("a", "r", {"a.calls": "a", "a.depth": 2}).result()) == "r>a>a>a"
    with pytest.raises(InferenceError, match="wait for each other"):
        await world.call("a", "r", {"a.calls": "a", "a.depth": 3}).result()


async def test_recursion_does_not_wait_for_its_callers_response(autojump_clock, world):
    world.add_model("a", instances=2, batching=Batching(preserve_ordering=True))
    with trio.fail_after(100):
        assert text_of(await world.call("a", "r", {"a.calls": "a"}).result()) == "r>a>a"


async def test_recursion_waits_for_an_instance_that_will_come_free(autojump_clock, world):
    world.add_model("a", instances=2)
    world.call("a", "other", {"a.seconds": 7})
    await world.call("a", "r", {"a.calls": "a"}).result()
    assert trio.current_time() == 9


@pytest.mark.parametrize("how", ["leaves", "dies"])
async def test_a_cycle_is_found_when_the_free_instance_goes(autojump_clock, world, how):
    world.add_model("a")
    await wait_all_tasks_blocked()
    index = world.join("a")
    await wait_all_tasks_blocked()
    call = world.call("a", "r", {"a.calls": "a"})
    world.call("a", "other", {"a.seconds": 7})
    await trio.sleep(1)
    worker = world.instances["a", index]
    world.leave(worker) if how == "leaves" else worker.terminate()
    with trio.fail_after(100), pytest.raises(InferenceError, match="wait for each other"):
        await call.result()


@pytest.mark.parametrize("concurrency", [1, 2])
async def test_a_cycle_is_found_when_the_last_instance_drains(
    autojump_clock, world, callee, concurrency
):
    """It takes no more work, and cannot leave before the request that waits for the call."""
    world.add_model("a", concurrency=concurrency)
    await wait_all_tasks_blocked()
    world.call("b", "other", {"b.seconds": 7})
    call = world.call("a", "r", A_CALLS_B | {"b.calls": "a"})
    await trio.sleep(3)
    world.leave(world.instances["a", 0])
    with trio.fail_after(100), pytest.raises(InferenceError, match="'a' -> 'b' -> 'a'"):
        await call.result()


async def test_a_cycle_is_found_when_a_sequence_model_drains(autojump_clock, world, callee):
    world.add_model("a", sequencing=Sequencing(slots=2))
    world.child_parameters = in_sequence(2, "S")
    await wait_all_tasks_blocked()
    world.call("b", "other", {"b.seconds": 7})
    call = world.call("a", "r", in_sequence(1, "S") | A_CALLS_B | {"b.calls": "a"})
    await trio.sleep(3)
    world.leave(world.instances["a", 0])
    with trio.fail_after(100), pytest.raises(InferenceError, match="'a' -> 'b' -> 'a'"):
        await call.result()


async def test_a_call_waits_for_the_successor_of_a_draining_instance(autojump_clock, world, callee):
    world.add_model("a")
    world.add_model("c")
    await wait_all_tasks_blocked()
    first = world.call("a", "p", A_CALLS_B | {"b.seconds": 7})
    await trio.sleep(3)
    world.leave(world.instances["a", 0])
    with trio.fail_after(100):
        assert text_of(await world.call("c", "q", {"c.calls": "a"}).result()) == "q>a>c"
        assert text_of(await first.result()) == "p>b>a"


async def test_recursion_does_not_wait_for_its_own_token(autojump_clock, world):
    world.add_model("a", instances=2)
    world.add_ensemble("e", ("a", "x", "y"), limit=1)
    with trio.fail_after(100):
        assert text_of(await world.call("e", "r", {"a.calls": "e"}).result()) == "r>a>a"


async def test_an_ensembles_limit_holds_for_a_models_calls(autojump_clock, world):
    world.add_model("a", concurrency=4)
    world.add_model("b", 10, concurrency=4)
    world.add_ensemble("e", ("b", "x", "y"), limit=1)
    for name in "pqr":
        world.call("a", name, {"a.calls": "e"})
    await trio.sleep(100)
    assert [event.time for event in world.log if event[1:3] == ("start", "b")] == [0, 10, 20]


@pytest.mark.parametrize("name", ["s", "e"])
async def test_a_call_in_its_callers_own_sequence_fails(autojump_clock, world, name):
    world.add_model("s", instances=2, sequencing=Sequencing())
    world.add_ensemble("e", ("s", "x", "y"))
    with trio.fail_after(100), pytest.raises(InferenceError, match=f"each other: '{name}' -> 's'"):
        await world.call(name, "r", in_sequence(1, "S") | {"s.calls": name}).result()


async def test_endless_recursion_is_refused(autojump_clock, world):
    world.add_model("a", 0, concurrency=MAX_DEPTH + 2)
    await world.call("a", "r", {"a.calls": "a", "a.depth": MAX_DEPTH}).result()
    with pytest.raises(InferenceError, match=f"nested more than {MAX_DEPTH} deep"):
        await world.call("a", "r", {"a.calls": "a", "a.depth": 1000}).result()


@pytest.mark.parametrize("fields", [{}, {"max_batch_size": 4, "batching": Batching()}])
async def test_a_reader_may_call_the_model_that_streams_to_it(autojump_clock, world, fields):
    world.add_model("b", 0, decoupled=True, blocking=True)
    world.add_model("a", 0, **fields)
    world.add_ensemble("e", ("b", "x", "t"), ("a", "t", "y"), limit=2)
    world.child_parameters = {"b.count": 1}
    with trio.fail_after(100):
        call = world.call("e", "r", A_CALLS_B | {"b.count": 9})
        texts = [text_of(response) async for response in call if response.outputs]
    assert texts == [f"r>b{number}>b0>a" for number in range(9)]


@pytest.mark.parametrize("left_at", [0.5, 1.5], ids=["before", "during"])
@pytest.mark.parametrize("how", ["cancel", "deadline"])
@pytest.mark.parametrize("callee", ["undo", "e"])
async def test_a_cleanup_call_outlives_its_requests_cancel(
    autojump_clock, world, callee, how, left_at
):
    world.add_model("m")
    world.add_model("undo", 2)
    world.add_ensemble("e", ("undo", "x", "y"))
    deadline = {"deadline_ms": 1000 * left_at} if how == "deadline" else {}
    with world.call("m", "r", {"m.cleans": callee} | deadline) as call:
        await trio.sleep(left_at + 0.1 * bool(deadline))
    await call.wait_until_released()
    assert (call.cancelled_at, world.cleanups) == (left_at, [None])
    assert trio.current_time() == min(left_at, 1) + 2


async def test_a_shutdown_cancels_a_cleanup_call(autojump_clock, world):
    world.add_model("m")
    world.add_model("undo", 50)
    with world.call("m", "r", {"m.cleans": "undo"}) as call:
        await trio.sleep(0.5)
    await trio.sleep(1)
    world.engine.shut_down()
    await call.wait_until_released()
    assert (world.times("told"), trio.current_time()) == ([0.5, 1.5], 1.5)
