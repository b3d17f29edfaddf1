"""Simulated histories: cases small enough to work out by hand, theory, and repeatability."""

import os
import subprocess
from collections import defaultdict
from statistics import fmean

import pytest
import trio

from tercet.model_repo.repository.manager import EXAMPLES
from tercet.server.lab.determinism import deterministic
from tercet.server.lab.simulate.distributions import (
    Exponential,
    Lognormal,
    Samples,
    Uniform,
    draw,
    stream,
)
from tercet.server.lab.simulate.run import Variant, simulate
from tercet.server.lab.simulate.setup import load_setup
from tercet.server.lab.trace.invariants import Checker
from tercet.server.settings.policies import ORDERS, POLICIES
from tests.support import repos
from tests.support.server import TERCET

# Everything at once: batches, a fork, a join, a stream, calls, sequences, and every fault.
EVERYTHING = """
format = 1
duration_s = 2
cancel_grace_ms = 10
models = [
  { name = "a", service_ms = { kind = "exponential", mean = 8 }, max_batch_size = 4 },
  { name = "b", service_ms = 20, instances = 2, check_every_ms = 5, restart_ms = 100 },
  { name = "c", service_ms = { kind = "samples", values = [0, 10, 30] }, heeds = "interrupt" },
  { name = "s", service_ms = 2, responses = 20, concurrency = 3 },
  { name = "p", service_ms = 5, calls = ["b"], max_batch_size = 3, max_queue_delay_ms = 60 },
  { name = "q", service_ms = 10, max_sequences = 2, sequence_idle_ms = 100, restart_ms = 50 },
]
ensembles = [
  { name = "diamond", steps = ["a", ["b", "c"], "a"] },
  { name = "flow", steps = ["s", "a"], max_inflight_requests = 4 },
  { name = "talk", steps = ["a", "q"] },
]
callers = [
  { model = "diamond", rate = 30, patience_ms = { kind = "uniform", low = 20, high = 300 } },
  { model = "diamond", rate = 20, patience_ms = 100, sends_deadline = true, arrivals = "even" },
  { model = "flow", rate = 3, patience_ms = { kind = "exponential", mean = 400 }, read_ms = 10 },
  { model = "p", rate = 15, patience_ms = { kind = "uniform", low = 20, high = 200 } },
  { model = "talk", rate = 6, patience_ms = 200, sequence_length = 3, read_ms = 20 },
]
faults = [
  { kind = "reload", model = "q", at_s = 0.7 },
  { kind = "crash", model = "q", at_s = 1.2 },
  { kind = "crash", model = "b", at_s = 0.5, instance = 1 },
  { kind = "error", model = "c", share = 0.1 },
  { kind = "hang", model = "b", share = 0.1, for_ms = 900, heeds = "nothing" },
  { kind = "slowdown", model = "a", factor = 3, from_s = 1, until_s = 1.5 },
]
"""


@pytest.fixture
def run(tmp_path):
    def run(text, policy="structured", order="fifo", seed=0):
        (tmp_path / "scenario.toml").write_text(text)
        events = []
        variant = Variant(POLICIES[policy], ORDERS[order])
        result = simulate(load_setup(tmp_path / "scenario.toml"), seed, variant, events.append)
        return result, events

    return run


def one_model(model, callers, rest="", seconds=1):
    return f"""
        format = 1
        duration_s = {seconds}
        models = [{{ name = "m", {model} }}]
        callers = [{{ model = "m", arrivals = "even", {callers} }}]
        {rest}"""


def times(events, kind, model=None):
    return [round(1000 * e.time) for e in events if e.event == kind and model in (None, e.model)]


@pytest.mark.parametrize(
    ("policy", "behaviour", "released"),
    [
        ("none", 'heeds = "cancel"', 1000),
        ("checked", 'heeds = "cancel"', 1000),
        ("structured", 'heeds = "cancel"', 100),
        ("structured", "check_every_ms = 40", 120),
        ("structured", 'heeds = "interrupt", cancel_grace_ms = 20', 1000),
        ("enforced", 'heeds = "interrupt"', 150),
        ("enforced", 'heeds = "interrupt", cancel_grace_ms = 20', 120),
        ("enforced", "check_every_ms = 900", 150),
        ("enforced", 'heeds = "nothing", cancel_grace_ms = 300', 700),
    ],
)
def test_when_running_work_stops(run, policy, behaviour, released):
    text = one_model(f"service_ms = 1000, {behaviour}", "rate = 1, patience_ms = 100")
    result, events = run(text, policy)
    assert times(events, "released") == [released]
    assert result.goodput == 0
    assert result.measures.wasted_work == pytest.approx(released / 1000)
    assert result.measures.cancel_latency.max == pytest.approx(released / 1000 - 0.1)


@pytest.mark.parametrize(
    ("policy", "started", "released"),
    [
        ("none", [0, 1000], [1000, 2000]),
        ("checked", [0], [1000, 1000]),
        ("structured", [0], [600, 1000]),
    ],
)
def test_when_waiting_work_is_dropped(run, policy, started, released):
    text = one_model('service_ms = 1000, heeds = "nothing"', "rate = 2, patience_ms = 100")
    _, events = run(text, policy)
    assert (times(events, "started"), times(events, "released")) == (started, released)


@pytest.mark.parametrize(("policy", "second"), [("none", [200]), ("checked", [])])
def test_whether_the_next_step_runs(run, policy, second):
    text = """
        format = 1
        duration_s = 1
        models = [{ name = "a", service_ms = 200 }, { name = "b", service_ms = 200 }]
        ensembles = [{ name = "e", steps = ["a", "b"] }]
        callers = [{ model = "e", rate = 1, arrivals = "even", patience_ms = 100 }]"""
    assert times(run(text, policy)[1], "admitted", "b") == second


@pytest.mark.parametrize(("policy", "outcome"), [("none", "client_left"), ("enforced", "deadline")])
def test_only_structured_policies_are_told_deadlines(run, policy, outcome):
    text = one_model("service_ms = 500", "rate = 1, patience_ms = 100, sends_deadline = true")
    assert run(text, policy)[0].measures.outcomes == {outcome: 1}


def test_a_batch_waits_for_its_members_and_pays_for_each(run):
    model = "service_ms = 100, per_item_ms = 10, max_batch_size = 3, max_queue_delay_ms = 600"
    _, events = run(one_model(model, "rate = 4"))
    assert times(events, "started") == [500, 500, 500, 1350]
    assert times(events, "released") == [620, 620, 620, 1450]


@pytest.mark.parametrize(
    ("limit", "done"), [("max_queue_size = 2", 3), ("queue_timeout_ms = 150", 2)]
)
def test_queue_policies(run, limit, done):
    result, _ = run(one_model(f"service_ms = 1000, {limit}", "rate = 10"))
    assert result.measures.outcomes == {"done": done, "error": 10 - done}


def test_a_slow_reader_slows_its_stream(run):
    _, events = run(one_model("service_ms = 1, responses = 40", "rate = 1, read_ms = 100"))
    assert len(times(events, "response")) == 40
    assert times(events, "response")[-1] > 2000


def test_a_crash_fails_what_ran_and_the_rest_waits_for_the_restart(run):
    crash = 'faults = [{ kind = "crash", model = "m", at_s = 0.6 }]'
    result, events = run(one_model("service_ms = 700, restart_ms = 300", "rate = 2", crash))
    assert times(events, "started") == [0, 900]
    assert result.measures.outcomes == {"error": 1, "done": 1}


@pytest.mark.parametrize(
    ("fault", "released", "goodput"),
    [
        ('kind = "slowdown", factor = 3', [10, 280, 510, 760], 4),
        ('kind = "error", share = 1', [10, 260, 510, 760], 3),
        ('kind = "hang", share = 1, for_ms = 200', [10, 450, 510, 760], 3),
    ],
)
def test_a_fault_acts_only_in_its_span(run, fault, released, goodput):
    fault = f'faults = [{{ model = "m", from_s = 0.2, until_s = 0.5, {fault} }}]'
    result, events = run(one_model("service_ms = 10", "rate = 4, patience_ms = 100", fault))
    assert (times(events, "released"), result.goodput) == (released, goodput)


@pytest.mark.parametrize(("policy", "released"), [("none", 1000), ("structured", 100)])
def test_when_a_models_call_stops(run, policy, released):
    text = """
        format = 1
        duration_s = 1
        models = [{ name = "a", service_ms = 0, calls = ["b"] }, { name = "b", service_ms = 1000 }]
        callers = [{ model = "a", rate = 1, arrivals = "even", patience_ms = 100 }]"""
    assert times(run(text, policy)[1], "released") == [released] * 2


@pytest.mark.parametrize(("patience", "goodput"), [(9000, 2), (850, 1)])
def test_a_sequence_holds_its_slot_between_requests(run, patience, goodput):
    callers = f"rate = 2, sequence_length = 3, read_ms = 200, patience_ms = {patience}"
    result, events = run(one_model("service_ms = 100, max_sequences = 1", callers))
    assert (times(events, "started"), result.goodput) == ([0, 300, 600, 700, 1000, 1300], goodput)


def test_a_sequence_whose_caller_leaves_between_requests_times_out(run):
    model = "service_ms = 100, max_sequences = 1, sequence_idle_ms = 600"
    _, events = run(
        one_model(model, "rate = 2, sequence_length = 2, read_ms = 900, patience_ms = 400")
    )
    assert times(events, "started") == [0, 700]


def test_a_reload_fails_no_request(run):
    reload = 'faults = [{ kind = "reload", model = "m", at_s = 0.1 }]'
    result, events = run(one_model("service_ms = 400, restart_ms = 300", "rate = 4", reload))
    submitted = [(round(1000 * e.time), e.instance) for e in events if e.event == "submitted"]
    assert (submitted, result.goodput) == ([(0, 0), (400, 0), (500, 1), (900, 1)], 4)


def test_a_repositorys_sequences(run, tmp_path):
    config = repos.X_TO_Y + "sequence_batching { max_sequence_idle_microseconds: 50000 }"
    repos.write_model(tmp_path / "models", "m", config, "")
    for pause, goodput in [(40, 1), (60, 0)]:
        callers = f"rate = 1, sequence_length = 2, read_ms = {pause}"
        result, _ = run(one_model("service_ms = 10", callers, 'repository = "models"'))
        assert result.goodput == goodput


def test_work_that_outlasts_the_run_is_cut_short(run):
    result, events = run(one_model("service_ms = 3_000_000", "rate = 2"))
    assert not result.drained
    assert result.measures.outcomes == {"done": 1, "shutdown": 1}
    assert len(times(events, "released")) == 2


def test_newest_first_keeps_goodput_under_overload(run):
    text = one_model("service_ms = 20", "rate = 97, patience_ms = 200", seconds=3)
    assert run(text)[0].goodput < 10
    assert run(text, order="adaptive")[0].goodput > 45


def test_a_queue_agrees_with_theory(run):
    """In M/M/1 at half its capacity, a request stays for twice its service time."""
    text = one_model('service_ms = { kind = "exponential", mean = 100 }', "rate = 5", seconds=600)
    _, events = run(text.replace("even", "poisson"))
    stay = fmean(times(events, "released")) - fmean(times(events, "admitted"))
    assert stay == pytest.approx(200, rel=0.15)


@pytest.mark.parametrize(
    ("duration", "mean"),
    [(Exponential(20), 20), (Uniform(10, 20), 15), (Lognormal(10, 1), 16.5), (Samples((1, 5)), 3)],
)
def test_distributions(duration, mean):
    random = stream(0)
    assert 1000 * fmean(draw(duration, random) for _ in range(9000)) == pytest.approx(mean, 0.05)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("order", ORDERS)
def test_every_history_keeps_the_contract(run, policy, order):
    result, events = run(EVERYTHING, policy, order, seed=3)
    checker = Checker()
    assert [v for event in events for v in checker.feed(event)] + checker.finish() == []
    assert result.drained
    assert {"done", "client_left"} <= result.measures.outcomes.keys()
    assert result.events["adopted"] or policy in ("none", "checked")
    assert (result.events["killed"] > 0) == (policy == "enforced")


def test_policies_meet_the_same_arrivals_and_service_times(run):
    model = 'service_ms = { kind = "exponential", mean = 30 }'
    text = one_model(model, "rate = 40, patience_ms = 100", seconds=4).replace("even", "poisson")
    arrivals, lengths = [], defaultdict(list)
    for policy, order in [("none", "fifo"), ("checked", "adaptive"), ("structured", "fifo")]:
        _, events = run(text, policy, order)
        arrivals.append([(e.time, e.id) for e in events if e.event == "admitted"])
        starts = {e.request: e.time for e in events if e.event == "started"}
        for event in events:
            if event.event == "response":
                lengths[event.request].append(event.time - starts[event.request])
    assert arrivals[0] == arrivals[1] == arrivals[2]
    assert {len(seen) for seen in lengths.values()} == {1, 2, 3}  # The histories did differ.
    assert all(max(seen) - min(seen) < 3e-6 for seen in lengths.values())


def test_a_repositorys_ensemble_and_its_limit(run):
    text = f"""
        format = 1
        duration_s = 1
        repository = "{EXAMPLES}"
        models = [
          {{ name = "producer", service_ms = 1, responses = 50, output_bytes = 1_000_000 }},
          {{ name = "consumer", service_ms = 10 }},
        ]
        callers = [{{ model = "pipeline", rate = 1, arrivals = "even" }}]"""
    loose, events = run(text)
    tight, _ = run(text.replace('"pipeline"', '"pipeline_limited"'))
    assert len(times(events, "response", "pipeline")) == 50
    assert loose.goodput == tight.goodput == 1
    assert tight.measures.peak_bytes < loose.measures.peak_bytes / 2


def test_configs_are_used_and_no_model_code_is_run(run, tmp_path):
    root, code = tmp_path / "models", f"open({str(tmp_path / 'ran')!r}, 'w')"
    repos.write_model(root, "bare", code=code)
    config = repos.X_TO_Y + "instance_group { count: 2 }" + repos.parameter("cancel_grace_ms", 70)
    repos.write_model(root, "m", config, code)
    repos.write_model(root, "unused", "not a config")
    repos.write_chain(root, "inner", "bare", "m")
    repos.write_chain(root, "outer", "inner")
    text = """
        format = 1
        duration_s = 0.25
        repository = "models"
        models = [
          { name = "bare", service_ms = 10 },
          { name = "m", service_ms = 5000, heeds = "interrupt" },
        ]
        callers = [{ model = "outer", rate = 10, arrivals = "even", patience_ms = 500 }]"""
    _, events = run(text, "enforced")
    assert times(events, "started", "m") == [10, 110, 570]
    assert not (tmp_path / "ran").exists()


def test_one_seed_gives_one_history_in_any_process(tmp_path):
    (tmp_path / "all.toml").write_text(EVERYTHING)

    def history(seed, hash_seed):
        flags = [f"--seed={seed}", "--json", "--policy=enforced", "--queue-order=adaptive"]
        command = [*TERCET, "simulate", tmp_path / "all.toml", *flags]
        return subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": hash_seed})

    first = history(1, "0")
    assert first.count(b"\n") > 2000
    assert first == history(1, "4242") != history(2, "0")


def test_a_history_does_not_depend_on_earlier_runs(run):
    first = run(EVERYTHING)[1]
    assert run(EVERYTHING, seed=1)[1] != first
    assert run(EVERYTHING)[1] == first


def test_trio_still_schedules_by_the_seed():
    """An `Event` wakes its tasks in a set's order, so this needs both of Trio's private names."""

    async def order():
        go, woken = trio.Event(), []

        async def task(number):
            await go.wait()
            woken.append(number)

        async with trio.open_nursery() as nursery:
            for number in range(50):
                nursery.start_soon(task, number)
            await trio.testing.wait_all_tasks_blocked()
            go.set()
        return tuple(woken)

    def seeded(seed):
        with deterministic(seed):
            return trio.run(order)

    before = trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING, trio._core._run._r.getstate()
    assert len({seeded(1) for _ in range(5)}) == 1
    assert len({seeded(seed) for seed in range(5)}) == 5
    assert before == (
        trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING,
        trio._core._run._r.getstate(),
    )
