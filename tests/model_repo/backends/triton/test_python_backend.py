"""The rest of Triton's Python backend: metrics, DLPack, readiness, backends and the load flags."""

import json
import os
import queue
import signal
import subprocess
import textwrap
import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from prometheus_client.parser import text_string_to_metric_families

from tercet.model_repo.backends.triton import pb_utils, readiness
from tercet.scheduler.custom_metrics import MAX_SERIES, Series, merge
from tercet.server.telemetry.metrics import _custom_lines
from tests.server.workers.support import front_end, wait_instances, worker
from tests.support.http import probe_body
from tests.support.repos import X_TO_Y, tensor, write_model
from tests.support.server import TERCET, serve, wait_for

Family = pb_utils.MetricFamily
ODD = 'a "b"\\\né'
OBEDIENT = """
    import json, os, threading
    import triton_python_backend_utils as pb_utils
    Family = pb_utils.MetricFamily

    class TritonPythonModel:
        def initialize(self, args):
            self.args = args
            family = Family("calls_total", "Calls", Family.COUNTER)
            self.calls = family.Metric({"of": args["model_name"]})

        def execute(self, requests):
            self.calls.increment(1)
            scope = globals() | {"self": self, "result": None}
            exec(json.loads(requests[0].parameters()).get("do", ""), scope)
            result = {"result": json.dumps(scope["result"])}
            return [pb_utils.InferenceResponse([], parameters=result)]
"""
WARY = """
    import pathlib

    class TritonPythonModel:
        def initialize(self, args):
            self.switch = pathlib.Path(args["model_repository"], "switch")

        {0}def is_ready(self):
            return eval(self.switch.read_text() or "False")

        {1}def execute(self, requests):
            pass
"""
WARIES = {"wary": ("", ""), "wary_async": ("async ", ""), "wary_both": ("async ", "async ")}
COMPLETING = """
    class TritonPythonModel:
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "more", "data_type": "TYPE_FP32", "dims": [1]})
            return config

        def execute(self, requests):
            pass
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root, backends = map(tmp_path_factory.mktemp, ("models", "backends"))
    write_model(root, "one", X_TO_Y, OBEDIENT)
    write_model(root, "two", X_TO_Y + "instance_group { kind: KIND_GPU gpus: [2, 3] }", OBEDIENT)
    for name, words in WARIES.items():
        code = WARY.format(*words)
        (write_model(root, name, X_TO_Y, code).parent / "switch").write_text("True")
    (backends / "mine").mkdir()
    (backends / "mine/model.py").write_text("import sibling\n" + textwrap.dedent(OBEDIENT))
    (backends / "mine/sibling.py").touch()
    write_model(root, "based", 'backend: "mine"\n' + X_TO_Y)
    configs = write_model(root, "chosen", "broken", COMPLETING).parent / "configs"
    configs.mkdir()
    (configs / "small.pbtxt").write_text(tensor("input", "small") + tensor("output", "y"))
    with serve(
        root,
        f"--backend-directory={backends}",
        "--backend-config=python,shm-default-byte-size=1",
        "--model-config-name=small",
        "--disable-auto-complete-config",
        "--model-control-mode=explicit",
        "--load-model=*",
    ) as server:
        server.root, server.backends = root, backends
        yield server


def do(server, model, statement=""):
    answer = server.http.infer(model, probe_body(do=statement))
    assert answer.status == 200, answer.body
    return json.loads(answer.json["parameters"]["result"])


def post(server, path, body):
    assert server.http.send("POST", path, body).answer().status == 200


def test_metrics_are_there_once_the_answer_is(server):
    do(
        server,
        "one",
        f"self.g = Family('level', {ODD!r}, Family.GAUGE).Metric({{'odd': {ODD!r}}})\n"
        "self.h = Family('size', '', Family.HISTOGRAM).Metric(buckets=[1, 2.5])\n"
        "self.g.set(5); self.g.increment(-1.5)\n"
        "for value in (0.5, 1, 2, 9): self.h.observe(value)",
    )
    assert server.metric("level", odd=ODD) == do(server, "one", "result = self.g.value()") == 3.5
    assert [server.metric("size_bucket", le=le) for le in ("1", "2.5", "+Inf")] == [2, 3, 4]
    assert (server.metric("size_sum"), server.metric("size_count")) == (12.5, 4)
    do(server, "one", "threading.Timer(0.05, self.g.set, [7]).start()")
    wait_for(lambda: server.metric("level") == 7, "a change made while idle")
    do(server, "one", "del self.g")
    assert "\nlevel" not in server.metrics_text()


def test_instances_share_a_counter_which_survives_a_crash_and_goes_with_the_model(server):
    before = server.metric("calls", of="two")
    pids = [do(server, "two", "result = os.getpid()") for _ in range(6)]
    os.kill(pids[0], signal.SIGKILL)
    wait_for(lambda: server.metric("tercet_instance_restarts", model="two") == 1)
    assert server.metric("calls", of="two") == before + 6
    post(server, "/v2/repository/models/two/unload", {})
    wait_for(lambda: 'of="two"' not in server.metrics_text())
    post(server, "/v2/repository/models/two/load", {})
    assert server.metric("calls", of="two") == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: Family("a b", "", Family.GAUGE),
        lambda: Family("a\n", "", Family.GAUGE),
        lambda: Family("aé", "", Family.GAUGE),
        lambda: Family("nv_inference_count", "", Family.COUNTER),
        lambda: Family("a", "\ud800", Family.GAUGE),
        lambda: Family("a", "", "summary"),
        lambda: [Family("a", "", Family.GAUGE), Family("a", "", Family.COUNTER)],
        lambda: Family("b", "", Family.GAUGE).Metric({"x-y": "1"}),
        lambda: Family("b", "", Family.GAUGE).Metric({"__x": "1"}),
        lambda: Family("b", "", Family.GAUGE).Metric({"x": 1}),
        lambda: Family("b", "", Family.GAUGE).Metric({"x": "x" * 2000}),
        lambda: Family("b", "", Family.GAUGE).Metric(buckets=[1]),
        lambda: Family("b", "", Family.GAUGE).Metric().observe(1),
        lambda: Family("c", "", Family.COUNTER).Metric().increment(-1),
        lambda: Family("c", "", Family.COUNTER).Metric().set(1),
        lambda: Family("d", "", Family.HISTOGRAM).Metric(),
        lambda: Family("d", "", Family.HISTOGRAM).Metric(buckets=[2, 1]),
        lambda: Family("d", "", Family.HISTOGRAM).Metric({"le": "1"}, [1]),
        lambda: Family("d", "", Family.HISTOGRAM).Metric(buckets=[1]).value(),
    ],
)
def test_a_wrong_metric_is_refused_in_the_model(make):
    with pytest.raises(pb_utils.TritonModelException):
        make()


def test_metrics_are_bounded_by_how_many_are_held():
    family = Family("many", "", Family.GAUGE)
    held = [family.Metric({"n": str(n)}) for n in range(MAX_SERIES // 2)]
    for n in range(MAX_SERIES):
        family.Metric({"brief": str(n)})
    with pytest.raises(pb_utils.TritonModelException, match="1000 metrics"):
        held.extend(family.Metric({"m": str(n)}) for n in range(MAX_SERIES))
    held.clear()


def test_instances_gauges_combine_as_one_gauge_would():
    early = Series("g", "", "gauge", base=5, set_at=1, added=1)
    late = Series("g", "", "gauge", base=20, set_at=2, added=2)
    assert [merge(pair)[0].value for pair in ([early, late], [late, early])] == [23, 23]


def test_models_whose_names_clash_leave_the_page_sound():
    series = [
        Series("a", "", "histogram", counts=[1]),
        Series("a", "", "gauge", (("x", "1"),)),
        Series("a_sum", "", "gauge"),
        Series("b", "", "gauge", base=float("nan")),
    ]
    families = text_string_to_metric_families("\n".join(_custom_lines(series, set())))
    names = [sample.name for family in families for sample in family.samples]
    assert names == ["a_bucket", "a_sum", "a_count", "b"]


@given(st.sampled_from("?BHILbhilefd").flatmap(lambda t: arrays.arrays(t, arrays.array_shapes())))
def test_dlpack_shares_memory_both_ways(array):
    tensor = pb_utils.Tensor("x", array)
    for source in (array, tensor, tensor.to_dlpack()):
        back = pb_utils.Tensor.from_dlpack("y", source).as_numpy()
        np.testing.assert_array_equal(back, array, strict=True)
        assert np.shares_memory(back, array)
    assert np.shares_memory(np.from_dlpack(tensor), array)


def test_dlpack_carries_bfloat16_and_refuses_what_it_cannot_carry():
    array = np.array([1.5, -2], ml_dtypes.bfloat16)
    capsule = pb_utils.Tensor("x", array).to_dlpack()
    back = pb_utils.Tensor.from_dlpack("y", capsule)
    assert (back.as_numpy().dtype, back.as_numpy().tolist()) == (array.dtype, [1.5, -2])
    assert back.to_dlpack() is not capsule
    with pytest.raises(pb_utils.TritonModelException, match="not been used"):
        pb_utils.Tensor.from_dlpack("y", capsule)
    with pytest.raises(pb_utils.TritonModelException, match="string"):
        pb_utils.Tensor("x", np.array([b"a"], object)).to_dlpack()


@pytest.mark.parametrize(("name", "answer"), [*zip(WARIES, ["0", "1 / 0", "False"], strict=True)])
def test_is_ready_decides_the_models_health_and_the_servers(server, name, answer):
    def statuses():
        return [server.http.get(f"/v2/{p}/ready").status for p in (f"models/{name}", "health")]

    assert statuses() == [200, 200]
    (server.root / name / "switch").write_text(answer)
    wait_for(lambda: statuses() == [400, 400])
    (server.root / name / "switch").write_text("True")
    wait_for(lambda: statuses() == [200, 200])


def test_an_is_ready_that_hangs_counts_as_false_until_it_returns(monkeypatch):
    monkeypatch.setattr(readiness, "_TIMEOUT", 0.01)
    reports, go = queue.SimpleQueue(), threading.Event()
    watcher = readiness.Readiness(SimpleNamespace(enqueue=reports.put, flush=lambda: None), go.wait)
    assert reports.get().value == 1
    go.set()
    assert reports.get().value == 0
    watcher.stopped.set()


def test_a_worker_relays_metrics_and_takes_the_load_flags(server, tmp_path):
    write_model(tmp_path, "afar", 'backend: "mine"\n' + X_TO_Y)
    (tmp_path / ".none").mkdir()
    flag = f"--backend-directory={server.backends}"
    with front_end(tmp_path / ".none") as front, worker(tmp_path, front, flag):
        wait_instances(front, "afar", 1)
        wait_for(lambda: 'calls_total{of="afar"} 0' in front.metrics_text())
        do(front, "afar")
        assert front.metric("calls", of="afar") == 1


def test_bytes_and_numpys_strings_stand_for_text(server):
    statement = """
        import numpy as np
        x = pb_utils.Tensor(np.str_("x"), np.ones(1, np.float32))
        do = {np.str_("do"): np.str_("result = self.args['model_name']"), "f": np.float64(1)}
        request = pb_utils.InferenceRequest(b"id", 0, [x], [b"y"], b"based", parameters=do)
        result = [request.exec().parameters(), pb_utils.is_model_ready(np.bytes_("based"), b"1")]
    """
    parameters, ready = do(server, "one", textwrap.dedent(statement))
    assert (json.loads(parameters), ready) == ({"result": '"based"'}, True)


def test_kind_gpu_is_passed_to_initialize(server):
    args = do(server, "two", "result = self.args")
    assert args["model_instance_kind"] == "GPU"
    assert args["model_instance_device_id"] in ("2", "3")


def test_a_python_based_backend(server):
    folder = do(server, "based", "result = pb_utils.get_model_dir()")
    assert folder == str(server.root / "based/1")
    assert server.http.get("/v2/models/based/config").json["runtime"] == "model.py"


def test_the_flags_choose_a_config_and_leave_it_as_it_is(server):
    assert [i["name"] for i in server.http.get("/v2/models/chosen").json["inputs"]] == ["small"]
    assert "--backend-config=python,shm-default-byte-size has no effect" in server.output


def test_hosts_follow_the_log_settings(server):
    do(server, "one", "pb_utils.Logger.log_verbose('unheard')")
    post(server, "/v2/logging", {"log_verbose_level": 1, "log_format": "ISO8601"})
    do(server, "one", "pb_utils.Logger.log_verbose('heard')")
    post(server, "/v2/logging", {"log_verbose_level": 0, "log_format": "default"})
    assert "tercet.model.one_0] heard" in server.output
    assert "unheard" not in server.output


@pytest.mark.parametrize("setting", ["onnxruntime", "default-max-batch-size=many"])
def test_a_malformed_backend_config_is_an_error(tmp_path, setting):
    command = [*TERCET, "check", tmp_path, f"--backend-config={setting}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr[:23]) == (1, "error: --backend-config")
