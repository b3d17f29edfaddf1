"""A change of `instance_group.count` alone restarts no instance."""

import json

import pytest

from tests.model_repo.repository.test_model_management import EXPLICIT, load, order
from tests.support.hosts import hosts_of
from tests.support.http import probe_body
from tests.support.repos import X_TO_Y, write_model
from tests.support.server import serve, wait_for

CODE = """
import os, time
import numpy as np
import triton_python_backend_utils as pb_utils
from journal import is_open, note

class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_instance_name"]
        assert not self.name.endswith("_4"), "there is no room for five"

    def execute(self, requests):
        [request] = requests
        note("start", request.request_id())
        while request.request_id() and not is_open(request.request_id()):
            time.sleep(0.002)
        y = pb_utils.Tensor("y", np.array([os.getpid()], np.float32))
        return [pb_utils.InferenceResponse([y])]

    def finalize(self):
        note("finalize", self.name)
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(root):
    log = root / ".events"
    with serve(root, EXPLICIT, "--rate-limit=execution_count", f"--event-log={log}") as server:
        yield server
        server.stop_and_trace(log)


def set_count(root, name, count, more="", within=""):
    config = X_TO_Y + f"instance_group {{ count: {count} {within} }}\n" + more
    if not (root / name).exists():
        write_model(root, name, code=CODE)
    (root / name / "config.pbtxt").write_text(config)


def pids(server, name):
    return {host.pid for host in hosts_of(server.process, name)}


def config_of(server, name):
    return server.http.get(f"/v2/models/{name}/config").json


def hold(server, name, count):
    """Keep that many instances busy at once."""
    ids = [f"{name}{number}" for number in range(count)]
    pending = [server.http.start(name, probe_body(request_id)) for request_id in ids]
    for request_id in ids:
        server.wait_event("start", request_id)
    return dict(zip(ids, pending, strict=True))


@pytest.mark.parametrize(
    ("name", "within"), [("plain", ""), ("limited", "rate_limiter { priority: 2 }")]
)
def test_instances_are_added_and_drained(server, root, name, within):
    set_count(root, name, 1, within=within)
    load(server, name)
    first = pids(server, name)
    assert config_of(server, name)["instance_group"][0]["count"] == 1
    set_count(root, name, 3, within=within)
    load(server, name)
    assert config_of(server, name)["instance_group"][0]["count"] == 3
    assert first < (three := pids(server, name))
    held = hold(server, name, 3)

    one = config_of(server, name)
    one["instance_group"][0]["count"] = 1
    set_count(root, name, 1, within=within)
    load(server, name)
    assert pids(server, name) == three
    assert config_of(server, name) == one
    for request_id in held:
        server.let_go(request_id)
    assert {pending.answer().data()[0] for pending in held.values()} == three
    wait_for(lambda: pids(server, name) == first)
    assert {e["id"] for e in server.events("finalize", model=name)} == {
        f"{name}_0_{n}" for n in (1, 2)
    }
    assert {*server.http.infer(name, probe_body()).data()} == first
    assert "have changed since" not in server.output


def test_a_config_in_the_request_resizes_too(server, root):
    set_count(root, "asked", 1)
    load(server, "asked")
    first = pids(server, "asked")
    tensor = {"data_type": "TYPE_FP32", "dims": [-1]}
    config = {"input": [{"name": "x", **tensor}], "output": [{"name": "y", **tensor}]}
    load(server, "asked", config=json.dumps(config | {"instance_group": [{"count": 2}]}))
    assert first < pids(server, "asked")


def test_if_a_new_instance_fails_nothing_changes(server, root):
    set_count(root, "full", 2)
    load(server, "full")
    two = pids(server, "full")
    set_count(root, "full", 5)
    assert "no room for five" in order(server, "load", "full").answer().error
    wait_for(lambda: pids(server, "full") == two)
    assert config_of(server, "full")["instance_group"][0]["count"] == 2
    assert server.http.infer("full", probe_body()).data()[0] in two


@pytest.mark.parametrize("name", ["code", "config"])
def test_any_other_change_beside_it_restarts_all(server, root, name):
    set_count(root, name, 1)
    load(server, name)
    first = pids(server, name)
    set_count(root, name, 2, 'parameters { key: "a" }' if name == "config" else "")
    if name == "code":
        write_model(root, name, code=CODE + "# An edit.")
    load(server, name)
    wait_for(lambda: not first & pids(server, name))


def test_an_instance_that_goes_finishes_its_sequences_first(server, root):
    def send(sequence, **flags):
        body = probe_body(sequence_id=sequence, **flags)
        return server.http.infer("stateful", body).data()[0]

    sequences = "sequence_batching { max_sequence_idle_microseconds: 600000000 }"
    set_count(root, "stateful", 2, sequences)
    load(server, "stateful")
    homes = [send(sequence, sequence_start=True) for sequence in (1, 2)]
    set_count(root, "stateful", 1, sequences)
    load(server, "stateful")
    assert [send(sequence, sequence_end=True) for sequence in (1, 2)] == homes
    wait_for(lambda: pids(server, "stateful") < set(homes))
