"""`tercet.Worker`: what a Python program's handler may do, and what it is told."""

import asyncio
import re
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import trio
from tritonclient.grpc.model_config_pb2 import ModelConfig

import tercet
from tests.server.workers.support import (
    ECHO,
    PYTHON,
    TOKEN,
    Probe,
    probing,
    program,
    running,
    wait_instances,
    worker_port,
)
from tests.support.grpc import CANCEL_STYLES, address, probe
from tests.support.http import Client, probe_body
from tests.support.server import wait_for

LOOPS = pytest.mark.parametrize("loop", ["trio", "asyncio"])
ONE = np.ones(1, np.float32)


@LOOPS
def test_a_cancel_is_the_loops_own(front, name, loop):
    with probing(name, front, loop=loop) as handler:
        wait_instances(front, name, 1)
        for style in ("cancel_future", "stop_stream"):
            ready = lambda style=style: handler.wait_started(style)  # noqa: E731
            with CANCEL_STYLES[style](address(front), probe(name, style, hold=True), ready):
                handler.wait_cancelled(style)
        assert front.http.infer(name, probe_body("late", hold=True, deadline_ms=50)).status == 504
        front.wait_live(0, model=name)
        assert handler.cancelled == handler.started


@LOOPS
def test_a_reader_that_stops_holds_the_handler_and_one_that_leaves_closes_it(front, name, loop):
    sent, closed = [], threading.Event()

    async def flood(request, context):
        try:
            while True:
                sent.append(None)
                yield {"tensors": {"y": np.zeros(50_000, np.uint8)}}
        finally:
            closed.set()

    with program(front, loop=loop) as worker:
        worker.register(flood, model=name)
        worker.start()
        wait_instances(front, name, 1)
        pending = front.http.start(name, {}, route="generate_stream")
        wait_for(lambda: b'"blocked"' in tree(front))
        assert not closed.wait(0.1)
        pending.hang_up()
        wait_for(closed.is_set)
        assert len(sent) < 200


def tree(server):
    return Client(server.ports["metrics"]).get("/debug/tree").body


@LOOPS
def test_a_handler_calls_other_models_and_its_cancel_reaches_them(front, name, loop):
    async def caller(request, context):
        arguments = (request["parameters"].get("callee", f"{name}_leaf"), request["tensors"])
        async with context.stream(*arguments, parameters=request["parameters"]) as responses:
            async for outputs in responses:
                yield {"tensors": {"y": outputs["y"] + 1}}

    with program(front, loop=loop) as worker:
        worker.register(caller, model=name)
        worker.register(leaf := Probe(), model=f"{name}_leaf")
        worker.start()
        for model in (name, f"{name}_leaf"):
            wait_instances(front, model, 1)
        assert front.http.infer(name, probe_body()).data() == [2]
        assert front.http.infer(name, probe_body(callee="absent")).status == 404
        pending = front.http.start(name, probe_body("held", hold=True))
        leaf.wait_started("held")
        pending.hang_up()
        leaf.wait_cancelled("held")


@LOOPS
def test_a_handler_can_clean_up_after_its_cancel(front, name, loop):
    cleaned = []

    async def call(context, **parameters):
        async with context.stream(f"{name}_leaf", {"x": ONE}, parameters=parameters) as responses:
            return [outputs async for outputs in responses]

    async def caller(request, context):
        try:
            yield await call(context, hold=True)
        finally:
            with trio.CancelScope(shield=True) if loop == "trio" else nullcontext():
                cleaned.append(await call(context))

    with program(front, loop=loop) as worker:
        worker.register(caller, model=name)
        worker.register(leaf := Probe(), model=f"{name}_leaf")
        worker.start()
        for model in (name, f"{name}_leaf"):
            wait_instances(front, model, 1)
        pending = front.http.start(name, probe_body("held"))
        wait_for(lambda: leaf.started)
        pending.hang_up()
        wait_for(lambda: cleaned and leaf.cancelled)
        assert (len(leaf.started), len(leaf.cancelled)) == (2, 1)


@pytest.fixture(scope="module")
def yielding(front):
    """Its two models yield whatever the test has put in the list."""
    items = []

    async def handler(request, context):
        for item in items:
            yield item

    with program(front) as worker:
        worker.register(handler, model="many")
        worker.register(handler, model="one", config=ModelConfig().SerializeToString())
        worker.start()
        for model in ("many", "one"):
            wait_instances(front, model, 1)
        yield items


@pytest.mark.parametrize(
    ("model", "items", "status", "words"),
    [
        ("one", [{"tensors": {"y": ONE}}], 200, '"data":[1.0]'),
        ("one", [], 500, "must yield exactly once"),
        ("one", [{}, {}], 500, "must yield exactly once"),
        ("many", [], 400, "gave no responses"),
        ("many", [{}, {}], 400, "gave several responses"),
        ("many", [ONE], 500, "expected a dict with `tensors`, got ndarray"),
        ("many", [{"y": ONE}], 500, "unknown field `y`"),
        ("many", [{"tensors": {"y": [1]}}], 500, "in tensor 'y'"),
        ("many", [{"tensors": {"y": ONE * 1j}}], 500, "dtype is not supported"),
        ("many", [{"parameters": {"n": 2**70}}], 500, "malformed"),
        ("many", [{"parameters": {"n": "\udc80"}}], 500, "malformed"),
        ("many", [{"parameters": {"n": None}}], 500, "malformed"),
        ("many", [{"parameters": {"n": np.float32(0.5), "m": np.int64(3)}}], 200, '"n":0.5,"m":3'),
        ("many", [{"tensors": {"y": np.zeros(17 << 20, bool)}}], 500, "--worker-max-message-size"),
    ],
)
def test_what_a_handler_yields(front, yielding, model, items, status, words):
    yielding[:] = items
    answer = front.http.infer(model, {"inputs": []})
    assert (answer.status, words in answer.body.decode()) == (status, True), answer.body
    assert front.metric("tercet_remote_instances", model=model) == 1


def test_a_request_that_is_too_large_for_the_link_fails_alone(front, yielding):
    yielding[:] = [{}]
    size = 17 << 20
    header = (
        b'{"inputs":[{"name":"x","datatype":"UINT8","shape":[%d],'
        b'"parameters":{"binary_data_size":%d}}]}' % (size, size)
    )
    headers = {"Inference-Header-Content-Length": len(header)}
    answer = front.http.infer("one", header + bytes(size), headers)
    assert (answer.status, "--worker-max-message-size" in answer.error) == (400, True)
    assert front.http.infer("one", {"inputs": []}).status == 200


def test_an_input_that_is_given_twice_is_refused(front, yielding):
    body = {"inputs": probe_body()["inputs"] * 2}
    assert "already exists" in front.http.infer("one", body).error


def test_the_example_in_the_docs(front):
    page = (ECHO.parents[1] / "guides/workers.md").read_text()
    [code] = re.findall(r"```python\n(.*?)```", page, re.S)
    body = {"inputs": [{"name": "x", "datatype": "INT32", "shape": [1], "data": [10]}]}
    with running(*PYTHON, "-c", code.replace("127.0.0.1:8003", worker_port(front))):
        wait_instances(front, "count", 1)
        events = front.http.infer("count", body, route="infer_stream").events
    assert [event["outputs"][0]["data"] for event in events] == [[10], [11], [12]]


def test_to_cancel_serve_cancels_its_handlers(front, name):
    async def main():
        worker = tercet.Worker(worker_port(front), token=TOKEN)
        worker.register(handler := Probe(), model=name)
        serving = asyncio.create_task(worker.serve())
        await asyncio.to_thread(wait_instances, front, name, 1)
        pending = front.http.start(name, probe_body("held", hold=True))
        await asyncio.to_thread(handler.wait_started, "held")
        serving.cancel()
        await asyncio.wait([serving])
        return serving.cancelled(), handler.cancelled, pending.answer().status

    assert asyncio.run(main()) == (True, ["held"], 503)


async def not_a_generator(request, context):
    await trio.lowlevel.checkpoint()


def not_async(request, context):
    yield {}


@pytest.mark.parametrize(
    ("handler", "options", "words"),
    [
        (not_a_generator, {}, "async generator"),
        (not_async, {}, "async generator"),
        (Probe(), {"model": "a/b"}, "cannot be a model's name"),
        (Probe(), {"model": "taken"}, "already registered"),
        (Probe(), {"config": b"\xff"}, "not a serialized ModelConfig"),
        (Probe(), {"config": {"name": "m"}}, "a ModelConfig or its bytes"),
        (Probe(), {"config": ModelConfig(name="other")}, "is for model 'other'"),
        (Probe(), {"config": ModelConfig(input=[{"name": "x"}])}, "data_type"),
        (Probe(), {"concurrency": 0}, "concurrency"),
        (Probe(), {"concurrency": 2.5}, "concurrency"),
    ],
)
def test_a_mistake_in_register_is_raised_at_once(handler, options, words):
    worker = tercet.Worker("127.0.0.1:1", token=TOKEN)
    worker.register(Probe(), model="taken")
    with pytest.raises((TypeError, ValueError), match=words):
        worker.register(handler, **{"model": "m"} | options)
