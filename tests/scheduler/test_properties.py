"""The cancellation contract, over generated ensembles and at every checkpoint of a few."""

from itertools import count

import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from tercet.scheduler.spec import Batching
from tercet.scheduler.statistics import Cause
from tests.faults.machine import STEPS, Scheduler
from tests.faults.repositories import TICK, Repository
from tests.faults.stage import Setting, play


def test_the_contract_holds_after_each_step():
    examples = settings().max_examples // 2  # Each is played once for each of its steps.
    options = settings(max_examples=examples, stateful_step_count=STEPS)
    run_state_machine_as_test(Scheduler, settings=options)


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
            "f": ([("a", ("x",), "t"), ("e", ("t",), "y")], 1),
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
