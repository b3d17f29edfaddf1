"""What the fuzzers have found."""

import json
import struct

import msgspec
import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tercet.model_repo.ipc import framing, link
from tercet.model_repo.ipc.problems import LoadError
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.spec import ModelSpec
from tercet.server.cli.trace import main as trace
from tercet.server.http import kserve
from tercet.server.lab.stress import saved
from tercet.server.lab.stress.client import StressError
from tercet.server.telemetry.event_log import end_line, header_line
from tercet.server.workers.protocol.messages import Offer
from tercet.server.workers.protocol.offers import spec_of
from tests.fuzz.http import check_fast_path
from tests.support.http import Pending
from tests.support.repos import X_TO_Y, write_identity
from tests.support.server import serve


def test_a_request_line_with_a_spare_space_is_left_to_hypercorn():
    assert check_fast_path(b"\xffGET /v2/health/ready HTTP/1.1\r\nHost: a\r\n\r\n")
    assert not check_fast_path(b"\xffGET /v2/health/ready  HTTP/1.1\r\nHost: a\r\n\r\n")


def test_two_hosts_are_refused_on_a_route_that_the_fast_lane_takes(tmp_path):
    write_identity(tmp_path, "m")
    with serve(tmp_path) as server:
        for method, path in (("GET", "/v2/health/live"), ("POST", "/v2/models/m/infer")):
            connection = server.http.connect()
            connection.putrequest(method, path)
            connection.putheader("Host", "another")
            if method == "POST":
                connection.putheader("Inference-Header-Content-Length", "0")
                connection.putheader("Content-Length", "4")
            connection.endheaders(bytes(4) if method == "POST" else None)
            assert Pending(connection).answer().status == 400


@pytest.mark.parametrize(("given", "asked"), [("\ud800", "y"), ("x", "\ud800")])
def test_a_name_that_is_not_text_is_refused_by_a_model_that_takes_any_tensor(given, asked):
    tensor = {"name": given, "datatype": "INT8", "shape": [1], "data": [1]}
    body = json.dumps({"inputs": [tensor], "outputs": [{"name": asked}]}).encode()
    with pytest.raises(InferenceError, match="a tensor's name"):
        kserve.decode(ModelSpec("m", 1, {}, {}, open_ended=True), body, None)


def test_a_host_that_sends_deep_nesting_has_only_broken_its_link():
    deep = msgspec.Raw(b"\x91" * 100_000 + b"\0")
    body = msgspec.msgpack.encode([link.Described({"a": deep})])
    with pytest.raises(msgspec.DecodeError, match="nested too deeply"):
        framing.Reader(link.Report).feed(struct.pack("<QI", len(body), 0) + body)


def test_a_log_in_which_a_started_request_is_submitted_again_is_judged(tmp_path, capsys):
    kinds = ["admitted", "queued", "submitted", "started", "submitted", "released"]
    common = {"time": 1, "request": 1, "parent": None, "model": "m", "instance": 0, "batch": 1}
    lines = [json.dumps(common | {"event": kind}).encode() + b"\n" for kind in kinds]
    (log := tmp_path / "log").write_bytes(b"".join([header_line(), *lines, end_line(len(lines))]))
    assert trace([str(log)]) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize("dims", [[1 << 50], [1 << 62, 1 << 62]])
def test_a_state_too_large_to_hold_is_refused(dims):
    state = f'input_name: "a" output_name: "b" data_type: TYPE_FP32 dims: {dims}'
    text = f'name: "m" {X_TO_Y} sequence_batching {{ state {{ {state} }} }}'
    config = text_format.Parse(text, ModelConfig()).SerializeToString()
    with pytest.raises(LoadError, match=r"state of 'a' has \d+ bytes, over 2 GiB"):
        spec_of(Offer(config, 1))


@pytest.mark.parametrize(("given", "asked"), [("\ud800", "y"), ("x", "\ud800")])
def test_a_saved_scenario_whose_names_are_not_text_is_refused(tmp_path, given, asked):
    tensor = {"name": given, "datatype": "INT8", "shape": [1], "data": [1]}
    content = {"format": 1, "callers": [{"inputs": [tensor], "outputs": [asked]}]}
    (path := tmp_path / "saved.json").write_text(json.dumps(content))
    with pytest.raises(StressError, match="a tensor's name"):
        saved.load(path)
