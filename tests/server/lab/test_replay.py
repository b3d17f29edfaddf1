"""Replaying a log. A simulated log is the truth here, since its scenario can run any policy."""

import csv
import json
import re
from pathlib import Path
from random import Random
from statistics import fmean

import pytest

from tercet.server.lab.simulate.assumptions import describe
from tercet.server.lab.simulate.replay import Replay
from tercet.server.lab.simulate.run import Variant, served, simulate
from tercet.server.lab.simulate.setup import load_setup
from tercet.server.lab.simulate.survival import Survival
from tercet.server.lab.trace.invariants import Checker
from tercet.server.settings.policies import POLICIES
from tercet.server.telemetry.event_log import end_line, event_line, header_line
from tests.server.lab.test_simulate_command import simulate as command  # noqa: F401
from tests.server.lab.test_simulator import EVERYTHING
from tests.support import repos

# ruff: noqa: F811  # `command` is a fixture.

VARIES = 'service_ms = { kind = "lognormal", median = 40, sigma = 0.5 }'
LEAVES = 'patience_ms = { kind = "uniform", low = 100, high = 600 }'


def scenario(models, rate, callers=LEAVES, more="", seconds=6):
    tables = ", ".join(f'{{ name = "{name}", {keys} }}' for name, keys in models.items())
    target = "e" if "ensembles" in more else next(iter(models))
    return (
        f"format = 1\nduration_s = {seconds}\nmodels = [{tables}]\n{more}\n"
        f'callers = [{{ model = "{target}", rate = {rate}, {callers} }}]'
    )


def steps(text):
    return f'ensembles = [{{ name = "e", steps = {text} }}]'


def record(folder, text, policy="structured"):
    (folder / "s.toml").write_text(text)
    events = []
    result = simulate(load_setup(folder / "s.toml"), 1, Variant(POLICIES[policy]), events.append)
    lines = [header_line(), *map(event_line, events), end_line(len(events))]
    (folder / "events.jsonl").write_bytes(b"".join(lines))
    return folder / "events.jsonl", result


HANGS = 'faults = [{ kind = "hang", model = "m", share = 0.03, for_ms = 700 }]'
CASES = {
    "instances": (scenario({"m": f"{VARIES}, instances = 2"}, 55), "m: 2 instances, heeds"),
    "deaf": (scenario({"m": f'{VARIES}, heeds = "interrupt"'}, 28), "1 instance, ignores cancels"),
    "deadlines": (scenario({"m": VARIES}, 30, f"{LEAVES}, sends_deadline = true"), "m: 1 instance"),
    "batches": (
        scenario({"m": "service_ms = 90, per_item_ms = 20, max_batch_size = 4"}, 32),
        "batches of up to 4, heeds",
    ),
    "delay": (
        scenario({"m": "service_ms = 50, max_batch_size = 8, max_queue_delay_ms = 150"}, 20),
        "a queue delay of 150.0 ms",
    ),
    "queue": (
        scenario({"m": f"{VARIES}, max_queue_size = 4, queue_timeout_ms = 120"}, 40),
        "a queue of 4, a queue timeout of 120 ms",
    ),
    "streams": (
        scenario({"m": "service_ms = 20, responses = 6, concurrency = 3"}, 28),
        "a concurrency of 3, streams",
    ),
    "fork": (
        scenario(dict.fromkeys("abc", VARIES), 11, more=steps('["a", ["b", "c"], "a"]')),
        "e: an ensemble of a, b after a, c after a, a after b and c",
    ),
    "after a stream": (
        scenario(
            {"s": "service_ms = 20, responses = 4", "a": "service_ms = 15"},
            13,
            more=steps('["a", "s", "a"]'),
        ),
        "e: an ensemble of a, s after a, a after s",
    ),
    "child calls": (
        scenario({"m": 'service_ms = 10, calls = ["n"], concurrency = 2', "n": VARIES}, 26),
        "m: 1 instance, a concurrency of 2",
    ),
    "hangs": (scenario({"m": VARIES}, 28, more=HANGS), "m: 1 instance, heeds"),
}


@pytest.mark.parametrize(
    ("case", "policy"),
    [*((case, "structured") for case in CASES), ("hangs", "enforced"), ("fork", "checked")],
)
def test_the_served_policy_gives_the_served_goodput(tmp_path, case, policy):
    text, described = CASES[case]
    log, truth = record(tmp_path, text, policy)
    replay = Replay(log)
    assert served(replay).latency.count == truth.latency.count < truth.offered
    again = simulate(replay, 0, Variant(POLICIES[policy]))
    assert again.goodput == pytest.approx(served(replay).goodput, rel=0.05)
    assert policy != "structured" or described in "\n".join(describe(replay))


@pytest.mark.parametrize(("served_by", "asked"), [("structured", "none"), ("none", "structured")])
def test_a_replay_predicts_another_policy(tmp_path, served_by, asked):
    text = scenario({"m": VARIES}, 40, seconds=10)
    truth = record(tmp_path, text, asked)[1]
    replay = Replay(record(tmp_path, text, served_by)[0])
    predicted = simulate(replay, 0, Variant(POLICIES[asked]))
    assert abs(served(replay).latency.count - truth.latency.count) > 100
    assert predicted.latency.count == pytest.approx(truth.latency.count, rel=0.1, abs=10)


def test_durations_that_were_cut_short_do_not_bias_the_estimate():
    random = Random(0)
    pairs = [(random.uniform(0, 2), random.uniform(0, 3)) for _ in range(4000)]
    whole = [(time, time) for time, cut in pairs if time <= cut]
    survival = Survival(whole, [cut for time, cut in pairs if time > cut])
    assert fmean(time for time, _ in whole) < 0.87
    assert fmean(survival.draw(random) or 2 for _ in range(4000)) == pytest.approx(1, abs=0.04)
    assert min(survival.draw(random, 1.5) or 2 for _ in range(100)) > 1.5


def test_a_log_of_everything_replays_within_the_contract(tmp_path):
    replay, checker, events = Replay(record(tmp_path, EVERYTHING)[0]), Checker(), []
    result = simulate(replay, 0, Variant(POLICIES["enforced"], load=2), events.append)
    assert [found for event in events for found in checker.feed(event)] + checker.finish() == []
    assert (result.offered, result.drained) == (len(replay.requests), True)


def line(time, event, request=1, **more):
    fields = {"time": time, "event": event, "request": request, "parent": None, "model": "m"}
    return json.dumps(fields | more) + "\n"


HEADER = '{"format":"tercet-events","version":1}\n'
# One caller leaves a call that never ends, one is answered from the cache, and one never starts.
SHORT = HEADER + "".join(
    [
        line(5, "admitted", bytes=8),
        line(5, "queued"),
        line(5, "submitted", instance=0, batch=1),
        line(5, "started"),
        line(5.5, "admitted", 2, bytes=8),
        line(5.5, "cached", 2),
        line(5.5, "response", 2, bytes=8),
        line(5.5, "answered", 2, cause="done"),
        line(5.5, "released", 2),
        line(6, "admitted", 3, bytes=8),
        line(6, "queued", 3),
        line(6, "cancelled", cause="client_left"),
        line(6, "answered", cause="client_left"),
        line(6, "told"),
        line(6.002, "released"),
    ]
)


def test_a_slow_servers_own_time_counts_and_a_wait_for_an_inflight_limit_does_not(tmp_path):
    def request(number, admitted, step_admitted, answered):
        whole, step = {"model": "e"}, {"request": number + 1, "parent": number}
        end = step_admitted + 1
        return [
            line(admitted, "admitted", number, **whole, ensemble=True),
            line(step_admitted, "admitted", **step),
            line(step_admitted, "submitted", **step, instance=0, batch=number),
            line(step_admitted, "started", **step),
            line(end, "response", **step, bytes=8),
            line(end, "answered", **step, cause="done"),
            line(end, "released", **step),
            line(answered, "response", number, **whole, bytes=8),
            line(answered, "answered", number, **whole, cause="done"),
            line(answered, "released", number, **whole),
        ]

    # The second request's step is admitted as the first one's is released.
    lines = request(1, 0, 0.5, 1.75) + request(3, 0.75, 1.5, 2.5)
    lines.sort(key=lambda each: json.loads(each)["time"])
    (tmp_path / "e.jsonl").write_text(HEADER + "".join(lines))
    replay = Replay(tmp_path / "e.jsonl")
    overheads = [replay.overheads.of(each, Random(0)) for each in replay.requests]
    assert overheads == [(0.5, 0.25), (0, 0)]
    latency = simulate(replay, 0, Variant(POLICIES["structured"])).latency
    assert (latency.count, latency.quantile(0.5)) == (2, pytest.approx(1.75, rel=0.01))


@pytest.mark.parametrize("name", ["events.jsonl", "saved.txt"])
def test_the_command_on_a_cut_log_that_was_saved_on_windows(command, name):
    Path(name).write_text(SHORT + '{"time":6.1,"ev', "utf-8-sig", newline="\r\n")
    status, out, err = command(name, "--csv")
    rows = {row["policy"]: row for row in csv.DictReader(out.splitlines())}
    assert (status, list(rows)) == (0, ["served", *POLICIES])
    assert {row["in_time_percent"] for row in rows.values()} == {"50.0"}
    stopped = {policy: round(float(row["cancel_max_ms"])) for policy, row in rows.items()}
    assert (stopped["served"], stopped["structured"], stopped["none"]) == (2, 2, 1004)
    assert "only in part are left out: 1" in err
    assert "m: 1 instance, heeds cancels, 1 of 2 service times estimated" in err


def test_a_repository_supplies_what_a_quiet_log_does_not_show(command):
    Path("e.jsonl").write_text(SHORT)
    config = "max_batch_size: 8 dynamic_batching {} instance_group { count: 3 kind: KIND_CPU }"
    repos.write_model(Path("models"), "m", config, "")
    assert (
        "m: 3 instances, batches of up to 8" in command("e.jsonl", "--model-repository=models")[1]
    )
    assert "gone" in command("e.jsonl", "--model-repository=gone")[2]
    assert "is for replaying an event log" in command("s.toml", "--model-repository=models")[2]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "e.jsonl is empty"),
        (HEADER, "e.jsonl: the log has no whole request"),
        ('{"prompt": "hello"}\n', "not an event log"),
        (HEADER.replace("1", "2"), "e.jsonl:1: the log has format version 2"),
        (HEADER + line(1e300, "admitted"), "e.jsonl:2: a time must be from 0"),
        (HEADER + line(1, "admitted", bytes=-1), "e.jsonl:2: a replay takes sizes from 0"),
    ],
)
def test_a_log_that_cannot_be_replayed(command, text, expected):
    Path("e.jsonl").write_text(text)
    status, out, err = command("e.jsonl")
    assert (status, out) == (1, "")
    assert expected in err


def test_a_log_with_lines_missing_or_repeated_replays_or_is_refused(command, tmp_path):
    text = EVERYTHING.replace("duration_s = 2", "duration_s = 1.3")
    header, *lines = record(tmp_path, text)[0].read_text().splitlines(keepends=True)
    for seed in range(12):
        random = Random(seed)
        damaged = [each for each in lines[:500] for _ in range(random.choice([0, 2] + [1] * 20))]
        damaged.insert(random.randrange(300), '{"lost":3}\n')
        Path("e.jsonl").write_text("".join([header, *damaged]))
        status, out, err = command("e.jsonl", "--policy=checked")
        assert re.search(r"1x +checked", out) if status == 0 else err.startswith("error: ")
        assert status or "dropped 3 events" in err
