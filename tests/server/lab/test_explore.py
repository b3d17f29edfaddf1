"""The explorer: what it proves in CI, that it can fail, and that its pruning loses nothing."""

import json
import re
from collections import Counter
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from random import Random
from unittest.mock import patch

import msgspec
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.server.cli import trace
from tercet.server.cli.explore import main
from tercet.server.lab.determinism import fixed_order, tasks_under
from tercet.server.lab.explore import replay
from tercet.server.lab.explore.fingerprint import fingerprint
from tercet.server.lab.explore.scenario import BUILT_IN, load_setup
from tercet.server.lab.explore.search import explore
from tests.faults import exhaustive
from tests.faults.planted import FAULTS
from tests.faults.pruning import compare_pruning

SPECIFICATION = Path(__file__).parents[3] / "docs/explanation/cancellation.md"
SLOW_TO_FIND = {"deadlock-between-requests"}
ONE_MODEL = """format = 1

[[models]]
name = "a"

[[callers]]
model = "a"
may_leave = true
deadline_ms = 100
"""


def built_in(name, events_at_once):
    setup = load_setup(BUILT_IN[name])
    scenario = msgspec.structs.replace(setup.scenario, events_at_once=events_at_once)
    return replace(setup, scenario=scenario)


@pytest.fixture
def write(tmp_path):
    def write(text, name="scenario.toml"):
        (path := tmp_path / name).write_bytes(text.encode())
        return path

    return write


# docs/explanation/cancellation.md lists these as the ones that CI checks.
IN_CI = [
    ("chain", 2, {"done", "client_left", "deadline"}),
    ("batch", 1, {"done", "client_left"}),
    ("gate", 1, {"done", "client_left"}),
    ("fork", 1, {"done", "client_left", "error"}),
    ("child-call", 1, {"done", "client_left"}),
    ("stream", 1, {"done", "client_left", "error", "slow_reader"}),
]


@pytest.mark.parametrize(("name", "events_at_once", "outcomes"), IN_CI)
def test_the_contract_holds_in_every_ordering(name, events_at_once, outcomes):
    result = explore(built_in(name, events_at_once))
    assert result.counterexample is None
    assert result.is_complete
    assert {each.split()[0] for outcome in result.outcomes for each in outcome} == outcomes


def test_the_specification_lists_each_scenario_with_its_bounds():
    row = r"^\| `([\w-]+)` \|.*\| (\d) \| (\d) \| [\d,]+ \| (\d|-) \|$"
    listed = re.findall(row, SPECIFICATION.read_text(), re.MULTILINE)
    in_ci = {name: events_at_once for name, events_at_once, _ in IN_CI}
    setups = {name: load_setup(path) for name, path in BUILT_IN.items()}
    assert sorted(listed) == sorted(
        (name, str(each.requests), str(each.scenario.events_at_once), str(in_ci.get(name, "-")))
        for name, each in setups.items()
    )


@pytest.mark.parametrize("name", [name for name in FAULTS if name not in SLOW_TO_FIND])
def test_a_planted_fault_is_found(name):
    _, found = exhaustive.search(name).counterexample
    assert found.problem.startswith(FAULTS[name].breaks)


def test_a_fault_that_needs_two_events_in_one_turn_is_found():
    with FAULTS["late-start"].planted():
        steps, _ = explore(built_in("queue", 2)).counterexample
    assert [(step.time, step.turns) for step in steps[-2:]] == [(0.1, None), (None, 0)]


def test_pruning_loses_nothing(write):
    pruned, whole = compare_pruning(load_setup(write(ONE_MODEL)))
    assert whole.transitions > 1.5 * pruned.transitions


def test_a_fingerprint_that_leaves_out_the_schedulers_state_fails_that_comparison(write):
    def only_callers(world, tasks):
        return repr([(each.arrived, each.outcome) for each in world.requests]).encode()

    with patch.object(replay, "fingerprint", only_callers), pytest.raises(AssertionError):
        compare_pruning(load_setup(write(ONE_MODEL.replace("deadline_ms = 100", ""))))


class Plain:
    pass


def test_a_fingerprint_has_every_field_and_knows_which_objects_are_shared():
    one, other = Plain(), Plain()
    assert fingerprint([one, other], []) == fingerprint([Plain(), Plain()], [])
    assert fingerprint([one, other], []) != fingerprint([one, one], [])
    assert fingerprint({1: 0, 2: 0}, []) != fingerprint({2: 0, 1: 0}, [])
    assert fingerprint([one, other, {one}], []) != fingerprint([one, other, {other}], [])
    one.new_field = 0
    assert fingerprint(one, []) != fingerprint(other, [])


@pytest.mark.parametrize(
    "value", [Decimal(1), Random(1), Counter("a")], ids=lambda v: type(v).__name__
)
def test_state_that_no_field_shows_is_refused(value):
    with pytest.raises(TypeError, match=f"cannot fingerprint a .*{type(value).__name__}"):
        fingerprint([value], [])


def test_a_fingerprint_has_where_each_task_is():
    async def count(items, ticks):
        for _ in items:
            await ticks.receive()
        await ticks.receive()

    async def after(sends):
        send, ticks = trio.open_memory_channel(0)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(count, [None] * 2, ticks)
            for _ in range(sends):
                await send.send(None)
            await wait_all_tasks_blocked()
            state = fingerprint([], tasks_under(nursery))
            nursery.cancel_scope.cancel()
        return state

    states = [trio.run(after, sends) for sends in (0, 1, 2, 1)]
    assert len(set(states)) == 3
    assert states[1] == states[3]


def test_a_seed_fixes_the_order_of_every_turn():
    async def orders():
        async def note(name):
            for _ in range(2):
                ran.append(name)
                await trio.lowlevel.checkpoint()

        ran = []
        async with trio.open_nursery() as nursery:
            for name in "abcd":
                nursery.start_soon(note, name)
            for _ in range(2):
                await trio.lowlevel.checkpoint()
                ran.append(".")
        return "".join(ran)

    found = []
    for seed in range(4):
        with fixed_order(seed):
            found.append(trio.run(orders))
    assert found[:2] == ["abcd.abcd.", "dcba.dcba."]
    assert all(order[:5] == order[5:] for order in found)
    assert len(set(found)) > 2


def test_an_exception_in_the_scheduler_is_a_counterexample(write):
    """It may be raised in one of the scheduler's tasks, or in what an outside event calls."""
    for method in ("withdraw", "batch_finished"):
        with patch.object(DynamicBatcher, method, side_effect=KeyError("planted")):
            _, found = explore(load_setup(write(ONE_MODEL))).counterexample
        assert "KeyError: 'planted'" in found.problem


def test_the_command_prints_its_bounds_and_counts(write, capsys):
    path = write("\ufeff" + ONE_MODEL.replace("may_leave = true", "").replace("\n", "\r\n"))
    assert main([str(path), "--runs=2"]) == 0
    bounds, *seeds, verdict = capsys.readouterr().out.splitlines()
    assert bounds == f"{path}: 1 request, up to 2 events at once, no faults"
    states = len(explore(load_setup(path)).states)
    assert seeds[0].startswith(f"  seed 0: {states} states, ")
    assert seeds[1].startswith("  seed 1: ")
    assert verdict.startswith("ok: ")


def test_the_manuals_scenario_runs(write, capsys):
    manual = SPECIFICATION.with_name("explorer.md").read_text()
    [text] = re.findall(r"(?s)```toml\n(.*?)```", manual)
    assert main([str(write(text)), "--max-states=20"]) == 3
    assert "2 requests, up to 1 event at once, at most one crash of" in capsys.readouterr().out


def test_a_search_that_is_cut_short_does_not_pass(capsys):
    assert main(["all", "--max-states=3"]) == 3
    out = capsys.readouterr().out
    assert out.count("3 states") == len(BUILT_IN)
    assert "\nincomplete: " in out


@pytest.mark.parametrize(
    ("fault", "scenario", "events"), [("orphaned-step", "chain", 2), ("unseen-cycle", "cycle", 5)]
)
def test_trace_finds_the_violation_in_a_counterexample(fault, scenario, events, tmp_path, capsys):
    log = tmp_path / "found.jsonl"
    with FAULTS[fault].planted():
        assert main([scenario, f"--log={log}"]) == 1
    out = capsys.readouterr().out
    assert f" {events}. " in out
    assert f" {events + 1}. " not in out
    assert json.loads(log.read_text().splitlines()[1])["id"] == "r0"
    assert trace.main([str(log)]) == 1
    assert f"violated: {FAULTS[fault].breaks}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("may_leave", "may_leav", ":8: callers.may_leav: unknown key"),
        ('model = "a"', 'model = "b"', ":7: there is no model 'b'"),
        ('name = "a"', 'name = "a"\ncalls = ["b"]', ":5: there is no model 'b'"),
        ("may_leave", "reads_slowly", ":8: only a stream can be read slowly"),
        ("may_leave = true", "sequence_length = 2", ":8: 'a' takes no sequences"),
        ("= 100\n", '= 100\n[[faults]]\nkind = "crash"', "every other fault needs one"),
        ("= 100\n", "= 100\n" + '[[callers]]\nmodel = "a"\n' * 4, "at most 4 requests; got 5"),
    ],
)
def test_a_bad_scenario_is_refused_at_its_line(old, new, error, write, capsys):
    assert main([str(write(ONE_MODEL.replace(old, new)))]) == 2
    assert error in capsys.readouterr().err


def test_a_mistyped_name_gets_a_suggestion(capsys):
    assert main(["chian"]) == 2
    assert "did you mean chain?" in capsys.readouterr().err
