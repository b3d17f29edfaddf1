"""The cancellation contract, over generated ensembles and at every checkpoint of a few."""

from itertools import count, permutations, product

import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from tercet.scheduler.spec import Batching, Sequencing
from tercet.scheduler.statistics import Cause
from tests.faults.machine import STEPS, Scheduler
from tests.faults.repositories import IDLE, TICK, Repository, chain
from tests.faults.stage import Setting, play


def test_the_contract_holds_after_each_step():
    examples = settings().max_examples // 3  # Each is played once for each of its steps.
    options = settings(max_examples=examples, stateful_step_count=STEPS)
    run_state_machine_as_test(Scheduler, settings=options)


def test_no_two_requests_deadlock_over_nested_chains_of_blocking_streams():
    blocking = {"seconds": 0, "decoupled": True, "blocking": True}
    for inner, outer, order in product(["bc", "bb"], product("bce", repeat=2), permutations("ef")):
        ensembles = {"e": chain(inner), "f": chain(outer)}
        setting = Setting(Repository({"b": blocking, "c": blocking}, ensembles))
        stage = play(setting, [("submit", model, 7) for model in order])
        assert [caller.call.cause for caller in stage.callers] == [Cause.DONE] * 2


@pytest.mark.parametrize(
    ("step", "streaming", "causes"),
    [
        (("cancel", 0), False, {Cause.CLIENT_LEFT, Cause.DONE}),
        (("cancel", 0), True, {Cause.CLIENT_LEFT, Cause.DONE}),
        (("crash", "b"), False, {Cause.ERROR, Cause.DONE}),
        (("shut_down",), True, {Cause.SHUTDOWN, Cause.DONE}),
    ],
)
def test_at_each_checkpoint_in_turn(step, streaming, causes):
    """Two requests go through a nested fork and join, and share its batches and its tokens."""
    repository = Repository(
        {
            "a": {"seconds": 0} | ({"decoupled": True} if streaming else {}),
            "b": {"seconds": 0 if streaming else TICK, "max_batch_size": 2, "batching": Batching()},
        },
        {
            "e": ([("b", ("x",), "t"), ("b", ("x",), "u"), ("b", ("t", "u"), "y")], 1),
            "f": chain("ae"),
        },
    )
    seen = set()
    for checkpoint in count(1):
        script = [("submit", "f"), ("submit", "f"), ("after", checkpoint, *step)]
        stage = play(Setting(repository), script)
        if stage.missed:
            break
        seen.add(stage.callers[0].call.cause)
    assert seen == causes
    assert checkpoint > 50


@pytest.mark.parametrize("step", [("cancel", 0), ("crash", "s"), ("reload", "s")])
def test_at_each_checkpoint_of_a_sequence_that_calls_a_model(step):
    """Two sequences go through an ensemble, and share a batch and the call that it makes."""
    rules = Sequencing(slots=2, idle=IDLE, batching=Batching(delay=TICK))
    models = {"a": {"seconds": 0}, "s": {"seconds": 0, "max_batch_size": 2, "sequencing": rules}}
    setting = Setting(Repository(models | {"b": {"seconds": TICK}}, {"g": (chain("as")[0], 0)}))
    script = [("converse", "g", sequence, ("S", "E"), {"s.calls": "b"}) for sequence in (1, 2)]
    done = set()
    for checkpoint in count(1):
        stage = play(setting, [*script, ("after", checkpoint, *step)])
        if stage.missed:
            break
        done.add(sum(caller.call.cause is Cause.DONE for caller in stage.callers))
    assert max(done) == 4
    assert (min(done) < 4) == (step[0] != "reload")
