"""Tensors that travel as views, and JSON that another process parses."""

import json

import numpy as np
import psutil
import pytest
import tritonclient.http as triton_http

from tests.support import grpc
from tests.support.http import given, probe_body
from tests.support.repos import tensor, write_chain, write_model, write_probe
from tests.support.server import serve, wait_for

# It changes its inputs in place, which no other step may see.
SCRIBBLER = "async def infer(x):\n    x += 1\n    return x\n"
MIXED = "async def infer(a, b, c):\n    return {'x': a, 'y': b, 'z': c}\n"
KINDS = ("FP32", "STRING", "UINT8")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    write_probe(root, "copy")
    write_model(root, "scribbler", tensor("input", "x") + tensor("output", "y"), SCRIBBLER)
    write_chain(root, "chain", "scribbler", "copy", "scribbler")
    ends = zip(["input"] * 3 + ["output"] * 3, "abcxyz", KINDS * 2, strict=True)
    write_model(root, "mixed", "".join(tensor(*end) for end in ends), MIXED)
    with serve(root) as server:
        yield server


@pytest.fixture(params=["fast path", "hypercorn", "grpc"])
def infer(request, server):
    triton = grpc.triton if request.param == "grpc" else triton_http
    port = server.ports["grpc" if request.param == "grpc" else "http"]
    options = {"query_params": {"path": "slow"}} if request.param == "hypercorn" else {}
    kinds = {"f": "FP32", "O": "BYTES", "u": "UINT8"}

    def infer(model, **arrays):
        inputs = [
            triton.InferInput(name, list(a.shape), kinds[a.dtype.kind]).set_data_from_numpy(a)
            for name, a in arrays.items()
        ]
        return client.infer(model, inputs, **options)

    with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
        yield infer


def test_large_and_small_tensors_keep_their_places(infer):
    a, c = np.arange(1_500_001, dtype=np.float32), np.arange(3, dtype=np.uint8)
    b = np.array([b"%d" % number for number in range(40_000)], object)
    result = infer("mixed", c=c, b=b, a=a)
    for name, sent in zip("xyz", (a, b, c), strict=True):
        assert np.array_equal(result.as_numpy(name), sent)


def test_a_model_may_write_to_a_large_input(infer):
    x = np.arange(100_000, dtype=np.float32)
    assert np.array_equal(infer("chain", x=x).as_numpy("y"), x + 2)


def converters(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if "parser_pool" in "".join(child.cmdline())]


def test_large_json_is_parsed_like_any_other(server):
    x = [*range(200_000), float("inf")]
    assert server.http.infer("copy", probe_body(x=x)).data() == x
    assert server.http.infer("copy", {"x": x}, route="generate").json["y"] == x
    answer = server.http.infer("copy", {"inputs": [given("x", [*x, "text"])]})
    assert (answer.status, "element 200001 is 'text'" in answer.error) == (400, True)
    assert len(converters(server)) == 1


def test_a_parse_stops_when_its_caller_leaves(server, name):
    body = json.dumps(probe_body(name, list(range(200_000)))).encode()
    assert server.http.infer("copy", body).status == 200
    [converter] = converters(server)
    converter.suspend()
    # One of these two gets that process, and stays there. The other starts a second.
    pending = [server.http.start("copy", body) for _ in range(2)]
    wait_for(lambda: len(server.events("end", name)) == 2)
    for each in pending:
        each.hang_up()
    wait_for(lambda: not converter.is_running())


def test_a_converter_that_has_died_is_replaced(server):
    body = probe_body(x=list(range(200_000)))
    assert server.http.infer("copy", body).status == 200
    for converter in converters(server):
        converter.kill()
        wait_for(lambda: converter.status() == psutil.STATUS_ZOMBIE)  # noqa: B023
    assert server.http.infer("copy", body).status == 200
