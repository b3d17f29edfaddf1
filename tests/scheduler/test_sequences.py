from dataclasses import replace

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.spec import Batching, Sequencing
from tercet.scheduler.statistics import Cause
from tests.support.sim import STATES, in_sequence, text_of


def add(world, *, instances=1, max_batch_size=0, concurrency=1, **rules):
    """The model `s`, and the ensemble `e`, which goes through `a` first."""
    fields = {"instances": instances, "max_batch_size": max_batch_size, "concurrency": concurrency}
    sequencing = Sequencing(**{"idle": 50} | rules)
    model = world.add_model("s", sequencing=sequencing, decoupled=sequencing.iterative, **fields)
    world.add_model("a", 0, concurrency=8)
    world.add_ensemble("e", ("a", "x", "t"), ("s", "t", "y"))
    return model


def send(world, name, sequence, flags="", via="s", **options):
    parameters = {key.replace("_", ".", 1): value for key, value in options.items()}
    return world.call(via, name, in_sequence(sequence, flags) | parameters)


async def state(call):
    return text_of(await call.result()).replace(">a", "").removesuffix(">s")


def batches(world):
    return ["".join(ids) for model, ids in world.batches if model == "s"]


either_way = pytest.mark.parametrize("via", ["s", "e"])
either_state = pytest.mark.parametrize("states", [{}, STATES], ids=["own", "implicit"])


@either_way
@either_state
@pytest.mark.parametrize("batching", [None, Batching()], ids=["direct", "oldest"])
async def test_sequences_keep_their_order_and_state(autojump_clock, world, via, states, batching):
    add(world, instances=2, slots=2, max_batch_size=2, states=states, batching=batching)
    last = {}
    for name, flags, wait in [("p", "S", 3), ("q", "", 0), ("r", "E", 1)]:
        for sequence in (1, 2, "one", "two", 5):
            last[sequence] = send(world, f"{name}{sequence}", sequence, flags, via, a_seconds=wait)
    for sequence, call in last.items():
        assert await state(call) == f"p{sequence}+q{sequence}+r{sequence}"


async def test_implicit_state_is_not_shown_and_a_start_resets_it(autojump_clock, world):
    add(world, states=STATES)
    response = await send(world, "p", 1, "S").result()
    assert [tensor.name for tensor in response.outputs] == ["y"]
    send(world, "q", 1, "S")
    assert await state(send(world, "r", 1)) == "q+r"


async def test_a_sequence_owns_its_row(autojump_clock, world):
    add(world, slots=3, max_batch_size=3)
    for name, sequence, flags in [("a", 1, "SE"), ("b", 2, "S"), ("c", 2, ""), ("d", 3, "S")]:
        send(world, name, sequence, flags)
    send(world, "e", 4, "S")
    await trio.sleep(3.5)
    works = world.instances["s", 0].works.values()
    assert [(work.request.id, work.slot) for work in works] == [("e", 0), ("c", 1)]
    assert batches(world) == ["abd", "ec"]


@pytest.mark.parametrize(("count", "at"), [(1, 10), (2, 0)])
async def test_rows_wait_until_enough_are_filled(autojump_clock, world, count, at):
    add(world, slots=4, max_batch_size=4, delay=10, utilization=0.5)
    for sequence in range(count):
        send(world, "r", sequence + 1, "SE")
    await trio.sleep(20)
    assert world.times("submit") == [at] * count


async def test_oldest_takes_one_request_of_each_sequence(autojump_clock, world):
    add(world, slots=3, max_batch_size=2, batching=Batching())
    for name, sequence in zip("abcde", (1, 1, 2, 3, 1), strict=True):
        send(world, name, sequence, "S" * (name in "acd"))
    await trio.sleep(20)
    assert batches(world) == ["ac", "bd", "e"]


async def test_the_backlog_is_served_in_order_as_slots_come_free(autojump_clock, world):
    add(world)
    for name, sequence, flags in [("a", 1, "S"), ("b", 2, "S"), ("c", 3, "SE"), ("d", 2, "E")]:
        send(world, name, sequence, flags)
    await trio.sleep(20)
    assert batches(world) == ["a"]
    send(world, "e", 1, "E")
    await trio.sleep(20)
    assert batches(world) == list("aebdc")


async def test_a_timeout_bounds_the_wait_in_the_backlog(autojump_clock, world):
    add(world)
    send(world, "a", 1, "S")
    calls = send(world, "b", 2, "S", timeout=5_000_000), send(world, "c", 2)
    for call in calls:
        with pytest.raises(InferenceError, match="timeout of the corresponding sequence"):
            await call.result()
    assert trio.current_time() == 5


async def test_an_idle_sequence_ends_and_its_model_is_told(autojump_clock, world):
    add(world)
    await send(world, "a", 1, "S").result()
    await trio.sleep(49)
    await send(world, "b", 1, s_seconds=70).result()  # Running is not idle.
    assert await state(send(world, "c", 2, "SE")) == "c"
    assert (world.times("timeout"), world.seen("timeout")) == ([170], [1])
    with pytest.raises(InferenceError, match=r"START flag.*idle for longer"):
        await send(world, "d", 1).result()


@pytest.mark.parametrize(
    ("parameters", "problem"),
    [
        ({}, "non-zero or non-empty correlation ID"),
        (in_sequence(1), "must specify the START flag"),
        (in_sequence(-1, "S"), "must be an integer from 1"),
        (in_sequence(1.0, "S"), "must be an integer from 1"),
        (in_sequence("x" * 129, "S"), "at most 128 bytes"),
        (in_sequence(1) | {"sequence_start": 1}, "must be true or false"),
    ],
)
@either_way
async def test_bad_flags_are_refused(autojump_clock, world, via, parameters, problem):
    add(world)
    with pytest.raises(InferenceError, match=problem):
        await world.call(via, "r", parameters).result()


@either_way
@pytest.mark.parametrize("which", [0, 1, 2])
async def test_a_cancel_ends_the_sequence_there_and_frees_its_slot(
    autojump_clock, world, via, which
):
    add(world)
    calls = [send(world, name, 1, "S" * (name == "a"), via) for name in "abcd"]
    other = send(world, "z", 2, "SE")
    await trio.sleep(1.5 if via == "e" else 0.5)  # By then `a` is running.
    calls[which].cancel(Cause.CLIENT_LEFT)
    await trio.sleep(5)
    assert [call.cause is Cause.DONE for call in calls] == [n < which for n in range(4)]
    assert (other.cause, world.seen("cancelled", "s")) == (Cause.DONE, [1])
    with pytest.raises(InferenceError, match=r"START flag.*was cancelled"):
        await send(world, "e", 1, "", via).result()


async def test_a_cancel_ends_a_sequence_that_has_not_reached_its_model(autojump_clock, world):
    add(world)
    first = send(world, "p", 1, "S", "e", a_seconds=5)
    with send(world, "q", 1, "", "e"):
        await trio.sleep(1)
    with pytest.raises(InferenceError, match="was cancelled"):
        await send(world, "r", 1, "", "e").result()
    assert await state(first) == "p"


async def test_a_new_sequence_with_the_same_id_keeps_its_state(autojump_clock, world):
    add(world, slots=2, concurrency=2)
    with send(world, "p", 1, "S", s_deaf=1, s_seconds=9):
        await trio.sleep(1)
    await send(world, "q", 1, "S").result()
    await trio.sleep(20)
    assert await state(send(world, "r", 1)) == "q+r"


@either_way
@either_state
@pytest.mark.parametrize("at", [1.5, 10], ids=["running", "idle"])
async def test_the_death_of_its_instance_is_reported(autojump_clock, world, via, states, at):
    add(world, states=states)
    calls = [send(world, name, 1, "S" * (name == "a"), via) for name in "abc"]
    await trio.sleep(at)
    world.instances["s", 0].terminate()
    await trio.sleep(1)
    for call in [*calls[1:] * (at < 3), send(world, "d", 1, "", via)]:
        response = await anext(call)
        assert (response.code, "died" in response.error) == (Code.UNAVAILABLE, True)
    assert await state(send(world, "e", 1, "SE", via)) == "e"


async def test_a_sequence_that_no_model_has_seen_moves_on(autojump_clock, world):
    add(world)
    await wait_all_tasks_blocked()
    world.instances["s", 0].terminate()
    send(world, "p", 1, "S")
    assert await state(send(world, "q", 1, "E")) == "p+q"
    assert world.seen("submit") == ["p", "p", "q"]


async def test_a_sequence_that_was_sent_across_a_partition_does_not_start_again(
    autojump_clock, world
):
    add(world)
    await wait_all_tasks_blocked()
    world.partition(world.instances["s", 0], 5)
    assert (await anext(send(world, "p", 1, "S"))).code is Code.UNAVAILABLE
    assert world.seen("submit") == ["p"]


@pytest.mark.parametrize("inner", ["s", "e"])
@pytest.mark.parametrize("busy", [0, 5], ids=["running", "queued"])
async def test_another_steps_error_does_not_end_the_sequence(autojump_clock, world, inner, busy):
    add(world, slots=2)
    world.add_model("b", 0.5)
    world.add_ensemble("f", (inner, "x", "y"), ("b", "x", "w"), outputs=("y", "w"))
    await send(world, "p", 1, "S", "f").result()
    send(world, "z", 2, "SE", s_seconds=busy)
    failed_by = trio.current_time() + 0.5
    with pytest.raises(InferenceError, match="b failed"):
        await (failed := send(world, "q", 1, "", "f", b_fail=1)).result()
    failed.cancel(Cause.STREAM_FAILED)  # As the gRPC front end does once it has sent the error.
    assert trio.current_time() == failed_by
    response = await send(world, "r", 1, "E", "f").result()
    assert text_of(response).replace(">a", "") == "p+q+r>s"
    assert world.seen("told") == []


async def test_a_step_that_outlives_its_failed_request_keeps_its_deadline(autojump_clock, world):
    add(world)
    world.add_model("b", 0.5)
    world.add_ensemble("f", ("s", "x", "y"), ("b", "x", "w"), outputs=("y", "w"))
    world.call("f", "p", in_sequence(1, "S") | {"b.fail": 1, "s.seconds": 9, "deadline_ms": 2000})
    await trio.sleep(10)
    assert world.times("told") == [2]


async def test_a_stream_that_outlives_its_failed_request_needs_no_reader(autojump_clock, world):
    world.add_model("s", 0.1, sequencing=Sequencing(idle=50), decoupled=True, blocking=True)
    world.add_model("b", 0.5)
    world.add_ensemble("f", ("s", "x", "y"), ("b", "x", "w"), outputs=("y", "w"))
    call = world.call("f", "p", in_sequence(1, "S") | {"b.fail": 1, "s.count": 99})
    await call.wait_until_released()
    assert (len(world.seen("sent")), world.seen("told")) == (99, [])


@pytest.mark.parametrize(("ordered", "order"), [(False, "qp"), (True, "pq")])
async def test_the_oldest_strategy_preserves_ordering(autojump_clock, world, ordered, order):
    add(world, slots=2, concurrency=2, batching=Batching(preserve_ordering=ordered))
    await wait_all_tasks_blocked()
    calls = {"p": send(world, "p", 1, "S", s_seconds=5), "q": send(world, "q", 2, "S")}
    await trio.sleep(2)
    first = "".join(name for name, call in calls.items() if call.cause)
    await trio.sleep(5)
    assert first + "".join(name for name in calls if name not in first) == order
    assert await state(send(world, "r", 2, "E")) == "q+r"


async def test_a_request_that_died_holds_up_no_later_response(autojump_clock, world):
    add(world, batching=Batching(preserve_ordering=True))
    send(world, "p", 1, "S", s_seconds=5)
    await trio.sleep(1)
    world.instances["s", 0].terminate()
    with trio.fail_after(5):
        assert await state(send(world, "q", 2, "SE")) == "q"


async def test_a_draining_instance_finishes_its_sequences_and_takes_no_more(autojump_clock, world):
    add(world, slots=2)
    await send(world, "p", 1, "S").result()
    drained = world.instances["s", 0].instance_state.drain()
    waiting = send(world, "z", 2, "SE")
    await trio.sleep(10)
    assert not drained.is_set()
    assert await state(send(world, "q", 1, "E")) == "p+q"
    await drained.wait()
    assert waiting.cause is None
    world.join("s")
    await waiting.result()


async def test_a_backlog_in_an_ensemble_does_not_starve_the_sequences_that_run(
    autojump_clock, world
):
    add(world)

    async def client(sequence):
        await send(world, "p", sequence, "S", "e").result()
        assert await state(send(world, "q", sequence, "E", "e")) == "p+q"

    async with trio.open_nursery() as nursery:
        for sequence in range(1, 61):
            nursery.start_soon(client, sequence)
    assert trio.current_time() == 120


@either_way
async def test_a_sequence_finishes_on_the_version_that_began_it(autojump_clock, world, via):
    old = add(world)
    send(world, "p", 1, "S", via, a_seconds=5)
    world.reload("s")
    assert await state(send(world, "q", 1, "", via)) == "p+q"
    world.reload("s")
    assert await state(send(world, "z", 2, "SE", via)) == "z"
    assert not old.closed.is_set()
    assert await state(send(world, "r", 1, "E", via)) == "p+q+r"
    await wait_all_tasks_blocked()
    assert old.closed.is_set()


async def test_a_restart_after_a_reload_ends_the_old_sequence(autojump_clock, world):
    add(world)
    await send(world, "p", 1, "S").result()
    world.reload("s")
    await send(world, "q", 1, "SE").result()
    with pytest.raises(InferenceError, match="START flag"):
        await send(world, "r", 1).result()


async def test_another_version_does_not_reach_a_reloaded_ones_sequence(autojump_clock, world):
    add(world)
    await send(world, "p", 1, "S").result()
    world.reload("s")
    world.engine.add_model(replace(world.specs["s"], version=2))
    with pytest.raises(InferenceError, match="START flag"):
        await send(world, "q", 1).result()


async def test_an_unload_ends_sequences_after_the_requests_that_they_have(autojump_clock, world):
    model = add(world)
    send(world, "p", 1, "S")
    last = send(world, "q", 1)
    world.engine.retire(world.engine.model("e"))
    world.engine.retire(model)
    await model.closed.wait()
    assert (await state(last), world.times("unloaded")) == ("p+q", [2])


async def test_an_unload_ends_the_sequences_of_an_older_load_too(autojump_clock, world):
    old = add(world)
    await send(world, "p", 1, "S").result()
    world.reload("s")
    await trio.sleep(1)
    world.engine.retire(world.engine.model("e"))
    world.engine.retire(world.engine.model("s"))
    await old.closed.wait()
    assert world.times("unloaded") == [2]


def iterate(world, name, count):
    return world.call("s", name, {"s.count": count})


async def test_iterative_requests_join_a_running_batch(autojump_clock, world):
    add(world, iterative=True, slots=2, max_batch_size=2, batching=Batching())
    long = iterate(world, "p", 4)
    await trio.sleep(0.5)
    iterate(world, "q", 2)
    assert [text_of(response) async for response in long] == ["p0", "p1", "p2", "p3"]
    assert ["".join(sorted(ids)) for ids in batches(world)] == ["p", "pq", "pq", "p"]


async def test_an_iterative_request_waits_for_its_reader_and_others_do_not(autojump_clock, world):
    add(world, iterative=True, slots=2, max_batch_size=2)
    unread = iterate(world, "p", 20)
    await trio.sleep(18)
    assert len(batches(world)) == 16
    assert len([response async for response in iterate(world, "q", 2)]) == 2
    assert len([response async for response in unread]) == 20


@pytest.mark.parametrize("at", [0.5, 1.5, 2.5, 4.5])
@pytest.mark.parametrize("how", ["cancel", "crash"])
async def test_an_iterative_request_can_end_at_any_point(autojump_clock, world, at, how):
    add(world, iterative=True, slots=3, max_batch_size=2, batching=Batching())
    call, *_ = [iterate(world, name, 9) for name in "pqr"]
    await trio.sleep(at)
    call.cancel(Cause.CLIENT_LEFT) if how == "cancel" else world.instances["s", 0].terminate()
    await call.wait_until_released()
    assert max(e.time for e in world.log if e.kind == "start" and e.request == "p") < at
    assert call.cause is (Cause.CLIENT_LEFT if how == "cancel" else Cause.ERROR)
    await trio.sleep(100)
    assert world.instances["s", 0].memory == {}
