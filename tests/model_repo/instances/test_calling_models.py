"""Models that call models, through real hosts: Triton's scripting, and the native context."""

import signal

import pytest

from tests.support.http import probe_body
from tests.support.repos import DECOUPLED, X_TO_Y, write_chain, write_model, write_probe
from tests.support.scripts import run_script, start_script, value_of, write_script_model
from tests.support.server import check, serve, wait_for

NATIVE = """
import trio
import tercet
from journal import note

async def infer(x, context: tercet.Context):
    model, passed = context.parameters["callee"], context.parameters
    if context.parameters.get("stream"):
        async with context.stream(model, {"x": x}, parameters={"count": 10_000}) as responses:
            async for outputs in responses:
                if outputs["y"][0] == 2:
                    return outputs["y"]
    with trio.move_on_after(context.parameters.get("patience", 60)):
        return (await context.infer(model, {"x": x}, parameters=passed))["y"] + 1
    return x * 0
"""
BATCHER = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        name = "+".join(sorted(request.request_id() for request in requests))
        x = pb_utils.Tensor("x", np.ones(1, np.float32))
        pb_utils.InferenceRequest(
            model_name="leaf", request_id=name, inputs=[x], requested_output_names=["y"],
            parameters={"leaf": "hold"},
        ).exec()
        y = pb_utils.Tensor("y", np.ones((1, 1), np.float32))
        return [pb_utils.InferenceResponse([y]) for _ in requests]
"""
SCRIPT_CALL = """
import json
def ask(model, script):
    response = call(model, parameters={"script": script}).exec()
    if response.has_error():
        return seen(response)
    return json.loads(response.output_tensors()[0].as_numpy()[0])
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("callers")
    write_probe(root, "leaf")
    write_probe(root, "producer", "producer")
    write_chain(root, "chain", "leaf", "leaf")
    write_script_model(root, "sync")
    write_script_model(root, "other")
    write_script_model(root, "async", asynchronous=True)
    write_model(root, "native", X_TO_Y, NATIVE)
    pairs = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
    write_model(root, "batcher", X_TO_Y + pairs, BATCHER)
    with serve(root, f"--event-log={root / 'events'}") as server:
        yield server
        server.wait_live(0)
        server.stop_and_trace(root / "events")


def hold(name):
    return f"call('leaf', {name!r}, parameters={{'leaf': 'hold'}})"


@pytest.mark.parametrize("callee", ["leaf", "chain"])
def test_exec(server, callee):
    assert run_script(server, "sync", f"return seen(call({callee!r}, x=[1, 2]).exec())") == [1, 2]


def test_async_exec_runs_calls_side_by_side(server, name):
    script = f"""
        import asyncio
        stream = call('producer', {name!r}, parameters={{'count': 1, 'hold': True}})
        calls = [{hold(name)}.async_exec(), stream.async_exec(decoupled=True)]
        response, responses = await asyncio.gather(*calls)
        return [seen(response), [seen(r) for r in responses]]
    """
    pending = start_script(server, "async", script)
    server.wait_event("start", name, "leaf")
    server.wait_event("start", name, "producer")
    server.let_go(name)
    assert value_of(pending) == [[1], [[0], None]]


def test_a_stream_ends_with_an_empty_response(server):
    script = "return [seen(r) for r in call('producer').exec(decoupled=True)]"
    assert run_script(server, "sync", script) == [[0], [1], [2], None]


def test_an_ordinary_model_can_be_read_as_a_stream(server):
    script = "return [seen(r) for r in call('leaf').exec(decoupled=True)]"
    assert run_script(server, "sync", script) == [[1]]


def test_the_child_gets_what_the_request_says(server):
    inner = (
        "return [request.request_id(), request.correlation_id(), request.flags(), "
        "request.timeout(), request.parameters().count('extra')]"
    )
    script = f"""
        options = dict(correlation_id=7, flags=3, timeout=60_000_000, model_version=1)
        made = call('other', 'id', parameters={{'script': {inner!r}, 'extra': 1}}, **options)
        return made.exec().output_tensors()[0].as_numpy()[0].decode()
    """
    assert run_script(server, "sync", script) == '["id", 7, 3, 60000000, 2]'


@pytest.mark.parametrize(
    ("made", "code", "message"),
    [
        ("call('nobody')", "NOT_FOUND", "'nobody' is not found"),
        ("call('leaf', model_version=9)", "NOT_FOUND", "version 9"),
        ("call('leaf', x=[[1]])", "INVALID_ARG", "unexpected shape for input 'x'"),
        ("call('leaf', requested_output_names=['z'])", "INVALID_ARG", "output 'z'"),
        ("call('producer')", "INTERNAL", "decoupled"),
        ("call('other', parameters={'script': '1 / 0'})", "INTERNAL", "ZeroDivisionError"),
    ],
)
def test_a_childs_error_has_its_code(server, made, code, message):
    error = run_script(server, "sync", f"return seen({made}.exec())")
    assert error["code"] == code
    assert message in error["message"]


@pytest.mark.parametrize("model", ["sync", "async", "thread", "native"])
def test_a_hang_up_reaches_the_child(server, name, model):
    if model == "native":
        pending = server.http.start(model, probe_body(name, callee="leaf", leaf="hold"))
    elif model == "async":
        pending = start_script(server, model, f"await {hold(name)}.async_exec()")
    elif model == "sync":
        pending = start_script(server, model, f"{hold(name)}.exec()")
    else:
        script = f"import threading; t = threading.Thread(target={hold(name)}.exec)"
        pending = start_script(server, "sync", script + "; t.start(); t.join()")
    server.wait_event("start", name, "leaf")
    pending.hang_up()
    server.wait_event("cancelled", name, "leaf")
    server.wait_live(0)


def test_a_cancelled_parent_is_told_and_starts_no_other_child(server, name):
    script = f"""
        first = seen({hold(name)}.exec())
        second = seen(call('leaf', 'late {name}').exec())
        note('saw', {name!r}, codes=[first['code'], second['code']], told=request.is_cancelled())
    """
    pending = start_script(server, "sync", script)
    server.wait_event("start", name, "leaf")
    pending.hang_up()
    saw = server.wait_event("saw", name)
    assert (saw["codes"], saw["told"]) == (["CANCELLED", "CANCELLED"], True)
    assert not server.events(request_id=f"late {name}")


def test_a_child_inherits_the_deadline(server, name):
    pending = start_script(server, "sync", f"{hold(name)}.exec()", deadline_ms=2000)
    server.wait_event("start", name, "leaf")
    assert pending.answer().status == 504
    server.wait_event("cancelled", name, "leaf")


def test_a_batchs_child_is_cancelled_once_all_have_left(server):
    first, second = (server.http.start("batcher", probe_body(n, shape=[1, 1])) for n in "ab")
    server.wait_event("start", "a+b", "leaf")
    first.hang_up()
    wait_for(
        lambda: server.metric("nv_inference_request_failure", model="batcher", reason="CANCELED")
    )
    assert server.metric("nv_inference_request_failure", model="batcher") == 1
    assert run_script(server, "sync", "return 1") == 1  # Time for a cancel to have arrived.
    assert not server.events("cancelled", "a+b")
    second.hang_up()
    server.wait_event("cancelled", "a+b")


@pytest.mark.parametrize("how", ["responses.cancel(); rest = list(responses)", "del responses"])
def test_a_stream_can_be_cancelled_or_dropped(server, name, how):
    script = f"""
        made = call('producer', {name!r}, parameters={{'count': 10_000}})
        responses, rest = made.exec(decoupled=True), []
        next(responses)
        {how}
        return rest and seen(rest[-1])['code']
    """
    assert run_script(server, "sync", script) == ("CANCELLED" if "cancel" in how else [])
    server.wait_event("cancelled", name)
    assert len(server.events("sent", name)) < 40


def test_a_model_that_calls_itself_fails_at_once(server):
    error = run_script(server, "sync", SCRIPT_CALL + "return ask('sync', 'return 1')")
    assert "models wait for each other: 'sync' -> 'sync'" in error["message"]


def test_a_longer_cycle_is_named(server):
    inner = SCRIPT_CALL + "return ask('sync', 'return 1')"
    error = run_script(server, "sync", SCRIPT_CALL + f"return ask('other', {inner!r})")
    assert "'sync' -> 'other' -> 'sync'" in error["message"]


def test_a_native_call(server):
    assert server.http.infer("native", probe_body(callee="leaf")).data() == [2]
    answer = server.http.infer("native", probe_body(callee="nobody"))
    assert (answer.status, "'nobody' is not found" in answer.error) == (404, True)


def test_a_native_models_own_timeout_cancels_its_call(server, name):
    body = probe_body(name, callee="leaf", leaf="hold", patience=1.5)
    assert server.http.infer("native", body).data() == [0]
    server.wait_event("cancelled", name, "leaf")
    server.wait_live(0)


def test_leaving_a_native_stream_cancels_it(server, name):
    body = probe_body(name, callee="producer", stream=True)
    assert server.http.infer("native", body).data() == [2]
    server.wait_event("cancelled", name, "producer")


def test_a_parent_that_dies_takes_its_child_with_it(server, name):
    script = f"""
        import os, time
        waiting = {hold(name)}.async_exec()
        while not is_open({name!r}):
            time.sleep(0.001)
        os._exit(1)
    """
    pending = start_script(server, "async", script)
    server.wait_event("start", name, "leaf")
    server.let_go(name, "async")
    assert pending.answer().status == 503
    server.wait_event("cancelled", name, "leaf")


def test_at_shutdown_a_model_stays_for_its_callers(tmp_path):
    write_probe(tmp_path, "leaf")
    write_script_model(tmp_path, "parent")
    with serve(tmp_path) as server:
        script = f"{hold('r')}.exec(); return seen(call('leaf').exec())"
        pending = start_script(server, "parent", script)
        server.wait_event("start", "r")
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: "stopping" in server.output)
        server.let_go("r")
        assert value_of(pending) == [1]
        assert server.process.wait() == 0


def test_a_model_may_call_another_while_it_loads(tmp_path):
    write_probe(tmp_path, "zleaf")
    folder = write_script_model(tmp_path, "early", DECOUPLED)
    with (folder / "model.py").open("a") as file:
        file.write("print('got', seen(call('zleaf', x=[5]).exec()))")
    status, output = check(tmp_path)
    assert (status, "got [5.0]" in output) == (0, True)
