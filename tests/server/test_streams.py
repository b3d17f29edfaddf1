"""Streaming models, over server-sent events."""

import json

import pytest

from tests.support import repos
from tests.support.http import probe_body
from tests.support.repos import DECOUPLED, X_TO_Y, write_model
from tests.support.server import serve, wait_for

MIB = 1 << 18  # In FP32 elements.

NATIVE = """
    import numpy as np, tercet
    from journal import note

    async def infer(x, context: tercet.Context):
        [name], options = context.request_ids, context.parameters
        try:
            for number in range(options.get("count", 3)):
                if number == options.get("fail_at"):
                    raise tercet.InferenceError("the probe failed", tercet.Code.INTERNAL)
                yield np.full(options.get("size", 1), number)
                note("sent", name)
        finally:
            note("finally", name)
"""
ASYNC = """
    import asyncio
    import triton_python_backend_utils as pb_utils
    from journal import is_open, note

    class TritonPythonModel:
        async def execute(self, requests):
            [request] = requests
            note("start", request.request_id())
            while not is_open(request.request_id()):
                await asyncio.sleep(0.001)
            y = pb_utils.Tensor("y", request.inputs()[0].as_numpy())
            request.get_response_sender().send(pb_utils.InferenceResponse([y]), flags=1)
"""
# Runs the statement that the request brings.
SCRIPTED = """
    import json, threading
    import numpy as np, triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            y = pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([7]))])
            send = requests[0].get_response_sender().send
            scope = {"send": send, "y": y, "Timer": threading.Timer}
            exec(json.loads(requests[0].parameters())["do"], scope)
            return scope.get("result")
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    repos.write_probe(root, "producer", "producer")
    repos.write_probe(root, "consumer")
    write_model(root, "native", X_TO_Y, NATIVE)
    write_model(root, "async", X_TO_Y + DECOUPLED + repos.parameter("cancel_grace_ms", 20), ASYNC)
    write_model(root, "scripted", X_TO_Y + DECOUPLED, SCRIPTED)
    write_model(root, "single", X_TO_Y, SCRIPTED)
    repos.write_chain(root, "chain", "producer", "consumer", limit=4)
    repos.write_chain(root, "twice", "producer", "producer", limit=1)
    return root


@pytest.fixture(scope="module")
def server(root):
    with serve(root) as server:
        yield server


@pytest.fixture(autouse=True)
def nothing_is_left(server):
    yield
    server.wait_live(0)


def start(server, model, name="", **parameters):
    return server.http.start(model, {"id": name, "x": 1} | parameters, route="generate_stream")


def values(pending):
    return [event.get("y", event.get("error")) for event in pending.answer().events]


@pytest.mark.parametrize("count", [0, 1, 50])
@pytest.mark.parametrize(
    ("model", "thread"),
    [("producer", False), ("producer", True), ("native", False), ("chain", True)],
)
def test_responses_come_in_order(server, model, thread, count):
    assert values(start(server, model, count=count, thread=thread)) == list(range(count))


def test_the_shapes_of_events(server):
    answer = start(server, "producer", "r", count=1, size=2).answer()
    assert answer.headers["Content-Type"] == "text/event-stream; charset=utf-8"
    head = {"id": "r", "model_name": "producer", "model_version": "1"}
    assert answer.events == [head | {"y": [0, 0]}]
    whole = server.http.infer("producer", probe_body("r", count=1), route="infer_stream")
    output = {"name": "y", "datatype": "FP32", "shape": [1], "data": [0]}
    assert whole.events == [head | {"outputs": [output]}]
    assert values(start(server, "consumer")) == [1]


def test_errors_in_mid_stream(server):
    assert values(start(server, "producer", fail_at=1)) == [0, "the probe failed", 2]
    assert values(start(server, "native", fail_at=1)) == [0, "the probe failed"]
    assert values(start(server, "chain", fail_at=1))[-1] == "in ensemble 'chain', the probe failed"
    assert start(server, "producer", fail_at=0).answer().status == 500


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"x": [1, 2], "parameters": {"count": 1}}, 200, ""),
        ({"x": 1, "count": 2}, 400, "generate expects model to produce exactly 1 response"),
        ({"x": 1, "count": 0}, 400, "generate expects model to produce exactly 1 response"),
        ({"x": 1, "parameters": {"x": 2}}, 400, "input 'x' already exists in request"),
        (b'{"x": 1, "x": 2}', 400, "'x' is given twice"),
        ({"x": "one"}, 400, "non-number as"),
        ({"x": 1, "parameters": 1}, 400, "Expected JSON object for keyword: 'parameters'"),
        ({"x": 1, "stop": ["."]}, 400, "parameter 'stop' has invalid type"),
        ({}, 400, "missing required input(s) ['x']"),
    ],
)
def test_generate(server, body, status, words):
    answer = server.http.infer("producer", body, route="generate")
    assert answer.status == status
    assert words in answer.error if words else answer.json["y"] == 0


@pytest.mark.parametrize(
    ("model", "statement", "expected"),
    [
        ("scripted", "send(y); send(y, 1)", [7, 7]),
        ("scripted", "Timer(0.01, send, (y, 1)).start()", [7]),
        ("scripted", "send(y)", [7, "dropped the request"]),
        ("scripted", "cycle = [send]; cycle.append(cycle)", ["dropped the request"]),
        ("scripted", "send()", ["must be provided when the response flags is set to zero"]),
        ("scripted", "send(y, 2)", ["Unsupported flag"]),
        ("scripted", "result = [y]", ["execute function must return None"]),
        ("single", "send(y, 1)", [7]),
        ("single", "send(y); send(flags=1); result = [None]", [7]),
        ("single", "send(y); send(y)", [7]),
        ("single", "send(flags=1)", ["cannot send complete final before sending a response"]),
    ],
)
def test_uses_and_misuses_of_the_sender(server, model, statement, expected):
    found = values(start(server, model, do=statement))
    for value, wanted in zip(found, expected, strict=True):
        assert wanted in value if isinstance(wanted, str) else value == wanted


def test_a_send_after_the_end_raises_in_the_model(server):
    assert values(start(server, "scripted", do="send(y, 1); send(y)")) == [7]
    assert wait_for(lambda: "Response sender has been closed" in server.output)


def test_decoupled_coroutines_overlap(server, name):
    first, second = (start(server, "async", f"{name}{letter}") for letter in "ab")
    for letter, pending in [("b", second), ("a", first)]:
        server.wait_event("start", f"{name}a")
        server.let_go(f"{name}{letter}")
        assert values(pending) == [1]


def test_grace_cancels_a_coroutine_without_replacing_its_process(server, name):
    pending = start(server, "async", name)
    server.wait_event("start", name)
    pending.hang_up()
    server.wait_live(0)
    assert "interrupted work" in server.output
    assert server.metric("tercet_instance_restarts") == 0


def test_a_blocking_model_feeds_itself(server):
    assert values(start(server, "twice", count=20)) == list(range(20)) * 20


@pytest.mark.parametrize(("model", "last"), [("producer", "cancelled"), ("native", "finally")])
def test_a_hang_up_wakes_a_producer_that_waits_for_its_reader(server, name, model, last):
    pending = start(server, model, name, count=10**6, size=MIB)
    response = pending.connection.getresponse()
    assert json.loads(response.readline().removeprefix(b"data: "))["y"][0] == 0
    response.close()
    pending.hang_up()
    server.wait_event(last, name)
    assert len(server.events("sent", name)) < 20


def test_a_slow_consumer_holds_the_producer_back(server, name):
    pending = start(server, "chain", name, count=500, consumer="hold")
    server.wait_event("start", name, "consumer")
    wait_for(lambda: len(server.events("sent", name)) >= 8)
    assert values(start(server, "native")) == [0, 1, 2]
    assert len(server.events("sent", name)) < 12
    pending.hang_up()
    server.wait_event("cancelled", name, "producer")


@pytest.mark.parametrize("model", ["producer", "chain"])
def test_a_stalled_reader_is_cancelled(root, name, model):
    with serve(root, "--slow-reader-timeout-secs=1") as server:
        pending = start(server, model, name, count=10**6, size=MIB)
        server.wait_event("cancelled", name, "producer")
        assert server.metric("tercet_request_outcomes", model=model, cause="slow_reader") == 1
        assert len(server.events("sent", name)) < 20
        pending.hang_up()
