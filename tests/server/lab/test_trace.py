"""`tercet trace`, on a real history as it was written, and as users edit and cut it."""

import gzip
import io
import json
import re
import subprocess
from collections import defaultdict
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import trio
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from trio.testing import MockClock

from tercet.scheduler.events import Event, Kind
from tercet.scheduler.spec import Batching, Sequencing
from tercet.server.cli.trace import main
from tercet.server.lab.determinism import deterministic
from tercet.server.lab.trace.invariants import Invariant
from tercet.server.lab.trace.measures import Latencies
from tercet.server.telemetry.event_log import end_line, event_line, header_line
from tests.support.server import TERCET
from tests.support.sim import in_sequence, open_world

DOCS = Path(__file__).parents[3] / "docs"


async def history(record):
    """1 is done, by steps 2 and 3. 4 leaves, and its step 5 is killed. 6 and 7 share a batch."""
    async with open_world(record=record) as world:
        world.add_model("a", 1, cancel_grace=0.25)
        world.add_model("b", 1, max_batch_size=2, batching=Batching(delay=1))
        world.add_ensemble("e", ("a", "x", "t"), ("a", "t", "y"))
        await world.call("e", "one").result()
        with world.call("e", "\x1b[2Jtwo", {"a.deaf": 2, "a.seconds": 9}):
            await trio.sleep(1)
        await trio.sleep(1)
        both = [world.call("b", name) for name in ("six", "ten")]
        for call in both:
            await call.result()
        await world.assert_clean()


async def family_history(record):
    """2 adopts 3 from 1. 4 runs twice. The cancel of 5 ends its sequence, and so 6."""
    async with open_world(record=record) as world:
        world.add_model("a", 0, max_batch_size=2, batching=Batching())
        world.add_model("b", 4, retry=True)
        world.add_model("s", 2, sequencing=Sequencing())
        with world.call("a", "p", {"a.calls": "b"}):
            mate = world.call("a", "q")
            await trio.sleep(1)
        await mate.result()
        retried = world.call("b", "r")
        await trio.sleep(1)
        world.instances["b", 0].terminate()
        await retried.result()
        with world.call("s", "t", in_sequence("\x1b[2J", "S")):
            world.call("s", "u", in_sequence("\x1b[2J"))
            await trio.sleep(1)
        await world.assert_clean()


def log_of(history):
    events = []
    with deterministic(0):
        trio.run(history, events.append, clock=MockClock(autojump_threshold=0))
    return b"".join([header_line(), *map(event_line, events), end_line(len(events))]).decode()


@pytest.fixture(scope="module")
def written():
    return log_of(history)


@pytest.fixture(scope="module")
def family():
    return log_of(family_history)


@pytest.fixture
def lines(written):
    return written.splitlines(keepends=True)


@pytest.fixture
def trace(tmp_path):
    def trace(lines, *flags):
        (tmp_path / "log").write_bytes("".join(lines).encode())
        with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
            status = main([str(tmp_path / "log"), *flags])
        return status, output.getvalue().replace(f"{tmp_path}/", "")

    return trace


def find(lines, kind, request):
    [index] = [i for i, line in enumerate(lines) if f'"{kind}","request":{request},' in line]
    return index


def test_a_sound_log_is_measured(trace, lines):
    status, output = trace(lines)
    assert status == 0
    assert "4: 3 done, 1 client_left" in output
    # Two steps of 1 s, one of 1.5 s, and a batch whose members ran 1 s and 2 s, at half each.
    assert "work            5.000 s" in output
    assert "1.500 s (30.0%), 0.500 s of it after the cancel" in output
    assert "max 500.00 ms" in output
    assert output.endswith("ok: no violation\n")


def test_calls_retries_and_sequences_are_measured_and_drawn(trace, family, tmp_path):
    status, output = trace(family, f"--perfetto={tmp_path / 'out'}")
    assert (status, "2 client_left, 2 done, 1 sequence_ended" in output) == (0, True), output
    # A batch of 4 s, its call of 4 s, 1 s and 4 s of the retried request, and 1 s of the sequence.
    assert "work            14.000 s" in output
    assert "wasted work     3.000 s" in output  # Half the batch, but none of the adopted call.
    records = json.loads((tmp_path / "out").read_text())["traceEvents"]
    assert [r["ph"] for r in records if r.get("name") == "adopted"] == ["i", "s", "f"]
    states = [r["name"] for r in records if r["ph"] == "B" and r["pid"] == 2]
    assert states[-6:] == ["submitted", "running", "requeued", "submitted", "running", "stopping"]
    assert "\x1b[2J" in [r["args"].get("sequence") for r in records if r["ph"] == "B"]


@pytest.mark.parametrize(
    ("kind", "request_number", "change", "verdict"),
    [
        ("adopted", 3, None, "ownership: request 3 changed its model or its parent"),
        (
            "adopted",
            3,
            {"parent": 9},
            "ownership: request 3 was adopted by request 9, which is not",
        ),
        (
            "adopted",
            3,
            {"parent": 3},
            "ownership: request 3 was adopted by request 3, which is not",
        ),
        ("requeued", 4, None, "lifecycle: request 4 went from 'started' to 'submitted'"),
        ("admitted", 6, {"sequence": None}, "isolation: request 6 was cancelled for 'sequence_e"),
        ("released", 6, None, "progress: request 6 was never released"),
    ],
)
def test_a_violation_in_a_family_is_named(trace, family, kind, request_number, change, verdict):
    lines = family.splitlines(keepends=True)
    index = find(lines, kind, request_number)
    lines[index] = json.dumps(json.loads(lines[index]) | change) + "\n" if change else ""
    status, output = trace(lines)
    assert (status, verdict in output, "\x1b" in output) == (1, True, False), output


def test_a_saved_copy_reads_the_same(trace, lines):
    spaced = [json.dumps(json.loads(line), sort_keys=True) + "\r\n\r\n" for line in lines]
    assert trace(["\ufeff", *spaced]) == trace([*lines[:-1], lines[-1].strip()]) == trace(lines)


@pytest.mark.parametrize(
    ("edit", "kind", "request_number", "verdict"),
    [
        ("remove", "released", 1, "progress: request 1 was never released"),
        ("remove", "released", 2, "ownership: request 1 was released before its step, request 2"),
        ("remove", "answered", 1, "one-outcome: request 1 was released with no answer"),
        ("remove", "told", 5, "reach: request 5 was cancelled, but its instance was not told"),
        ("remove", "admitted", 6, "lifecycle: request 6 has the event 'queued' but is not"),
        ("remove", "cancelled", 4, "isolation: request 5 was cancelled for 'client_left'"),
        ("repeat", "answered", 6, "one-outcome: request 6 was answered twice"),
        ("repeat", "released", 6, "lifecycle: request 6 has the event 'released' after"),
        (("told", 5), "submitted", 5, "no-late-start: request 5 was submitted after a cancel"),
        (("released", 5), "killed", 5, "honest-capacity: request 5 has the event 'killed' after"),
        (("started", 5), "killed", 5, "enforcement: request 5 was killed with no cancel"),
    ],
)
def test_a_violation_is_named(trace, lines, edit, kind, request_number, verdict):
    index = find(lines, kind, request_number)
    line = lines[index] if edit == "repeat" else lines.pop(index)
    if edit != "remove":
        lines.insert(index if edit == "repeat" else find(lines, *edit) + 1, line)
    status, output = trace(lines)
    assert status == 1
    assert re.search(rf"^log:\d+: {re.escape(verdict)}.*\n +\d+\.\d+  \w+", output, re.MULTILINE)
    assert "\x1b" not in output


def test_a_step_may_not_be_admitted_after_its_parent_s_cancel(trace, lines):
    step = json.loads(lines[find(lines, "admitted", 5)]) | {"request": 99, "time": 3.0}
    lines.insert(find(lines, "told", 5) + 1, json.dumps(step) + "\n")
    output = trace(lines)[1]
    assert re.search(r"no-late-start: request 99 was admitted.*\n.* cancelled +4 'e'", output)


def test_a_start_may_cross_its_cancel(trace, lines):
    start = json.loads(lines.pop(find(lines, "started", 5)))
    lines.insert(find(lines, "told", 5) + 1, json.dumps(start | {"time": 3.0}) + "\n")
    status, output = trace(lines)
    assert (status, "crossed starts  1" in output) == (0, True)


def test_any_line_removed_or_repeated_is_noticed(trace, lines):
    for index in range(len(lines) - 1):
        assert trace(lines[:index] + lines[index + 1 :])[0] == 1, lines[index]
        assert trace(lines[: index + 1] + lines[index:])[0] == 1, lines[index]


def test_a_log_cut_anywhere_is_cut_and_no_worse(trace, written):
    for length in range(len(header_line()), len(written) - 1, 23):
        status, output = trace(written[:length])
        assert (status, "the log stops at line" in output) == (0, True), output


@pytest.mark.parametrize("log", ["written", "family"])
def test_lost_events_cause_no_false_violation(trace, request, log):
    lines = request.getfixturevalue(log).splitlines(keepends=True)
    events = lines[1:-1]
    for start in range(len(events)):
        kept = [*events[:start], '{"lost":4}\n', *events[start + 4 :]]
        status, output = trace([lines[0], *kept, end_line(len(kept) - 1).decode()])
        assert (status, "lost            4 events" in output) == (0, True), output


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(st.data())
def test_any_edit_gets_a_verdict(trace, written, family, tmp_path, data):
    header, *records = map(json.loads, data.draw(st.sampled_from([written, family])).splitlines())
    places = st.integers(0, len(records) - 1)
    fields = st.sampled_from(Event.__struct_fields__)
    values = st.sampled_from([None, -1, 1, 5, 10**30, 1e308, -1e308, "a", "error", *Kind])
    for source, target, field, value in data.draw(
        st.lists(st.tuples(places, places, fields, values))
    ):
        records.insert(target, records.pop(source))
        records[source] |= {field: value}
    edited = [json.dumps(record) + "\n" for record in (header, *records)]
    status, output = trace(edited, f"--perfetto={tmp_path / 'out'}")
    assert output.splitlines()[-1].startswith("FAILED" if status else "ok")
    assert "traceEvents" in json.loads((tmp_path / "out").read_text())


def test_events_and_fields_of_a_later_release_are_skipped(trace, lines):
    lines[1] = lines[1].replace("{", '{"tenant":"x",')
    lines.insert(2, lines[1].replace("admitted", "routed"))
    status, output = trace(lines)
    assert (status, "1 of the unknown event 'routed'" in output) == (0, True)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda text: text.replace('"version":1', '"version":2', 1), "log:1: .*format version 2"),
        (lambda text: text * 2, "another log begins here"),
        (lambda text: "", "log is empty"),
        (lambda text: "time,event\n", "log:1: not an event log"),
        (lambda text: '{"a":1}\n', "log:1: not an event log"),
        (lambda text: '[{"id":1,"model_name":"a"},' * 9000, "log:1: .*it is a trace file"),
        (lambda text: "[" * 100_000, "log:1: .*over 65536 characters"),
    ],
)
def test_what_cannot_be_judged_is_refused(trace, written, change, problem):
    status, output = trace(change(written))
    assert status == 2
    assert re.match(f"error: .*{problem}", output)


def test_the_timeline_nests_and_spares_the_log(trace, lines, written, tmp_path):
    assert trace(lines, f"--perfetto={tmp_path / 'log'}")[0] == 2
    assert (tmp_path / "log").read_text() == written
    assert trace(lines, f"--perfetto={tmp_path / 'out'}")[0] == 0
    stacks, slices = defaultdict(list), {}
    for record in json.loads((tmp_path / "out").read_text())["traceEvents"]:
        stack = stacks[record["pid"], record["tid"]]
        if record["ph"] == "B":
            stack.append(record)
        elif record["ph"] == "E":
            names = tuple(begin["name"] for begin in stack)
            slices[names] = record["ts"] - stack.pop()["ts"]
    assert not any(stacks.values())
    assert [slices["a #5", state] for state in ("running", "stopping")] == [1_000_000, 500_000]
    assert [path for path in slices if len(path) == 1] == [
        (name,) for name in ("a #2", "a #3", "e #1", "a #5", "e #4", "b #6", "b #7")
    ]


def test_quantiles_are_within_a_percent():
    latencies = Latencies()
    for number in range(1000):
        latencies.add(number / 1000)
    assert [latencies.quantile(q) for q in (0, 0.5, 0.99, 1)] == pytest.approx(
        [0, 0.499, 0.989, 0.999], rel=0.01
    )


def test_the_manual_s_log_keeps_the_contract():
    page = (DOCS / "reference/metrics-and-events.md").read_text()
    [log] = re.findall(r"```json\n(.*?)```", page, re.DOTALL)
    result = subprocess.run([*TERCET, "trace", "-"], input=log, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "1 client_left" in result.stdout
    assert "ok: no violation" in result.stdout


def test_the_manual_names_every_invariant_and_event():
    specification = (DOCS / "explanation/cancellation.md").read_text()
    assert [name for name in Invariant if f"| `{name}` |" not in specification] == []
    assert [
        name
        for name in Kind
        if f"`{name}`" not in (DOCS / "reference/metrics-and-events.md").read_text()
    ] == []


def test_latency_by_model_and_the_slowest_requests(trace, lines):
    rows = [" ".join(line.split()) for line in trace(lines, "--slowest=2")[1].splitlines()]
    start = rows.index("'e' request 1 2,000.00 2,000.00 2,000.00 2,000.00")
    assert rows[start + 1] == "queue 1 0.00 0.00 0.00 0.00"
    assert any(row.startswith("'b' request 2 ") and row.endswith(" 2,000.00") for row in rows)
    start = rows.index("slowest, in ms queued admitted request model outcome id")
    assert rows[start + 1].startswith("2,000.00 0.00 at 0.000 s 1 'e' done")
    assert rows[start + 1].endswith("slowest step: 'a', 1,000.00 (0.00 queued)")
    assert (rows[start + 2].split()[5:7], rows[start + 3]) == (["7", "'b'"], "")
    assert "slowest" not in trace(lines, "--slowest=0")[1]


def test_a_long_id_widens_only_its_own_row(trace, lines):
    first = find(lines, "admitted", 7)
    lines[first] = lines[first].replace("}", f',"id":"{"x" * 256}"}}')
    [long] = [row for row in trace(lines)[1].splitlines() if len(row) > 200]
    assert "x" * 256 in long


def test_a_compressed_log_is_named_as_such(written, tmp_path, capsys):
    (tmp_path / "log.gz").write_bytes(gzip.compress(written.encode()))
    assert main([str(tmp_path / "log.gz")]) == 2
    assert "it is compressed" in capsys.readouterr().err


def test_wall_clock_time_is_shown_where_the_log_has_it(trace, lines):
    first = find(lines, "admitted", 1)
    lines[first] = lines[first].replace("}", ',"wall_time":"2030-01-02T03:04:05.678901Z"}')
    status, output = trace(lines)
    assert (status, output.count("2030-01-02T03:04:05.678Z")) == (0, 3)
