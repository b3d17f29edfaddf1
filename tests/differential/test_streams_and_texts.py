"""Streams' flags, statistics and error texts, beside a real Triton."""

import re

import grpc
import numpy as np
import pytest
from tritonclient.grpc.service_pb2 import ModelInferRequest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests.support.http import Client
from tests.support.repos import DECOUPLED, X_TO_Y, step, tensor, write_ensemble, write_model
from tests.support.server import PATIENCE, wait_for

MODEL = """
import time
import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def y(value):
    return pb_utils.InferenceResponse([pb_utils.Tensor("y", np.array(value, np.float32))])

class TritonPythonModel:
    def execute(self, requests):
        return self.answer(requests, [r.inputs()[0].as_numpy() for r in requests])

    def answer(self, requests, xs):
        %s
"""
STREAM = """for request, [count] in zip(requests, xs):
            sender = request.get_response_sender()
            for n in range(int(count)):
                sender.send(y([n]), FINAL if %s and n == count - 1 else 0)
            if not %s:
                time.sleep(%s)
                sender.send(flags=FINAL)"""
TEXT = tensor("input", "s", "STRING", extra="optional: true")
TRUTH = tensor("input", "b", "BOOL", extra="optional: true")
MODELS = {
    "plain": (X_TO_Y + TEXT + TRUTH, "return [y(x) for x in xs]"),
    "slow": (X_TO_Y, "time.sleep(0.1); return [y(x) for x in xs]"),
    "batched": (X_TO_Y + "max_batch_size: 4", "return [y(x) for x in xs]"),
    "marks_last": (X_TO_Y + DECOUPLED, STREAM % (True, True, 0)),
    "ends_apart": (X_TO_Y + DECOUPLED, STREAM % (False, False, 0)),
    "ends_late": (X_TO_Y + DECOUPLED, STREAM % (False, False, 1)),
}
# An ensemble's flags depend on which ends first, so here one always ends well before the other.
CHAINS = {
    "into_slow": ("ends_apart", "slow"),
    "marked_into_slow": ("marks_last", "slow"),
    "late_into_plain": ("ends_late", "plain"),
    "counted": ("batched", "batched"),
}


@pytest.fixture(scope="module")
def servers(start_both, tmp_path_factory):
    root = tmp_path_factory.mktemp("differential")
    for name, (config, code) in MODELS.items():
        write_model(root, name, f'backend: "python"\n{config}', MODEL % code)
    for name, (first, second) in CHAINS.items():
        tensors = X_TO_Y + "max_batch_size: 4\n" * (name == "counted")
        write_ensemble(root, name, [step(first, "x", "t"), step(second, "t", "y")], tensors)
    return start_both(root)


def stream(server, model, count, empty_final):
    """Each response's values and final flag, until the server ends the stream."""
    request = ModelInferRequest(
        model_name=model,
        inputs=[{"name": "x", "datatype": "FP32", "shape": [1]}],
        raw_input_contents=[np.float32(count).tobytes()],
        parameters={"triton_enable_empty_final_response": {"bool_param": empty_final}},
    )
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        replies = GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]), PATIENCE)
        return [
            (
                reply.error_message,
                [np.frombuffer(y, "f").tolist() for y in reply.infer_response.raw_output_contents],
                reply.infer_response.parameters["triton_final_response"].bool_param,
            )
            for reply in replies
        ]


@pytest.mark.parametrize("empty_final", [False, True])
@pytest.mark.parametrize(
    ("model", "count"),
    [
        ("plain", 1),
        ("marks_last", 1),
        ("marks_last", 3),
        ("ends_apart", 0),
        ("ends_apart", 3),
        ("into_slow", 0),
        ("into_slow", 3),
        ("marked_into_slow", 3),
        ("late_into_plain", 3),
    ],
)
def test_a_streams_final_flag(servers, model, count, empty_final):
    ours, theirs = (stream(server, model, count, empty_final) for server in servers)
    assert ours == theirs


def x_of(shape, datatype="FP32", name="x"):
    return {"name": name, "datatype": datatype, "shape": shape, "data": [1] * np.prod(shape)}


def counts(value):
    """Without the times."""
    if isinstance(value, dict):
        return {key: counts(v) for key, v in value.items() if key not in ("ns", "last_inference")}
    return [counts(item) for item in value] if isinstance(value, list) else value


def test_statistics(servers):
    def statistics(http, model):
        [found] = counts(http.get(f"/v2/models/{model}/stats").json["model_stats"])
        return found

    found = []
    for http in (Client(server.http_port) for server in servers):
        for model, rows in [("counted", 1), ("counted", 3), ("counted", 3), ("batched", 2)]:
            assert http.infer(model, {"inputs": [x_of([rows, 2])]}).status == 200
        # Triton counts a request just after it has answered.
        wait_for(lambda http=http: statistics(http, "batched")["execution_count"] == 7)
        wait_for(lambda http=http: statistics(http, "counted")["inference_count"] == 7)
        found.append([statistics(http, model) for model in ("counted", "batched")])
    assert found[0] == found[1]


def words(server, model, body, route):
    """Tercet may leave out the request's id, and go on where Triton's sentence ends."""
    error = Client(server.http_port).infer(model, body, route=route).error
    return re.sub(r"\[request id: .*?\] ", "", error).rstrip(". ")


@pytest.mark.parametrize(
    "body",
    [
        b'{"x": 1, "x": 2}',
        b'{"x": 1, "parameters": {"x": 2}}',
        b'{"parameters": {"x": 2}, "x": 1}',
        b'{"x": "a", "s": 1}',
        b'{"s": 1, "x": "a"}',
        b'{"b": 1, "s": 1, "x": "a"}',
        b'{"p": [1], "s": 1}',
        b'{"x": {"a": 1}}',
        b'{"x": 1, "p": null}',
        b'{"x": 1, "id": 1}',
        b'{"x": 1, "parameters": 1}',
        b'{"x": 1, "parameters": {"p": {"a": 1}}}',
        b'{"x": 1, "parameters": {"parameters": {"a": 1}}}',
        b'{"x": 1, "parameters": {"s": 1}}',
    ],
)
def test_generates_errors_begin_with_tritons_words(servers, body):
    ours, theirs = (words(server, "plain", body, "generate") for server in servers)
    assert ours.startswith(theirs), (ours, theirs)


@pytest.mark.parametrize(
    ("model", "body"),
    [
        ("absent", {"inputs": [x_of([1])]}),
        ("slow/versions/2", {"inputs": [x_of([1])]}),
        ("marks_last", {"inputs": [x_of([1])]}),
        ("slow", {"inputs": []}),
        ("slow", {"inputs": [x_of([1], name="z")]}),
        ("slow", {"inputs": [x_of([1])] * 2}),
        ("slow", {"inputs": [x_of([1], "INT32")]}),
        ("slow", {"inputs": [x_of([1, 1])]}),
        ("slow", {"inputs": [x_of([1]) | {"data": ["a"]}]}),
        ("slow", {"inputs": [x_of([1])], "outputs": [{"name": "z"}]}),
        ("slow", {"inputs": [x_of([1])], "parameters": {"p": []}}),
        ("batched", {"inputs": [x_of([5, 1])]}),
    ],
)
def test_infers_errors_begin_with_tritons_words(servers, model, body):
    ours, theirs = (words(server, model, body, "infer") for server in servers)
    assert ours.startswith(theirs), (ours, theirs)
