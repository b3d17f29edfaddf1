"""One contract for the fast path and for Hypercorn."""

import gzip
import json
import math
import socket
import time
import zlib
from contextlib import closing

import numpy as np
import pytest
import tritonclient.http as triton

from tercet.scheduler.tensors import DATATYPES, dtype_of, to_config_type
from tests.support import repos
from tests.support.http import given, probe_body, read_answer
from tests.support.server import serve

MAX_BODY = 20 << 20  # Above Quart's own default.
INFER = "/v2/models/probe/infer"


@pytest.fixture(scope="module", params=["true", "false"], ids=["fast path", "hypercorn"])
def server(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    config = 'backend: "identity"\n'
    for index, datatype in enumerate(DATATYPES):
        kind = to_config_type(datatype).removeprefix("TYPE_")
        config += repos.tensor("input", f"INPUT{index}", kind, "-1, -1", "optional: true")
        config += repos.tensor("output", f"OUTPUT{index}", kind, "-1, -1")
    repos.write_model(root, "echo", config)
    repos.write_probe(root, "probe")
    repos.write_probe(root, "stream", "producer")
    repos.write_identity(root, "pair", "INT32", "2", "max_batch_size: 2 version_policy { all {} }")
    (root / "pair/3").mkdir()
    flags = f"--http-fast-lane={request.param}", f"--http-max-input-size={MAX_BODY}"
    with serve(root, *flags) as server:
        server.is_fast = request.param == "true"
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.http.port}") as client:
        yield client


def echo(server, datatype, data, shape=None):
    index = DATATYPES.index(datatype)
    tensor = given(f"INPUT{index}", data, datatype, shape or [1, len(data)])
    return server.http.infer("echo", {"inputs": [tensor], "outputs": [{"name": f"OUTPUT{index}"}]})


def raw_exchange(server, *pieces, pause=0):
    """Send bytes, and read until the server closes."""
    with socket.create_connection(("127.0.0.1", server.http.port), 60) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for piece in pieces:
            sock.sendall(piece)
            time.sleep(pause)
        with sock.makefile("rb") as file:
            return file.read()


def raw_request(body, *fields):
    body = json.dumps(body).encode()
    lines = [f"POST {INFER} HTTP/1.1", "Host: x", f"Content-Length: {len(body)}", *fields, "", ""]
    return "\r\n".join(lines).encode() + body


def test_the_path_under_test_is_the_one_that_answers(server):
    assert ("date" not in server.http.infer("probe", probe_body()).headers) == server.is_fast


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("pair", "1")
    assert not client.is_model_ready("pair", "2")
    assert not client.is_model_ready("absent")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("pair") == {
        "name": "pair",
        "versions": ["1", "3"],
        "platform": "identity",
        "inputs": [{"name": "INPUT0", "datatype": "INT32", "shape": [-1, 2]}],
        "outputs": [{"name": "OUTPUT0", "datatype": "INT32", "shape": [-1, 2]}],
    }
    config = client.get_model_config("pair", "3")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (2, [2])


@pytest.mark.parametrize(("path", "version"), [("pair", "3"), ("pair/versions/1", "1")])
def test_versions(server, path, version):
    answer = server.http.infer(path, {"inputs": [given("INPUT0", [1, 2], "INT32", [1, 2])]})
    assert answer.json["model_version"] == version


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_type_comes_back_through_the_real_client(client, datatype, binary):
    dtype, index = dtype_of(datatype), DATATYPES.index(datatype)
    if datatype == "BYTES":
        values = [text.encode() for text in ("", "é", "日本語 🙂", "a\0")]
    elif "INT" in datatype:
        values = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    else:
        values = [0, 1.5, math.inf, math.nan]
    array = np.array(values, dtype).reshape(2, 2)
    binary = binary or datatype == "BF16"  # The client sends it no other way.
    tensor = triton.InferInput(f"INPUT{index}", [2, 2], datatype).set_data_from_numpy(array, binary)
    wanted = [triton.InferRequestedOutput(f"OUTPUT{index}", binary)]
    result = client.infer("echo", [tensor], outputs=wanted, request_id="ид")
    found = result.as_numpy(f"OUTPUT{index}")
    if datatype == "BYTES" and not binary:
        found = np.array([text.encode() for text in found.flat], object).reshape(found.shape)
    assert (found.dtype, str(found.tolist())) == (dtype, str(array.tolist()))
    assert result.get_response()["id"] == "ид"


def test_nested_and_empty_tensors(server):
    assert echo(server, "INT8", [[1, 2], [3, 4]], [2, 2]).data() == [1, 2, 3, 4]
    assert echo(server, "BF16", [1.5, -math.inf]).data() == [1.5, -math.inf]
    for datatype in ("FP32", "BYTES"):
        [output] = echo(server, datatype, [[], []], [2, 0]).json["outputs"]
        assert (output["shape"], output["data"]) == ([2, 0], [])


def test_an_absent_optional_input_gives_zeros(server):
    outputs = server.http.infer("echo", {"inputs": []}).json["outputs"]
    assert [output["data"] for output in outputs] == [[0]] * 12 + [[""], [0]]


def test_a_raw_binary_request(server):
    data = np.float32([1, 2, 3]).tobytes()
    answer = server.http.infer("probe", data, {"Inference-Header-Content-Length": "0"})
    assert answer.body[int(answer.headers["Inference-Header-Content-Length"]) :] == data


@pytest.mark.parametrize("encoding", ["gzip", "deflate"])
def test_compression_both_ways(server, client, encoding):
    array = np.arange(100_000, dtype=np.float32)
    tensor = triton.InferInput("x", array.shape, "FP32").set_data_from_numpy(array)
    both = {"request_compression_algorithm": encoding, "response_compression_algorithm": encoding}
    assert (client.infer("probe", [tensor], **both).as_numpy("y") == array).all()
    answer = server.http.infer("probe", probe_body(), {"Accept-Encoding": f"br, {encoding};q=0.5"})
    assert answer.headers["Content-Encoding"] == encoding
    assert json.loads(zlib.decompress(answer.body, 47))["outputs"][0]["data"] == [1]


def test_a_large_tensor(client):
    array = np.random.default_rng(0).random(18 << 18, np.float32)
    tensor = triton.InferInput("x", array.shape, "FP32").set_data_from_numpy(array)
    assert (client.infer("probe", [tensor]).as_numpy("y") == array).all()


def test_a_chunked_body_with_a_byte_order_mark(server):
    body = json.dumps(probe_body(x=[7])).encode("utf-8-sig")
    assert server.http.infer("probe", iter([body[:9], body[9:]])).data() == [7]


def test_expect_100_continue(server):
    head, body = raw_request(probe_body(), "Expect: 100-continue").split(b"\r\n\r\n")
    with socket.create_connection(("127.0.0.1", server.http.port), 60) as sock:
        sock.sendall(head + b"\r\n\r\n")
        assert sock.recv(4096).startswith(b"HTTP/1.1 100")
        sock.sendall(body)
        assert sock.recv(4096).startswith(b"HTTP/1.1 200")


def test_pipelined_requests_that_arrive_byte_by_byte(server):
    data = raw_request(probe_body("one")) + b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n"
    data += raw_request(probe_body("two"), "Connection: close")
    for pieces in ([data], [bytes([byte]) for byte in data]):
        received = raw_exchange(server, *pieces)
        assert received.count(b"HTTP/1.1 200") == 3
        assert received.index(b'"one"') < received.index(b'"two"')


@pytest.mark.parametrize("cut", [1, 5, 30])
def test_a_pause_inside_a_head_loses_no_pipelined_request(server, cut):
    data = raw_request(probe_body("one")) + raw_request(probe_body("two"), "Connection: close")
    assert raw_exchange(server, data[:cut], data[cut:], pause=0.05).count(b"HTTP/1.1 200") == 2


def test_a_connection_outlasts_a_thousand_requests(server):
    with closing(server.http.connect()) as connection:
        for _ in range(1010):
            connection.request("GET", "/v2/health/live")
            assert read_answer(connection).headers["Connection"] is None


def test_a_pooled_client_is_sent_back_to_the_fast_path(server):
    with closing(server.http.connect()) as connection:
        connection.request("GET", "/v2")
        assert read_answer(connection).headers["Connection"] is None
        connection.request("POST", INFER, json.dumps(probe_body()))
        assert (read_answer(connection).headers["Connection"] == "close") == server.is_fast


def pair(**changes):
    return {"inputs": [given("INPUT0", [1, 2], "INT32", [1, 2]) | changes]}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (pair(name="other"), "unexpected inference input 'other'"),
        (pair(datatype="FP32"), "input 'INPUT0' data-type is 'FP32', but model 'pair' expects"),
        (pair(datatype="float"), "invalid datatype for input INPUT0"),
        (pair(shape=[2, 1]), "input 'INPUT0' for model 'pair'. Expected [-1,2], got [2,1]"),
        (pair(shape=[3, 2], data=[0] * 6), "batch-size must be <= 2"),
        (pair(shape=[-1, 2]), "Unable to parse 'shape'"),
        (pair(shape=[2**62, 2**62]), "Shape does not match true shape of 'data' field"),
        (pair(data=[1]), "there are 1 elements, in input 'INPUT0'"),
        (pair(data=[1, 2**31]), "element 1 is 2147483648, which does not fit INT32"),
        (pair(data=[1, 2.5]), "element 1 is 2.5"),
        (pair(data=[True, 1]), "element 0 is true"),
        (pair(data=["1", 2]), "element 0 is '1'"),
        (pair(data=None), "no field is set"),
        (pair(data=None, parameters={"binary_data_size": 8}), "expecting 8 additional bytes"),
        (pair(parameters={"shared_memory_region": "r"}), "two fields are set"),
        (pair(data=json.loads("[" * 102 + "]" * 102)), "nesting depth"),
        ({"inputs": pair()["inputs"] * 2}, "input 'INPUT0' already exists"),
        ({"inputs": []}, "missing required input(s) ['INPUT0']"),
        (pair() | {"outputs": [{"name": "other"}]}, "unexpected inference output 'other'"),
        (pair() | {"id": 7}, "Unable to parse 'id'"),
        (pair() | {"id": "\ud800"}, "Unable to parse 'id'"),
        (pair() | {"parameters": {"a": [1]}}, "parameter 'a' has invalid type"),
        (pair() | {"parameters": {"a": 2**64}}, "parameter 'a' does not fit"),
        (pair() | {"parameters": {"deadline_ms": "soon"}}, "parameter 'deadline_ms'"),
        ({}, "Unable to parse 'inputs'"),
        (b"", "failed to parse the request JSON"),
        (b"\xff", "failed to parse the request JSON"),
        (b"[1]", "must be a JSON object"),
        (b'{"inputs": [], "inputs": []}', "'inputs' is given twice"),
        pytest.param(b"[" * 100_000, "nesting depth", id="deep"),
    ],
)
def test_a_mistake_is_a_400_that_names_it(server, body, words):
    answer = server.http.infer("pair", body)
    assert answer.status == 400
    assert words in answer.error
    assert "'pair'" in answer.error


@pytest.mark.parametrize(
    ("method", "path", "status", "words"),
    [
        ("POST", "/v2/models/absent/infer", 404, "unknown model: 'absent' is not found"),
        ("POST", "/v2/models/pair/versions/2/infer", 404, "'pair' version 2 is not found"),
        ("POST", "/v2/models/stream/infer", 501, "decoupled transaction policy"),
        ("GET", "/v2/models/%3Cb%3E%E6%97%A5", 404, "'<b>日'"),
        ("GET", INFER, 405, "Method Not Allowed"),
        ("GET", "/nowhere", 404, "Not Found"),
        ("POST", "/v2/cudasharedmemory/region/r/register", 501, "is not supported"),
    ],
)
def test_a_wrong_route(server, method, path, status, words):
    answer = server.http.send(method, path, b"{}").answer()
    assert (answer.status, answer.headers["Content-Type"]) == (status, "application/json")
    assert words in answer.error


@pytest.mark.parametrize(
    ("encoding", "body", "status"),
    [
        ("br", b"{}", 415),
        ("gzip", b"{}", 400),
        ("deflate", zlib.compress(b"{}" * 99)[:-5], 400),
        ("gzip", gzip.compress(bytes(MAX_BODY + 1)), 413),
        ("deflate", zlib.compress(bytes(MAX_BODY + 1)), 413),
    ],
    ids=["unknown", "corrupt", "cut", "gzip bomb", "deflate bomb"],
)
def test_bad_compression(server, encoding, body, status):
    answer = server.http.infer("probe", body, {"Content-Encoding": encoding})
    assert answer.status == status
    assert answer.error


def test_a_body_past_the_limit_is_refused_before_it_is_sent(server):
    head = f"POST {INFER} HTTP/1.1\r\nHost: x\r\nContent-Length: {MAX_BODY + 1}\r\n\r\n"
    assert raw_exchange(server, head.encode()).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("chunked", [False, True])
def test_a_client_that_sends_it_anyway_still_gets_the_answer(server, chunked):
    body = bytes(2 * MAX_BODY)
    answer = server.http.infer("probe", iter([body]) if chunked else body)
    assert answer.status == 413
    assert "--http-max-input-size" in answer.error


def test_a_large_body_that_no_route_reads(server):
    assert server.http.send("POST", "/nowhere", bytes(MAX_BODY)).answer().status == 404


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505),
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400),
        (raw_request({}, "Content-Length: 1"), 400),
        (raw_request({}, "X: " + "x" * 200_000), 431),
    ],
    ids=["HTTP/2", "noise", "two lengths", "large head"],
)
def test_what_is_not_http_11_ends_only_its_connection(server, data, status):
    head, body = raw_exchange(server, data).split(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d" % status)
    assert json.loads(body)["error"]
    assert server.http.get("/v2/health/live").json == {"live": True}


@pytest.mark.parametrize("protocol", ["h2c", "websocket"])
def test_an_offer_to_upgrade_is_ignored(server, protocol):
    answer = server.http.get("/v2", {"Connection": "Upgrade", "Upgrade": protocol})
    assert answer.json["name"] == "tercet"


def test_a_hang_up_reaches_the_model(server, name):
    pending = server.http.start("probe", probe_body(name, probe="hold"))
    server.wait_event("start", name)
    pending.hang_up()
    assert server.wait_event("cancelled", name)
    server.wait_live(0)


def test_a_pipelined_request_does_not_hide_a_hang_up(server, name):
    with socket.create_connection(("127.0.0.1", server.http.port)) as sock:
        sock.sendall(raw_request(probe_body(name, probe="hold")))
        server.wait_event("start", name)
        sock.sendall(raw_request(probe_body(f"{name}-next")))
    server.wait_event("cancelled", name)
    server.wait_live(0)
    assert not server.events("start", f"{name}-next")


def test_a_deadline_is_answered_while_the_model_ignores_it(server, name):
    answer = server.http.infer("probe", probe_body(name, probe="ignore", deadline_ms=500))
    assert answer.status == 504
    server.wait_event("start", name)
    assert server.metric("tercet_requests_live") == 1
    server.let_go(name)
    server.wait_live(0)
