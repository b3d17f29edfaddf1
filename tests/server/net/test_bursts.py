"""Many callers at once: probes are answered, and those who read are not refused."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import grpc_loads as loads
from tests.support import repos
from tests.support.grpc_wire import request
from tests.support.http import given
from tests.support.server import serve
from tests.support.usage import MIB, probing


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    loads.write_swell(root := tmp_path_factory.mktemp("bursts"))
    repos.write_model(root, "first", repos.X_TO_Y, "async def infer(x):\n    return x[:1]\n")
    with serve(root, f"--max-request-bytes={64 * MIB}") as server:
        yield server


@pytest.mark.parametrize("route", ["infer", "infer?path=slow"])
def test_a_burst_of_bodies_that_are_parsed_on_the_event_loop(server, route):
    body = json.dumps({"inputs": [given("x", [1] * 10_000) | {"data": [[1]] * 10_000}]}).encode()
    assert 32 << 10 < len(body) < 64 << 10
    server.process.send_signal(signal.SIGSTOP)  # So it finds them all at once.
    try:
        pending = [server.http.start("first", body, route=route) for _ in range(120)]
    finally:
        server.process.send_signal(signal.SIGCONT)
    with probing(server) as probed:
        assert {each.answer().status for each in pending} == {200}
    assert probed.longest < 0.1


def test_grpc_callers_that_read_large_answers_are_not_refused(server):
    def ask(_):
        with loads.channel(server) as channel:
            infer = channel.unary_unary(loads.SERVICE + "ModelInfer")
            return len(infer(request("swell", size=16 * MIB)[5:])) // MIB

    with ThreadPoolExecutor(20) as pool:
        assert set(pool.map(ask, range(60))) == {16}
