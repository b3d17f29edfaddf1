"""Each kind of call runs in its own scope. Cancelling that, or one above it, cancels the call."""

import pytest
import trio

from tercet.scheduler.spec import Batching, Sequencing
from tercet.scheduler.statistics import Cause
from tercet.server.lab.trace.invariants import Checker
from tests.support.sim import in_sequence, open_world

# Each kind's model and parameters. In each, some model is running `r` from 0 s to 10 s.
KINDS = {
    "plain": ("m", {}),
    "batched": ("batched", {}),
    "stream": ("stream", {}),
    "sequence": ("sequence", in_sequence(1, "S")),
    "chain": ("chain", {}),
    "branches": ("branches", {}),
    "nested": ("nested", {}),
    "streamed step": ("pipeline", {}),
    "sequence step": ("stateful", in_sequence(1, "S")),
    "child call": ("quick", {"quick.calls": "m"}),
}
every_kind = pytest.mark.parametrize("kind", KINDS)
either_task = pytest.mark.parametrize("inline", [False, True], ids=["own task", "caller's task"])


def add_models(world):
    world.add_model("m", 10, instances=2)
    world.add_model("quick", 0)
    world.add_model("batched", 10, max_batch_size=2, batching=Batching())
    world.add_model("stream", 10, decoupled=True)
    world.add_model("producer", 0, decoupled=True)
    world.add_model("sequence", 10, sequencing=Sequencing())
    world.add_ensemble("chain", ("quick", "x", "t"), ("m", "t", "y"))
    world.add_ensemble("branches", ("m", "x", "y"), ("m", "x", "w"), outputs=("y", "w"))
    world.add_ensemble("nested", ("chain", "x", "y"))
    world.add_ensemble("pipeline", ("producer", "x", "t"), ("m", "t", "y"))
    world.add_ensemble("stateful", ("sequence", "x", "y"))


@pytest.fixture
async def checked():
    """A world whose event log must keep every invariant."""
    checker, violations = Checker(), []
    async with open_world(record=lambda event: violations.extend(checker.feed(event))) as world:
        add_models(world)
        yield world
        await world.assert_clean()
    assert violations + checker.finish() == []


def start(world, kind, inline, **parameters):
    model, given = KINDS[kind]
    return world.call(model, "r", given | parameters, in_callers_task=inline)


async def assert_stopped_at(world, call, time, cause):
    await call.wait_until_released()
    assert (call.cause, call.cancelled_at, trio.current_time()) == (cause, time, time)
    assert set(world.times("told")) == {time}


@every_kind
@either_task
async def test_cancelling_a_calls_own_scope(autojump_clock, checked, kind, inline):
    call = start(checked, kind, inline)
    call.scope.deadline = 1
    assert "cancelled" in (await anext(call)).error
    await assert_stopped_at(checked, call, 1, Cause.CLIENT_LEFT)


@every_kind
@either_task
async def test_cancelling_a_scope_around_the_caller(autojump_clock, checked, kind, inline):
    with trio.move_on_after(1), start(checked, kind, inline) as call:
        await anext(call)
    await assert_stopped_at(checked, call, 1, Cause.CLIENT_LEFT)


@every_kind
@either_task
async def test_a_deadline_cancels_the_scope(autojump_clock, checked, kind, inline):
    call = start(checked, kind, inline, deadline_ms=1000)
    assert "Deadline" in (await anext(call)).error
    await assert_stopped_at(checked, call, 1, Cause.DEADLINE)


@pytest.mark.parametrize("kind", ["chain", "branches", "nested", "streamed step", "sequence step"])
async def test_cancelling_a_steps_scope_cancels_its_request(autojump_clock, checked, kind):
    call = start(checked, kind, False)
    await trio.sleep(1)
    [*call.tree()][-1].scope.cancel()
    await assert_stopped_at(checked, call, 1, Cause.CLIENT_LEFT)


async def test_cancelling_a_child_calls_scope_cancels_only_that(autojump_clock, checked):
    call = start(checked, "child call", False)
    await trio.sleep(1)
    [child] = call.children
    child.scope.cancel()
    await assert_stopped_at(checked, child, 1, Cause.CLIENT_LEFT)
    assert "cancelled" in (await anext(call)).error
    assert call.cause is Cause.ERROR


@every_kind
async def test_cancelling_a_scope_above_the_engine(autojump_clock, kind):
    with trio.move_on_after(1):
        async with open_world() as world:
            add_models(world)
            call = start(world, kind, False)
            # The instances outlast the engine's cancel, so that their death is not the cause.
            world._nursery.cancel_scope.shield = True
            await call.wait_for_change()
            while call.cause is None:
                await call.wait_for_change()
    assert (call.cause, call.cancelled_at) == (Cause.SHUTDOWN, 1)


@pytest.mark.parametrize("kind", ["plain", "chain", "nested"])
async def test_a_caller_does_not_wait_for_work_that_is_stopping(autojump_clock, checked, kind):
    with trio.move_on_after(1):
        await (call := start(checked, kind, True, **{"m.deaf": 1})).result()
    assert (trio.current_time(), call.cause) == (1, Cause.CLIENT_LEFT)
    await call.wait_until_released()
    assert trio.current_time() == 10


@pytest.mark.parametrize("kind", ["plain", "chain", "nested"])
async def test_a_call_in_its_callers_task_starts_no_other(autojump_clock, checked, kind):
    spawned = []

    class Spawns(trio.abc.Instrument):
        def task_spawned(self, task):
            spawned.append(task.name)

    await trio.testing.wait_all_tasks_blocked()
    trio.lowlevel.add_instrument(Spawns())
    await start(checked, kind, True).result()
    assert spawned == []


async def test_the_engine_waits_for_a_caller_outside_its_block(autojump_clock):
    async with trio.open_nursery() as outside:
        async with open_world() as world:
            add_models(world)
            call = start(world, "chain", True)
            outside.start_soon(call.__anext__)
            await trio.sleep(1)
            world.engine.shut_down()
        assert (call.cause, world.engine.statistics().live) == (Cause.SHUTDOWN, 0)
