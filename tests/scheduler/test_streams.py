import pytest
import trio

from tercet.scheduler.graph import GraphError
from tercet.scheduler.statistics import Cause
from tercet.scheduler.window import WINDOW
from tests.support.sim import open_world, text_of

MIB = 1 << 20


async def texts(call):
    with call:
        return [r.error or text_of(r) async for r in call if not r.empty]


@pytest.fixture
def producer(world):
    """Like a Triton model that calls `send` from `execute`."""
    return world.add_model("p", 0, decoupled=True, blocking=True)


@pytest.mark.parametrize(("size", "ahead"), [(0, WINDOW), (MIB, 4), (20 * MIB, 1)])
async def test_the_window_counts_responses_and_bytes(autojump_clock, world, producer, size, ahead):
    with world.call("p", "r", {"p.count": 100, "p.size": size}) as call:
        for read in range(3):
            await trio.sleep(1)
            assert len(world.seen("sent")) == ahead + read
            await anext(call)


@pytest.mark.parametrize("model", ["p", "e"])
async def test_a_stalled_stream_runs_ahead_while_others_wait(
    autojump_clock, world, producer, model
):
    world.add_model("c", 0)
    world.add_ensemble("e", ("p", "x", "t"), ("c", "t", "y"), limit=1)
    stalled = world.call(model, "stalled", {"p.count": 100})
    await trio.sleep(5)
    assert len(world.seen("sent")) <= WINDOW
    assert len(await texts(world.call(model, "r"))) == 3
    assert trio.current_time() < 5.1
    assert len(await texts(stalled)) == 100


async def test_all_spills_together_are_bounded(autojump_clock):
    async with open_world({"spill_bytes": 64 * MIB}) as world:
        world.add_model("p", 0, decoupled=True, blocking=True)
        calls = [world.call("p", "r", {"p.count": 20, "p.size": MIB}) for _ in range(10)]
        await trio.sleep(5)
        assert 40 <= sum(call.responses.size for call in calls) / MIB <= 64 + 4


async def test_a_stream_too_long_to_spill_delays_others_only_until_the_limit(
    autojump_clock, world, producer
):
    stalled = world.call("p", "stalled", {"p.count": 100, "p.size": MIB})
    assert await texts(world.call("p", "r")) == ["r>p0", "r>p1", "r>p2"]
    assert 30 <= trio.current_time() < 30.1
    assert stalled.cause is Cause.SLOW_READER
    assert await texts(stalled) == ["Request was cancelled: slow reader (model 'p')"]


async def test_a_reader_that_is_slow_but_moving_is_kept(autojump_clock, world, producer):
    with world.call("p", "r", {"p.count": 21}) as call:  # More than its window holds.
        async for _ in call:
            await trio.sleep(29)
    assert call.cause is Cause.DONE


@pytest.mark.parametrize("pause", [0, 5])
async def test_with_a_limit_of_four_the_producer_is_at_most_twelve_ahead(
    autojump_clock, world, producer, pause
):
    world.add_model("c", 0.2)
    world.add_ensemble("e", ("p", "x", "t"), ("c", "t", "y"), limit=4)
    with world.call("e", "r", {"p.count": 60}) as call:
        for number in range(60):
            await trio.sleep(pause)
            # One more is made and waits in `send`, and the last one read may not be written yet.
            assert (len(world.seen("sent")) + 1) - (number - 1) <= 12
            assert text_of(await anext(call)) == f"r>p{number}>c"


async def test_a_stalled_client_holds_no_token_of_an_ordinary_step(autojump_clock, world):
    world.add_model("p", 0, decoupled=True, concurrency=2)
    world.add_model("c", 0.1)
    world.add_ensemble("e", ("p", "x", "t"), ("c", "t", "y"), limit=2)
    with world.call("e", "stalled", {"p.count": 100}):
        await trio.sleep(5)
        assert len(await texts(world.call("e", "r"))) == 3
        assert trio.current_time() < 6


async def test_order_is_kept_through_a_step_with_many_instances(autojump_clock, world, producer):
    world.add_model("c", 1, instances=4)
    world.add_ensemble("e", ("p", "x", "t"), ("c", "t", "y"))
    assert await texts(world.call("e", "r", {"p.count": 8})) == [f"r>p{n}>c" for n in range(8)]
    assert trio.current_time() == 2


@pytest.mark.parametrize("count", [3, 10**9])
async def test_unequal_streams_are_paired_and_then_fail(autojump_clock, world, producer, count):
    world.add_model("q", 1, decoupled=True)
    world.add_model("j")
    world.add_ensemble("e", ("p", "x", "t"), ("q", "x", "u"), ("j", ("t", "u"), "y"), limit=1)
    call = world.call("e", "r", {"p.count": count, "p.seconds": 0.1, "q.count": 2})
    *paired, error = await texts(call)
    assert paired == ["r>p0&r>q0>j", "r>p1&r>q1>j"]
    assert "step 'q' ended after 2 responses, and step 'p' gave more" in error


async def flags(call):
    return [(bool(response.outputs), response.final) async for response in call]


@pytest.mark.parametrize("limit", [0, 1, 4])
@pytest.mark.parametrize("model", ["e", "outer", "after"])
async def test_the_last_response_is_final(autojump_clock, world, producer, model, limit):
    world.add_model("c", 0.1)
    world.add_ensemble("e", ("p", "x", "t"), ("c", "t", "y"), limit=limit)
    world.add_ensemble("outer", ("e", "x", "y"), limit=limit)
    world.add_ensemble("inner", ("p", "x", "y"), limit=limit)
    world.add_ensemble("after", ("inner", "x", "t"), ("c", ("t", "x"), "y"), limit=limit)
    assert await flags(world.call(model, "r")) == [(True, False), (True, False), (True, True)]


async def test_no_response_waits_to_learn_whether_it_is_the_last(autojump_clock, world):
    world.add_model("p", 1, decoupled=True)
    world.add_model("c", 0.1)
    world.add_model("audit", 5)
    world.add_ensemble("e", ("p", "x", "t"), ("c", "t", "y"), ("audit", "x", "unread"))
    seen = [(trio.current_time(), response.final) async for response in world.call("e", "r")]
    assert seen == [(1.1, False), (2.1, False), (3.1, False), (5, True)]


async def test_an_empty_stream_ends_the_ensemble(autojump_clock, world, producer):
    world.add_model("c")
    world.add_ensemble("e", ("p", "x", "t"), ("c", "t", "y"))
    assert await texts(world.call("e", "r", {"p.count": 0})) == []


@pytest.mark.parametrize("limit", [0, 1])
async def test_a_blocking_model_can_feed_itself(autojump_clock, world, producer, limit):
    world.add_ensemble("e", ("p", "x", "t"), ("p", "t", "y"), limit=limit)
    found = await texts(world.call("e", "r", {"p.count": 25}))
    assert found == [f"r>p{i}>p{j}" for i in range(25) for j in range(25)]


async def test_a_cycle_too_large_to_buffer_fails_at_once_and_is_named(
    autojump_clock, world, producer
):
    world.add_ensemble("e", ("p", "x", "t"), ("p", "t", "y"))
    [error] = await texts(world.call("e", "r", {"p.count": 100, "p.size": MIB}))
    assert "streams wait for each other: 'p' -> 'p'" in error
    assert trio.current_time() < 0.2


async def test_a_cycle_through_two_requests_is_broken(autojump_clock, world, producer):
    world.add_model("q", 0, decoupled=True, blocking=True)
    world.add_ensemble("pq", ("p", "x", "t"), ("q", "t", "y"), limit=1)
    world.add_ensemble("qp", ("q", "x", "t"), ("p", "t", "y"), limit=1)
    counts = {}

    async def read(name):
        counts[name] = len(await texts(world.call(name, "r", {"p.count": 10, "q.count": 10})))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(read, "pq")
        nursery.start_soon(read, "qp")
    assert counts == {"pq": 100, "qp": 100}


async def test_a_cycle_through_a_request_whose_stream_has_ended(autojump_clock, world, producer):
    world.add_ensemble("inner", ("p", "x", "y"), limit=1)
    world.add_ensemble("outer", ("p", "x", "t"), ("inner", "t", "y"))
    counts = {}

    async def read(count):
        parameters = {"p.count": count, "p.seconds": 0.001}
        counts[count] = len(await texts(world.call("outer", "r", parameters)))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(read, 2)
        await trio.sleep(0.0005)
        nursery.start_soon(read, 40)
    assert counts == {2: 4, 40: 1600}


@pytest.mark.parametrize("count", [0, 1, 40])
@pytest.mark.parametrize(("single", "text"), [("x", "r"), ("u", "r>a")])
async def test_a_single_response_joins_each_of_a_stream(
    autojump_clock, world, producer, single, text, count
):
    world.add_model("a")
    world.add_model("j")
    world.add_ensemble("e", ("p", "x", "t"), ("a", "x", "u"), ("j", ("t", single), "y"))
    found = await texts(world.call("e", "r", {"p.count": count}))
    assert found == [f"r>p{number}&{text}>j" for number in range(count)]


async def test_a_single_output_comes_with_each_response(autojump_clock, world, producer):
    world.add_model("a")
    world.add_ensemble("e", ("p", "x", "y"), ("a", "x", "w"), outputs=("y", "w"))
    found = [[bytes(t.data) for t in r.outputs] async for r in world.call("e", "r") if r.outputs]
    assert found == [[b"r>p%d" % number, b"r>a"] for number in range(3)]


async def test_a_skipped_stream_is_missing_from_each_response(autojump_clock, world, producer):
    world.add_model("a")
    world.add_model("q", 0, decoupled=True)
    steps = ("p", "x", "y"), ("a", "x", "t"), ("q", "t", "w")
    world.add_ensemble("e", *steps, outputs=("y", "w"))
    found = [r.parameters async for r in world.call("e", "r", {"a.omit": 1}) if r.outputs]
    why = """{"w":"step 'a' left out 't', so step 'q' was skipped"}"""
    assert found == [{"missing_outputs": why}] * 3


async def test_one_stream_cannot_be_joined_at_two_rates(autojump_clock, world, producer):
    world.add_model("j")
    with pytest.raises(GraphError, match="originated from different decoupled models"):
        world.add_ensemble("e", ("p", "x", "t"), ("p", "t", "u"), ("j", ("t", "u"), "y"))
