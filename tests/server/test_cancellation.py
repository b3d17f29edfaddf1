"""Cancels through real sockets and processes, proved by what the models saw."""

import os
import signal

import pytest

from tests.support import repos
from tests.support.http import probe_body
from tests.support.server import serve, wait_for

BATCHING = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 60000000 }"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for model in ("probe", "after"):
        repos.write_probe(root, model)
    repos.write_probe(root, "native", "native")
    repos.write_probe(root, "batched", extra=BATCHING)
    repos.write_probe(root, "native_batched", "native", BATCHING)
    repos.write_probe(root, "graced", extra=repos.parameter("cancel_grace_ms", 50))
    repos.write_identity(root, "delayed", extra=repos.parameter("execute_delay_ms", 600_000))
    repos.write_chain(root, "chain", "native", "probe", "after")
    steps = [repos.step("probe", "x", "y"), repos.step("native", "x", "w")]
    repos.write_ensemble(root, "fork", steps, repos.X_TO_Y + repos.tensor("output", "w"))
    code = """
        import json, os, time
        import triton_python_backend_utils as pb_utils
        from journal import is_open, note

        class TritonPythonModel:
            def execute(self, requests):
                [request] = requests
                if name := request.request_id():  # Without one, a call is short.
                    note("start", name)
                    while not is_open(name):
                        time.sleep(0.001)
                    if "crash" in request.parameters():
                        os._exit(3)
                y = pb_utils.Tensor("y", request.inputs()[0].as_numpy())
                return [pb_utils.InferenceResponse([y])]
    """
    repos.write_model(root, "quick", repos.X_TO_Y, code)
    with serve(root) as server:
        yield server


@pytest.fixture(autouse=True)
def nothing_is_left(server):
    yield
    server.wait_live(0)


def started(server, model, name, **parameters):
    pending = server.http.start(model, probe_body(name, **parameters))
    server.wait_event("start", name)
    return pending


def test_a_native_model_is_cancelled_at_its_checkpoint(server, name):
    started(server, "native", name, native="hold").hang_up()
    assert server.wait_event("cancelled", name)


def test_the_identity_backend_stops_its_delay(server):
    body = {"inputs": [probe_body()["inputs"][0] | {"name": "INPUT0"}]}
    pending = server.http.start("delayed", body)
    wait_for(lambda: server.metric("nv_inference_exec_count", model="delayed"))
    pending.hang_up()
    server.wait_live(0)
    assert server.metric("nv_inference_request_failure", model="delayed", reason="CANCELED") == 1
    assert server.metric("tercet_cancel_to_release_seconds_count", model="delayed") == 1


def test_the_running_step_is_told_and_later_steps_never_start(server, name):
    pending = server.http.start("chain", probe_body(name, probe="hold"))
    server.wait_event("start", name, "probe")
    pending.hang_up()
    server.wait_event("cancelled", name, "probe")
    server.wait_live(0)
    assert not server.events("start", name, "after")


def test_a_failed_step_cancels_its_sibling(server, name):
    pending = server.http.start("fork", probe_body(name, probe="fail", native="hold"))
    server.wait_event("start", name, "native")
    server.let_go(name, "probe")
    assert pending.answer().error == "in ensemble 'fork', the probe failed"
    server.wait_event("cancelled", name, "native")
    assert server.metric("tercet_request_outcomes", model="native", cause="sibling_failed") == 1


def test_ten_queued_callers_leave_after_calls_that_were_all_short(server, name):
    for _ in range(50):
        server.http.infer("quick", probe_body())
    names = [f"{name}-{number}" for number in range(10)]
    blocker = server.http.start("quick", probe_body(name))
    server.wait_live(1)
    queued = [server.http.start("quick", probe_body(other)) for other in names]
    server.wait_live(11)
    for pending in queued:
        pending.hang_up()
    server.wait_live(1)
    server.let_go(name)
    assert blocker.answer().status == server.http.infer("quick", probe_body()).status == 200
    assert not [event for event in server.events("start") if event["id"] in names]


def test_a_batch_mate_is_unharmed(server, name):
    leaver = server.http.start("batched", probe_body(name, [1], [1, 1], batched="hold"))
    server.wait_live(1)
    mate = server.http.start("batched", probe_body("mate", [2], [1, 1]))
    assert server.wait_event("start", name)["batch"] == 2
    leaver.hang_up()
    assert mate.answer().data() == [2]


@pytest.mark.parametrize("both_leave", [False, True])
def test_a_native_batch_is_cancelled_only_when_all_have_left(server, name, both_leave):
    first, second = (
        server.http.start("native_batched", probe_body(who, [x], [1, 1], native_batched="hold"))
        for who, x in [(f"{name}-first", 1), (name, 2)]
    )
    assert server.wait_event("start", name)["batch"] == 2
    before = server.metric("nv_inference_request_failure", model="native_batched")
    first.hang_up()
    wait_for(lambda: server.metric("nv_inference_request_failure", model="native_batched") > before)
    if both_leave:
        second.hang_up()
        server.wait_event("cancelled", name)
    else:
        server.let_go(name)
        assert second.answer().data() == [2]


@pytest.mark.parametrize("mode", ["ignore", "stubborn"])
def test_grace_frees_a_stuck_instance(server, name, mode):
    started(server, "graced", name, graced=mode).hang_up()
    assert server.http.infer("graced", probe_body(f"{name}-next")).data() == [1]
    assert server.events("interrupted", name)
    if mode == "stubborn":
        assert (
            server.wait_event("start", f"{name}-next")["pid"]
            != server.events("start", name)[0]["pid"]
        )


def test_a_crash_fails_only_the_work_that_had_started(server, name):
    for _ in range(50):
        server.http.infer("quick", probe_body())
    doomed = server.http.start("quick", probe_body(name, crash=True))
    server.wait_live(1)
    queued = [server.http.start("quick", probe_body(x=[number])) for number in range(5)]
    server.wait_live(6)
    server.let_go(name)
    answer = doomed.answer()
    assert answer.status == 503
    assert "died" in answer.error
    assert [pending.answer().data() for pending in queued] == [[number] for number in range(5)]
    assert "exited with status 3" in server.output


def test_a_host_that_is_killed_while_idle_loses_nothing(server, name):
    server.http.infer("after", probe_body(name))
    os.kill(server.wait_event("start", name)["pid"], signal.SIGKILL)
    assert server.http.infer("after", probe_body()).data() == [1]
    assert server.metric("tercet_instance_restarts", model="after") == 1
