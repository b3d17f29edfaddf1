"""The fast path with many callers at once, over TLS, and with tensors that use shared memory."""

import json
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
import trustme

from tests.support.hosts import hosts_of
from tests.support.http import Client, probe_body, read_answer
from tests.support.repos import X_TO_Y, write_chain, write_model, write_probe
from tests.support.server import serve


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_model(root, "first", X_TO_Y, "async def infer(x): return x")
    write_model(root, "second", X_TO_Y, "async def infer(x): return x")
    write_chain(root, "both", "first", "second")
    write_probe(root, "probe")
    return root


@pytest.fixture(scope="module", params=["clear", "tls"])
def server(request, root, tmp_path_factory):
    flags, context = [], None
    if request.param == "tls":
        authority, pem = trustme.CA(), tmp_path_factory.mktemp("tls") / "server.pem"
        authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
        flags = [f"--tls-cert={pem}", f"--tls-key={pem}"]
        authority.configure_trust(context := ssl.create_default_context())
    with serve(root, *flags) as server:
        server.client = Client(server.ports["http"], context)
        yield server


def post(connection, path, body, headers=None):
    connection.request("POST", f"/v2/models/{path}", body, headers or {})
    return read_answer(connection)


def test_every_caller_gets_its_own_answers(server):
    def converse(caller):
        with closing(server.client.connect()) as connection:
            for turn in range(40):
                x = [float(caller), float(turn)]
                if turn % 2:
                    assert post(connection, "both/generate", json.dumps({"x": x})).json["y"] == x
                else:
                    assert post(connection, "first/infer", json.dumps(probe_body(x=x))).data() == x

    with ThreadPoolExecutor(24) as pool:
        list(pool.map(converse, range(24)))


def test_large_tensors_pass_through_an_ensemble_unchanged(server):
    def converse(count):
        data = np.random.default_rng(count).random(count, np.float32).tobytes()
        x = {"name": "x", "datatype": "FP32", "shape": [count]}
        x["parameters"] = {"binary_data_size": len(data)}
        head = json.dumps({"inputs": [x], "parameters": {"binary_data_output": True}}).encode()
        with closing(server.client.connect()) as connection:
            for _ in range(2):
                headers = {"Inference-Header-Content-Length": len(head)}
                assert post(connection, "both/infer", head + data, headers).body.endswith(data)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(converse, [40_000, 150_000, 150_001, 524_288, 600_000, 2_000_000]))


def test_a_connection_goes_on_to_hypercorn(server):
    with closing(server.client.connect()) as connection:
        assert post(connection, "first/infer", json.dumps(probe_body(x=[3]))).data() == [3]
        connection.request("GET", "/v2/models/first")
        assert read_answer(connection).json["name"] == "first"


def test_each_host_maps_only_its_own_shared_memory(server):
    def mapped(pid):
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "memfd:tercet tensors" in line}

    each = [mapped(host.pid) for host in hosts_of(server.process)]
    assert [len(inodes) for inodes in each] == [1, 1, 1]
    assert set().union(*each) == mapped(server.process.pid)
    assert len(mapped(server.process.pid)) == 3


def test_a_drain_closes_connections_that_were_answered_while_the_port_was_busy(root, name):
    with serve(root) as server, ExitStack() as stack:
        held = [server.http.start("probe", probe_body(name, probe="hold")) for _ in range(6)]
        server.wait_live(6)
        idle = stack.enter_context(closing(server.http.connect()))
        assert post(idle, "first/infer", json.dumps(probe_body(x=[3]))).data() == [3]
        server.process.terminate()
        assert idle.sock.recv(1) == b""
        server.let_go(name)
        assert [each.answer().status for each in held] == [200] * 6
        assert server.process.wait(60) == 0


def test_requests_that_come_together_are_all_answered_while_the_port_is_busy(server, name):
    body = json.dumps(probe_body(x=[3], padding="x" * 9000)).encode()
    head = b"POST /v2/models/first/infer HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"
    with ExitStack() as stack:
        held = [stack.enter_context(closing(server.client.connect())) for _ in range(6)]
        for each in held:
            each.request(
                "POST", "/v2/models/probe/infer", json.dumps(probe_body(name, probe="hold"))
            )
        server.wait_live(6)
        connection = stack.enter_context(closing(server.client.connect()))
        connection.connect()
        connection.sock.sendall(20 * (head % len(body) + body))  # These span several TLS records.
        received = b""
        while received.count(b"HTTP/1.1 200") < 20:
            more = connection.sock.recv(65536)
            assert more
            received += more
        server.let_go(name)
        assert [read_answer(each).status for each in held] == [200] * 6
