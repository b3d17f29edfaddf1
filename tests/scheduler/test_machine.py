"""The machine can fail. `python -m tests.faults` also hunts the faults that take long to find."""

import pytest

from tercet.scheduler.spec import Batching, Sequencing
from tercet.server.lab.trace.invariants import Invariant
from tests.faults.hunt import hunt
from tests.faults.planted import FAULTS
from tests.faults.repositories import IDLE, TICK, Repository, chain
from tests.faults.stage import Setting, play

BLOCKING = {"seconds": 0, "decoupled": True, "blocking": True}
RARE = {
    "deadlock-between-requests": (
        Repository({"b": BLOCKING, "c": BLOCKING}, {"e": chain("bc"), "f": chain("cb")}),
        [("submit", "e", 7), ("submit", "f", 7)],
    ),
    "cancel-stops-at-nesting": (
        Repository({"a": {"seconds": 2 * TICK}}, {"e": chain("aa"), "f": chain("ea")}),
        [("submit", "f"), ("wait", 1), ("cancel", 0)],
    ),
    "never-killed": (
        Repository({"a": {"cancel_grace": TICK}}, {}),
        [("submit", "a", 1, {"a.deaf": 2}), ("wait", 1), ("cancel", 0)],
    ),
    "cancel-takes-the-batch": (
        Repository({"a": {"max_batch_size": 2, "batching": Batching(delay=TICK)}}, {}),
        [("submit", "a"), ("submit", "a"), ("cancel", 0)],
    ),
    "early-release": (
        Repository({"a": {"cancel_grace": TICK}}, {}),
        [("submit", "a", 1, {"a.deaf": 2}), ("wait", 1), ("cancel", 0), ("wait", 1)],
    ),
    "crash-looks-like-success": (
        Repository({"b": {"decoupled": True}}, {}),
        [("submit", "b"), ("wait", 1), ("crash", "b")],
    ),
    "cancel-stops-at-a-model": (
        Repository({"a": {}, "b": {}}, {}),
        [("submit", "a", 1, {"a.calls": "b"}), ("wait", 1), ("cancel", 0)],
    ),
    "no-adoption": (
        Repository({"a": {"max_batch_size": 2, "batching": Batching(delay=TICK)}, "b": {}}, {}),
        [*[("submit", "a", 1, {"a.calls": "b"})] * 2, ("wait", 1), ("cancel", 0)],
    ),
    "unseen-cycle": (Repository({"a": {}}, {}), [("submit", "a", 1, {"a.calls": "a"})]),
    "forgotten-state": (
        Repository({"s": {"seconds": 0, "sequencing": Sequencing(idle=IDLE)}}, {}),
        [("converse", "s", 1, ["S"]), ("wait", 13), ("converse", "s", 1, [""])],
    ),
    "closed-too-soon": (Repository({"a": {}}, {}), [("submit", "a"), ("reload", "a")]),
    "hasty-drain": (Repository({"a": {}}, {}), [("submit", "a"), ("wait", 1), ("leave", "a")]),
    "lost-unstarted": (Repository({"a": {}}, {}), [("crash", "a"), ("submit", "a")]),
    "resent-after-partition": (Repository({"a": {}}, {}), [("partition", "a"), ("submit", "a")]),
    "cancelled-cleanup": (
        Repository({"a": {"seconds": 0}, "b": {}}, {}),
        [("submit", "a", 1, {"a.cleans": "b"}), ("wait", 1), ("cancel", 0)],
    ),
}


@pytest.mark.parametrize("name", [name for name in FAULTS if name not in RARE])
def test_a_planted_fault_is_found(name):
    assert hunt(FAULTS[name], 0, shrink=False) is not None


@pytest.mark.parametrize("name", RARE)
def test_a_rare_fault_is_caught_where_it_shows(name):
    repository, script = RARE[name]
    play(Setting(repository), script)
    with FAULTS[name].planted(), pytest.raises(AssertionError, match=f"^{FAULTS[name].breaks}"):
        play(Setting(repository), script)


def test_a_catch_is_shrunk():
    catch = hunt(FAULTS["leaked-bytes"], 3)  # It takes two requests, and nothing else.
    assert [step[0] for step in catch.script] == ["submit", "submit"]
    assert "\nhonest-capacity: " in catch.describe()


def test_each_promise_has_a_fault():
    assert {fault.breaks for fault in FAULTS.values()} == set(Invariant) - {Invariant.LIFECYCLE}
