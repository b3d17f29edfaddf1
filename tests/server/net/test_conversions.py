"""The server's own parsing and encoding stop with their request, and hold up nobody else.

Each bound is a few times the target, since a probe's own time counts too. `-rP` shows the figures.
"""

import base64
import gzip
import json
import os

import pytest

from tests.support import repos
from tests.support.http import given, probe_body
from tests.support.server import serve, wait_for
from tests.support.usage import MIB, cpu, probing, wait_until_quiet

FLOATS = """
import numpy as np

Y = np.random.default_rng(0).random(10 << 20, np.float32)

async def infer(x):
    return Y[: int(x[0])]
"""
GZIP = {"Content-Encoding": "gzip"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("conversions")
    repos.write_probe(root, "probe")
    repos.write_model(root, "floats", repos.X_TO_Y, FLOATS)
    repos.write_identity(root, "strings", "STRING")
    flags = "--model-control-mode=explicit", "--load-model=*", "--allow-model-upload"
    with serve(root, *flags, f"--http-max-json-size={64 * MIB}") as server:
        yield server


def floats(count=10 << 20, **parameters):
    return {"inputs": [given("x", [count])], "parameters": parameters}


def strings(count, data):
    tensor = {"name": "INPUT0", "datatype": "BYTES", "shape": [count]}
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}]})
    return "strings", head.encode() + data, {"Inference-Header-Content-Length": len(head)}


def classes():
    asked = [{"name": "y", "parameters": {"classification": 1_000_000}}]
    return "floats", floats(1_000_000) | {"outputs": asked}


LONG_WORK = {
    "encode": lambda: ("floats", floats(), {"Accept-Encoding": "gzip"}),
    "encode an event": lambda: ("floats", floats(), {}, "infer_stream"),
    "compress": lambda: ("floats", floats(binary_data_output=True), {"Accept-Encoding": "gzip"}),
    "check": lambda: strings(15_000_000, bytes(60_000_000)),
    "decompress": lambda: ("probe", gzip.compress(b"") * 3_000_000, GZIP),
    "classify": classes,
}


@pytest.mark.parametrize("work", LONG_WORK)
def test_long_work_stops_when_its_caller_leaves(server, work):
    request = LONG_WORK[work]()
    pending = [server.http.start(*request) for _ in range(3)]
    began = cpu(server)
    wait_for(lambda: cpu(server) > began + 0.3)
    # This one is converted in a thread too, and must not wait for theirs.
    before = cpu(server)
    small = server.http.infer("floats", floats(20_000), {"Accept-Encoding": "gzip"})
    assert (small.status, cpu(server) - before < 1) == (200, True)
    for each in pending:
        each.hang_up()
    before = cpu(server)
    wait_until_quiet(server)
    print(f"it stopped after {1000 * (cpu(server) - before):.0f} ms of CPU")
    assert cpu(server) - before < 0.25


def nested(size, before=b"[", after=b"[]]"):
    return gzip.compress(before + b"[]," * (size // 3) + after, 1)


def infer_with(**fields):
    return "/v2/models/probe/infer", probe_body() | fields, {}


def deep(count):
    return infer_with(inputs=[given("x", [0] * count + [json.loads("[" * 95 + "]" * 95)])])


def upload():
    file = base64.b64encode(bytes(40 * MIB)).decode()
    return "/v2/repository/models/a/load", {"parameters": {"file:1/a": file}}, {}


def raw(model, body, headers):
    return f"/v2/models/{model}/infer", body, headers


AWKWARD = {
    "logging": (413, lambda: ("/v2/logging", nested(30 * MIB), GZIP)),
    "logging, just within": (
        200,
        lambda: ("/v2/logging", nested(250_000, b'{"a":[', b"1]}"), GZIP),
    ),
    "trace": (413, lambda: ("/v2/trace/setting", nested(MIB), GZIP)),
    "index": (413, lambda: ("/v2/repository/index", b" " * MIB, {})),
    "unload": (413, lambda: ("/v2/repository/models/a/unload", nested(MIB), GZIP)),
    "region": (413, lambda: ("/v2/systemsharedmemory/region/a/register", nested(MIB), GZIP)),
    "load": (413, lambda: (upload()[0], nested(6 * MIB, b'{"parameters":{"a":[', b"1]}}"), GZIP)),
    "upload": (400, upload),
    "nesting": (400, lambda: deep(20_000)),
    "more nesting": (400, lambda: deep(170_000)),
    "parameters": (413, lambda: infer_with(parameters=dict.fromkeys(map(str, range(500_000)), 1))),
    "outputs": (413, lambda: infer_with(outputs=[{"name": str(n)} for n in range(300_000)])),
    "id": (413, lambda: infer_with(id="i" * 40 * MIB)),
    "one long string": (
        200,
        lambda: raw(*strings(1, (60 * MIB).to_bytes(4, "little") + b"\n" * 60 * MIB)),
    ),
    "accept": (200, lambda: (*infer_with()[:2], {"Accept-Encoding": "a," * 30_000})),
    "head": (431, lambda: (*infer_with()[:2], dict.fromkeys(map("{:x}".format, range(8000)), ""))),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_no_input_holds_up_a_probe(server, case):
    status, make = AWKWARD[case]
    path, body, headers = make()
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    with probing(server) as probes:
        answer = server.http.send("POST", path, body, headers).answer()
    assert answer.status == status, answer.body[:500]
    assert probes.longest < 0.3


def test_a_stop_does_not_wait_for_abandoned_work(server):
    """It is the last test of this server."""
    pending = [server.http.start(*LONG_WORK["check"]()) for _ in range(2)]
    began = cpu(server)
    wait_for(lambda: cpu(server) > began + 0.3)
    for each in pending:
        each.hang_up()
    before = cpu(server)
    server.process.terminate()
    os.waitid(os.P_PID, server.process.pid, os.WEXITED | os.WNOWAIT)  # Its clock stays readable.
    assert cpu(server) - before < 1
    assert server.process.wait() == 0
