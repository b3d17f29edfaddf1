"""The lab's files: the simulator's scenarios, those that `tercet stress` saves, and event logs."""

import io
import json
import re
from contextlib import redirect_stdout
from pathlib import Path

from tercet.model_repo.ipc.problems import LoadError
from tercet.server.cli import trace
from tercet.server.lab.simulate.run import Variant, simulate
from tercet.server.lab.simulate.setup import load_setup
from tercet.server.lab.simulate.source import BUILT_IN
from tercet.server.lab.simulate.workload import check_size
from tercet.server.lab.stress import saved
from tercet.server.lab.stress.client import StressError
from tercet.server.settings.policies import find_order, find_policy
from tercet.server.telemetry.event_log import EventLogError, end_line, event_line, header_line
from tests.fuzz.http import examples
from tests.fuzz.support import Target, as_file

_MANUAL = Path(__file__).parents[2] / "docs/explanation/simulator.md"
# The manual's scenario has no child calls, sequences or reloads.
_CONVERSATION = b"""format = 1
duration_s = 10
models = [
  { name = "talk", service_ms = 20, max_sequences = 8, max_batch_size = 4, calls = ["lookup"] },
  { name = "lookup", service_ms = { kind = "exponential", mean = 30 } },
]
callers = [{ model = "talk", rate = 5, sequence_length = 4, read_ms = 100, patience_ms = 800 }]
faults = [{ kind = "reload", model = "talk", at_s = 0.5 }]
"""


def check_scenario(data):
    if b"repository" in data:  # It would read whatever folder that names.
        return False
    with as_file(data) as path:
        try:
            check_size(load_setup(path), 1)
        except LoadError as error:
            return not str(error)
    return True


def scenario_seeds():
    yield BUILT_IN.read_bytes()
    yield _CONVERSATION
    yield from re.findall(rb"(?s)```toml\n(.*?)```", _MANUAL.read_bytes())


def check_replay(data):
    with as_file(data) as path:
        try:
            callers = saved.load(path).scenario
        except StressError:
            return False
    for caller in callers:
        assert "inputs" in json.loads(saved.request_json(caller))
    return True


def replay_seeds():
    for tensor, values in examples():
        entry = {"name": "x", "datatype": tensor.datatype, "shape": tensor.shape, "data": values}
        caller = {"inputs": [entry], "outputs": ["y"], "manner": "wait", "ms": 5, "binary": True}
        yield json.dumps({"format": saved.FORMAT, "callers": [caller]}).encode()


def check_event_log(data):
    """Any file is judged or refused, its report can be printed, and its timeline is JSON."""
    with as_file(data) as log, as_file(b"") as timeline, redirect_stdout(io.StringIO()) as output:
        try:
            status = trace._trace(str(log), timeline, 5, show_all=True)
        except EventLogError:
            return False
        assert "traceEvents" in json.loads(timeline.read_bytes())
    output.getvalue().encode()
    return status == 0


def event_log_seeds():
    """The histories of a few callers, from each scenario."""
    for text in scenario_seeds():
        text = re.sub(rb"(responses|sequence_length) = \d+", rb"\1 = 2", text)
        text = re.sub(rb"rate = \d+", b"rate = 1", text)
        with as_file(text) as path:
            setup = load_setup(path)
        for policy in ("structured", "none"):
            events = []
            variant = Variant(find_policy(policy), find_order("fifo"), 1)
            simulate(setup, 0, variant, events.append)
            for root in [event.request for event in events if event.parent is None][::25][:4]:
                own = [event_line(e) for e in events if root in (e.request, e.parent)]
                yield b"".join([header_line(), *own, end_line(len(own))])
    yield b"".join([header_line(), *own[:2], b'{"lost":2}\n', *own[4:]])


TARGETS = {
    "scenario": Target(check_scenario, scenario_seeds),
    "stress-replay": Target(check_replay, replay_seeds),
    "event-log": Target(check_event_log, event_log_seeds),
}
