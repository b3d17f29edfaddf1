"""Sequences, through real hosts and Triton's clients."""

import os
import signal

import numpy as np
import pytest

from tests.support import grpc
from tests.support.http import probe_body
from tests.support.repos import DECOUPLED, tensor, write_chain, write_model
from tests.support.scripts import run_script, write_script_model
from tests.support.server import serve, wait_for

CONTROLS = """
  control_input { name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }
  control_input { name: "END" control { kind: CONTROL_SEQUENCE_END fp32_false_true: [0, 1] } }
  control_input {
    name: "READY" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } }
  control_input { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_%s } }
"""
# It keeps a sum for each row of the batch, or for each id, as Triton's own examples do.
SUMS = """
import json, time
import triton_python_backend_utils as pb_utils
from journal import is_open, note

class TritonPythonModel:
    def initialize(self, args):
        self.by_row = "oldest" not in json.loads(args["model_config"])["sequence_batching"]
        self.sums = {}

    def execute(self, requests):
        return [self.answer(row, request) for row, request in enumerate(requests)]

    def answer(self, row, request):
        got = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        if not got["READY"].item():
            return pb_utils.InferenceResponse([])
        name = request.request_id()
        note("start", name, controls=repr([got[n].tolist() for n in ("START", "END", "ID")]))
        while "hold" in request.parameters() and not (is_open(name) or request.is_cancelled()):
            time.sleep(0.001)
        key = row if self.by_row else got["ID"].item()
        self.sums[key] = got["x"] + (0 if got["START"].item() else self.sums[key])
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", self.sums[key])])

    def sequence_ended(self, sequence_id, why):
        note("ended", str(sequence_id), why=why)
"""
STATE = """
  state { input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: [1]
          initial_state { data_type: TYPE_FP32 dims: [1] data_file: "first" name: "first" } }
"""
IMPLICIT = """
from journal import note

async def infer(x, before):
    return {"y": x + before, "after": x + before}

def sequence_ended(sequence_id, why):
    note("ended", str(sequence_id), why=why)
"""
ITERATIVE = """
import numpy as np
import triton_python_backend_utils as pb_utils
from journal import note

class TritonPythonModel:
    left = {}

    def execute(self, requests):
        for request in requests:
            key, sender = request.correlation_id(), request.get_response_sender()
            if request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                self.left[key] = request.inputs()[0].as_numpy().item()
            self.left[key] -= 1
            note("step", request.request_id())
            y = pb_utils.Tensor("y", np.array([[self.left[key]]], np.float32))
            sender.send(pb_utils.InferenceResponse([y]), flags=int(not self.left[key]))
            if self.left[key]:
                request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
"""
ONE = 'backend: "python"\n' + tensor("input", "x", dims="1") + tensor("output", "y", dims="1")


def sequencing(body, rows=2, idle=600):
    idle = f"max_sequence_idle_microseconds: {int(idle * 1e6)}"
    return f"max_batch_size: {rows}\nsequence_batching {{ {idle} {body} }}\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("sequences")
    write_model(root, "direct", ONE + sequencing(CONTROLS % "UINT64"), SUMS)
    oldest = "oldest { max_candidate_sequences: 4 }" + CONTROLS % "STRING"
    write_model(root, "oldest", ONE + sequencing(oldest), SUMS)
    write_model(root, "hasty", ONE + sequencing(CONTROLS % "UINT64", idle=0.05), SUMS)
    folder = write_model(root, "implicit", ONE + sequencing(STATE), IMPLICIT).parent
    (folder / "initial_state").mkdir()
    (folder / "initial_state/first").write_bytes(np.float32(100).tobytes())
    stepping = sequencing("iterative_sequence: true oldest { max_candidate_sequences: 4 }")
    write_model(root, "iterative", ONE + DECOUPLED + stepping, ITERATIVE)
    write_chain(root, "chain", "implicit")
    write_script_model(root, "caller")
    with serve(root, f"--event-log={root / 'events'}") as server:
        yield server
        server.wait_live(0)
        server.stop_and_trace(root / "events")


def start(server, model, sequence, x, flags="", request_id="", **parameters):
    parameters |= {"sequence_start": "S" in flags, "sequence_end": "E" in flags}
    shape = [1] if model == "chain" else [1, 1]
    return server.http.start(
        model, probe_body(request_id, [x], shape, sequence_id=sequence, **parameters)
    )


def add(server, *arguments, **options):
    return start(server, *arguments, **options).answer().data()[0]


@pytest.mark.parametrize(
    ("model", "a", "b", "first"),
    [("direct", 1, 2**64 - 1, 0), ("oldest", "a", "é", 0), ("implicit", 1, "1", 100)],
)
def test_sequences_keep_their_own_state(server, model, a, b, first):
    steps = [(a, 1, "S"), (b, 10, "S"), (b, 20, ""), (a, 2, "E"), (b, 30, "E"), (a, 5, "SE")]
    assert [add(server, model, *step) - first for step in steps] == [1, 10, 30, 3, 60, 5]
    assert server.metric("tercet_sequences_open", model=model) == 0


def test_control_inputs(server, name):
    add(server, "direct", 7, 1, "S", f"{name} first")
    add(server, "direct", 7, 1, "E", f"{name} last")
    assert server.events("start", f"{name} first")[0]["controls"] == "[[[1]], [[0.0]], [[7]]]"
    assert server.events("start", f"{name} last")[0]["controls"] == "[[[0]], [[1.0]], [[7]]]"


def test_a_grpc_stream_keeps_each_sequence_in_order(server):
    with grpc.connect(server) as client, grpc.streaming(client) as answers:
        for step in range(20):
            for sequence in (11, 12, 13):  # One more than there are slots.
                flags = {"sequence_start": step == 0, "sequence_end": step == 19}
                request = grpc.probe("direct", f"{sequence}", [[sequence]])
                client.async_stream_infer(**request, sequence_id=sequence, **flags)
        results = [answers.next() for _ in range(60)]
    for sequence in (11, 12, 13):
        sums = [r.as_numpy("y").item() for r in results if r.get_response().id == str(sequence)]
        assert sums == [sequence * step for step in range(1, 21)]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({}, "must specify a non-zero or non-empty correlation ID"),
        ({"sequence_id": 99}, "must specify the START flag on the first request"),
        ({"sequence_id": "text", "sequence_start": True}, "must be an integer from 1"),
    ],
)
def test_a_request_that_belongs_to_no_sequence(server, parameters, message):
    answer = server.http.infer("direct", probe_body(shape=[1, 1], **parameters))
    assert (answer.status, message in answer.error) == (400, True)


def test_a_cancel_ends_the_sequence_and_frees_its_slot(server, name):
    add(server, "direct", 21, 1, "S")
    add(server, "direct", 22, 1, "S")
    waiting = start(server, "direct", 23, 5, "SE")
    running = start(server, "direct", 21, 1, "", name, hold=True)
    server.wait_event("start", name)
    running.hang_up()
    assert waiting.answer().data() == [5]
    assert server.wait_event("ended", "21")["why"] == "cancelled"
    assert "was cancelled" in start(server, "direct", 21, 1).answer().error
    assert add(server, "direct", 22, 1, "E") == 2


def test_an_idle_sequence_ends_and_its_model_is_told(server):
    add(server, "hasty", 31, 1, "S")
    assert server.wait_event("ended", "31")["why"] == "timeout"
    assert "max_sequence_idle_microseconds" in start(server, "hasty", 31, 1).answer().error


def test_a_sequence_does_not_outlive_its_instance(server, name):
    add(server, "oldest", "doomed", 1, "S", name)
    os.kill(server.events("start", name)[0]["pid"], signal.SIGKILL)
    wait_for(lambda: server.metric("tercet_instance_restarts_total", model="oldest"))
    answer = start(server, "oldest", "doomed", 1).answer()
    assert (answer.status, "its state was lost" in answer.error) == (503, True)
    assert add(server, "oldest", "doomed", 2, "SE") == 2


def test_implicit_state_is_hidden_and_passes_through_an_ensemble(server):
    answer = start(server, "implicit", 41, 1, "SE").answer()
    assert [output["name"] for output in answer.json["outputs"]] == ["y"]
    assert [add(server, "chain", 42, 1, flags) for flags in ("S", "", "E")] == [101, 102, 103]


def test_a_model_can_drive_a_sequence(server):
    script = """
        steps = [call('implicit', x=[[1]], correlation_id=51, flags=f) for f in (1, 0, 2)]
        return [seen(step.exec()) for step in steps]
    """
    assert run_script(server, "caller", script) == [[[101]], [[102]], [[103]]]


def test_an_iterative_sequence_is_rescheduled_until_it_ends(server):
    events = server.http.infer("iterative", {"x": 3}, route="generate_stream").events
    assert [event["y"] for event in events] == [2, 1, 0]


def test_an_iterative_sequence_stops_when_its_caller_leaves(server, name):
    pending = server.http.start("iterative", {"x": 1e6, "id": name}, route="generate_stream")
    server.wait_event("step", name)
    pending.hang_up()
    server.wait_live(0)
    assert server.metric("tercet_sequences_open", model="iterative") == 0


RAGGED = """
import numpy as np

async def infer(x, ends):
    assert x.ndim == 1
    return np.repeat(np.diff(ends, prepend=0), np.diff(ends, prepend=0).astype(int)) * 100 + x
"""


def test_ragged_batches(tmp_path):
    config = tensor("input", "x", extra="allow_ragged_batch: true") + tensor("output", "y")
    config += """
        max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 60000000 }
        batch_input { kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ends"
                      data_type: TYPE_FP32 source_input: "x" }
        batch_output { kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "y" source_input: "x" }
    """
    write_model(tmp_path, "ragged", config, RAGGED)
    with serve(tmp_path) as server:
        bodies = [probe_body(x=x, shape=[1, len(x)]) for x in ([1], [2, 3, 4])]
        pending = [server.http.start("ragged", body) for body in bodies]
        assert [each.answer().data() for each in pending] == [[101], [302, 303, 304]]
