"""A model that is replaced or unloaded stays for as long as a request may need it."""

import pytest
import trio

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Request
from tercet.scheduler.spec import Batching
from tercet.scheduler.statistics import Cause
from tests.support.sim import text_of, text_tensor


async def closes_at(model):
    await model.closed.wait()
    return trio.current_time()


async def test_the_old_version_serves_its_line_and_the_new_one_the_rest(autojump_clock, world):
    old = world.add_model("m", 5)
    for name in "pq":
        world.call("m", name)
    world.reload("m")
    await world.engine.infer(old, Request([text_tensor("x", "was being read")])).result()
    assert trio.current_time() == 5
    assert await closes_at(old) == 10
    [counted] = world.engine.statistics().models
    assert counted.counters.outcomes == {Cause.DONE: 3}


async def test_a_step_stays_for_the_requests_in_its_old_ensemble(autojump_clock, world):
    world.add_model("a", 5)
    old = world.add_model("b")
    world.add_ensemble("e", ("a", "x", "t"), ("b", "t", "y"))
    call = world.call("e", "r")
    world.reload("b")
    assert await closes_at(old) == 6
    assert text_of(await call.result()) == "r>a>b"


async def test_an_unloaded_model_stays_for_the_parents_that_came_before(autojump_clock, world):
    world.add_model("a", 5, calls_models=True)
    callee = world.add_model("b")
    world.call("a", "first")
    before = world.call("a", "before", {"a.calls": "b"})
    world.engine.retire(callee)
    after = world.call("a", "after", {"a.calls": "b"})
    with pytest.raises(InferenceError, match="has no available versions"):
        world.call("b", "outsider")
    assert await closes_at(callee) == 11
    assert text_of(await before.result()) == "before>b>a"
    with pytest.raises(InferenceError, match="has no available versions"):
        await after.result()


async def test_one_earlier_request_in_the_batch_is_enough(autojump_clock, world):
    world.add_model("a", calls_models=True, max_batch_size=2, batching=Batching(delay=1))
    callee = world.add_model("b")
    before = world.call("a", "p", {"a.calls": "b", "deadline_ms": 9000})
    world.engine.retire(callee)
    world.call("a", "q")
    assert text_of(await before.result()) == "p>b>a"


async def test_it_does_not_wait_for_models_that_call_none(autojump_clock, world):
    world.add_model("a", 5)
    world.call("a", "r")
    world.engine.retire(unused := world.add_model("b"))
    assert await closes_at(unused) == 0


async def test_nor_for_the_request_that_unloads_it(autojump_clock, world):
    world.add_model("a", 5, calls_models=True)
    world.engine.retire(callee := world.add_model("b"), asked_by=[world.call("a", "r")])
    assert await closes_at(callee) == 0


async def test_after_a_reload_parents_call_the_new_version(autojump_clock, world):
    world.add_model("a", 5, calls_models=True)
    old = world.add_model("b")
    world.call("a", "first")
    call = world.call("a", "r", {"a.calls": "b"})
    world.reload("b")
    assert await closes_at(old) == 0
    assert text_of(await call.result()) == "r>b>a"


async def test_an_unloaded_ensemble_keeps_a_step_that_is_replaced(autojump_clock, world):
    world.add_model("a", 5, calls_models=True)
    world.add_model("b")
    ensemble = world.add_ensemble("e", ("b", "x", "y"))
    world.call("a", "first")
    call = world.call("a", "r", {"a.calls": "e"})
    world.engine.retire(ensemble)
    world.models.append(world.engine.add_model(world.specs["b"]))
    with trio.fail_after(100):
        assert text_of(await call.result()) == "r>b>a"
