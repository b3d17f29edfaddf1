"""What the fuzzers have found."""

import json
import struct

import msgspec
import pytest

from tercet.model_repo import lanes, link
from tercet.server.eventlog import end_line, header_line
from tercet.server.tools.trace.command import main as trace
from tests.support.http import Pending
from tests.support.repos import write_identity
from tests.support.server import serve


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


def test_a_host_that_sends_deep_nesting_has_only_broken_its_link():
    deep = msgspec.Raw(b"\x91" * 100_000 + b"\0")
    body = msgspec.msgpack.encode([link.Described({"a": deep})])
    with pytest.raises(msgspec.DecodeError, match="nested too deeply"):
        lanes.Reader(link.Report).feed(struct.pack("<QI", len(body), 0) + body)


def test_a_log_in_which_a_started_request_is_submitted_again_is_judged(tmp_path, capsys):
    kinds = ["admitted", "queued", "submitted", "started", "submitted", "released"]
    common = {"time": 1, "request": 1, "parent": None, "model": "m", "instance": 0, "batch": 1}
    lines = [json.dumps(common | {"event": kind}).encode() + b"\n" for kind in kinds]
    (log := tmp_path / "log").write_bytes(b"".join([header_line(), *lines, end_line(len(lines))]))
    assert trace([str(log)]) == 1
    assert "FAILED" in capsys.readouterr().out
