"""Triton's protocol extensions, with its own clients over both protocols."""

import asyncio
import json
import os
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException, shared_memory

from tests.support import grpc
from tests.support.http import given, probe_body
from tests.support.repos import tensor, write_chain, write_identity, write_model, write_probe
from tests.support.scripts import start_script, value_of, write_script_model
from tests.support.server import serve

CACHED = "response_cache { enable: true }\n"
FLAGS = (
    "--allow-client-shm=true",
    "--cache-config=local,size=20000",
    "--http-header-forward-pattern=^x-|priority",
    "--grpc-header-forward-pattern=.*",
    "--id=ours",
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("extensions")
    labelled = tensor("input", "x") + tensor("output", "y", extra='label_filename: "labels"')
    folder = write_model(root, "labelled", labelled, "async def infer(x):\n    return x\n").parent
    (folder / "labels").write_bytes("\ufeffcat\r\ndög\r\n".encode())
    write_chain(root, "chain", "labelled")
    write_identity(root, "rows", "UINT8", extra="max_batch_size: 4")
    write_probe(root, "cached", extra=CACHED)
    write_probe(root, "producer", "producer")
    with (write_chain(root, "cached_chain", "labelled").parent / "config.pbtxt").open("a") as file:
        file.write(CACHED)
    write_script_model(root, "script")
    with serve(root, *FLAGS, f"--event-log={root / 'events'}") as server:
        yield server
        server.stop_and_trace(root / "events")


@pytest.fixture(params=["http", "grpc"])
def triton(request):
    return triton_http if request.param == "http" else triton_grpc


@pytest.fixture
def client(server, triton):
    port = server.ports["http" if triton is triton_http else "grpc"]
    with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
        yield client


def as_dict(client, method, *arguments):
    plain = {"as_json": True} if isinstance(client, triton_grpc.InferenceServerClient) else {}
    return getattr(client, method)(*arguments, **plain)


def classes(client, triton, model, array, count, names=("x", "y"), datatype="FP32"):
    x = triton.InferInput(names[0], list(array.shape), datatype).set_data_from_numpy(array)
    wanted = triton.InferRequestedOutput(names[1], class_count=count)
    found = client.infer(model, [x], outputs=[wanted]).as_numpy(names[1])
    return np.vectorize(bytes.decode)(found).tolist()


def test_the_metadata_lists_what_works(client):
    metadata = as_dict(client, "get_server_metadata")
    assert metadata["name"] == "ours"
    assert {"classification", "system_shared_memory", "logging"} <= set(metadata["extensions"])
    assert "cuda_shared_memory" not in metadata["extensions"]


@pytest.mark.parametrize("model", ["labelled", "chain"])
def test_classification(client, triton, model):
    scores = np.array([1, 5.5, 2, np.nan], np.float32)
    best = ["5.500000:1:dög", "2.000000:2", "1.000000:0:cat", "nan:3"]
    assert classes(client, triton, model, scores, 2) == best[:2]
    assert classes(client, triton, model, scores, 99) == best


def test_each_row_of_a_batch_is_classified(client, triton):
    scores = np.array([[0, 255, 7], [3, 3, 0]], np.uint8)
    found = classes(client, triton, "rows", scores, 2, ("INPUT0", "OUTPUT0"), "UINT8")
    assert found == [["255:1", "7:2"], ["3:0", "3:1"]]


def test_a_streams_responses_are_classified(server):
    body = probe_body(count=2) | {"outputs": [{"name": "y", "parameters": {"classification": 1}}]}
    events = server.http.infer("producer", body, route="infer_stream").events
    assert [event["outputs"][0]["data"] for event in events] == [["0.000000:0"], ["1.000000:0"]]
    with grpc.connect(server) as client, grpc.streaming(client) as answers:
        wanted = [triton_grpc.InferRequestedOutput("y", class_count=1)]
        client.async_stream_infer(**grpc.probe("producer"), outputs=wanted)
        assert answers.next().as_numpy("y").tolist() == [b"0.000000:0"]


@pytest.fixture
def region(client, name):
    """64 bytes, of which the last 32 are registered. The floats count from 0."""
    key = f"/tercet-test-{os.getpid()}-{name}"
    handle = shared_memory.create_shared_memory_region(name, key, 64)
    shared_memory.set_shared_memory_region(handle, [np.arange(16, dtype=np.float32)])
    client.register_system_shared_memory(name, key, 32, offset=32)
    yield Path("/dev/shm" + key)
    client.unregister_system_shared_memory()
    shared_memory.destroy_shared_memory_region(handle)


def through(client, triton, source, target):
    x, y = triton.InferInput("x", [2], "FP32"), triton.InferRequestedOutput("y")
    x.set_shared_memory(*source)
    y.set_shared_memory(*target)
    return client.infer("labelled", [x], outputs=[y])


def test_tensors_pass_through_shared_memory(client, triton, region, name):
    assert region.name in str(client.get_system_shared_memory_status(name))
    assert "y" in str(through(client, triton, (name, 8, 4), (name, 8, 24)).get_output("y"))
    assert np.fromfile(region, np.float32).tolist() == [*range(14), 9, 10]
    client.unregister_system_shared_memory(name)
    client.unregister_cuda_shared_memory()
    with pytest.raises(InferenceServerException, match="Unable to find shared memory region"):
        through(client, triton, (name, 8), (name, 8))


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ((8, 28), (8, 0), "Invalid offset"),
        ((8, 0), (8, 2**62), "Invalid offset"),
        ((8, -4), (8, 0), "shared_memory_offset"),
        ((8, 0), (4, 0), "should be at least 8 bytes"),
        ((4, 0), (8, 0), "input byte size mismatch"),
    ],
)
def test_a_tensor_must_lie_within_its_region(client, triton, region, name, source, target, message):
    with pytest.raises(InferenceServerException, match=message):
        through(client, triton, (name, *source), (name, *target))
    assert np.fromfile(region, np.float32).tolist() == list(range(16))


def test_a_region_must_lie_within_its_file(client, triton, region, name):
    key = f"/{region.name}"
    for arguments, message in [
        ((name, key, 8), "already in manager"),
        (("other", key, 65), "do not lie within"),
        (("other", f"/../shm{key}", 8), "no slash"),
        (("other", f"{key}-absent", 8), "Unable to open"),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            client.register_system_shared_memory(*arguments)
    os.truncate(region, 36)
    with pytest.raises(InferenceServerException, match="has shrunk"):
        through(client, triton, (name, 8), (name, 8))


@pytest.mark.parametrize("route", ["infer", "infer?"])
def test_http_headers_are_forwarded(server, route):
    body = probe_body(script="return request.parameters()", **{"X-User": "forged"})
    headers = {"X-User": "ann", "Other": "1", "Priority": "u=1"}
    answer = server.http.infer("script", body, headers, route.replace("?", "?path=hypercorn"))
    parameters = json.loads(json.loads(answer.data()[0]))
    assert parameters == {"script": "return request.parameters()", "X-User": "ann"}


def test_grpc_headers_are_forwarded(server):
    request = grpc.probe("script", script="return request.parameters()")
    with grpc.connect(server) as client:
        [text] = client.infer(**request, headers={"user": "ann"}, client_timeout=60).as_numpy("y")
    parameters = json.loads(json.loads(text))
    assert parameters["user"] == "ann"
    assert not [name for name in parameters if name.startswith((":", "grpc-"))]


def test_log_settings(server, client, name):
    assert "log_verbose_level" in str(client.get_log_settings())
    client.update_log_settings({"log_verbose_level": 1, "log_format": "json"})
    try:
        value_of(start_script(server, "script", "return 1", name))
        [line] = [line for line in server.output.splitlines() if f"request '{name}'" in line]
        assert json.loads(line)["level"] == "DEBUG"
        for wrong in ({"log_format": "xml"}, {"log_file": "elsewhere"}):
            with pytest.raises(InferenceServerException, match="log"):
                client.update_log_settings(wrong)
    finally:
        client.update_log_settings({"log_verbose_level": 0, "log_format": "default"})


def test_tracing_is_off_and_refuses_tensors(client):
    assert "OFF" in str(client.get_trace_settings())
    with pytest.raises(InferenceServerException, match="tensors are not traced"):
        client.update_trace_settings(settings={"trace_level": ["TENSORS"]})


def test_statistics_by_batch_size(server, client):
    body = {"inputs": [given("INPUT0", [1, 2, 3], "UINT8", [3, 1])]}
    for _ in range(2):  # The first batch has surely finished once the second is answered.
        server.http.infer("rows", body)
    [stats] = as_dict(client, "get_inference_statistics", "rows")["model_stats"]
    [three] = [entry for entry in stats["batch_stats"] if int(entry["batch_size"]) == 3]
    assert int(three["compute_infer"]["count"]) >= 1


def test_the_response_cache(server):
    def ran(name, x, **parameters):
        assert server.http.infer("cached", probe_body(name, x, **parameters)).data() == x
        return bool(server.events("start", name))

    assert [ran("a", [1]), ran("b", [1], deadline_ms=60_000), ran("c", [2])] == [True, False, True]
    assert ran("d", [1], style="other")
    assert server.metric("nv_cache_num_hits_per_model", model="cached") == 1
    assert server.metric("nv_inference_count", model="cached") == 3
    assert [ran(f"large{n}", [n] * 2000) for n in range(3)] == [True] * 3
    assert [ran("newest", [2] * 2000), ran("evicted", [0] * 2000)] == [False, True]
    server.let_go("failed")
    assert server.http.infer("cached", probe_body("failed", cached="fail")).status == 500
    assert server.http.infer("cached", probe_body("failed", cached="fail")).status == 500
    assert len(server.events("start", "failed")) == 2


def test_an_ensemble_is_cached_as_a_whole(server):
    before = server.metric("nv_inference_exec_count", model="labelled")
    assert [server.http.infer("cached_chain", probe_body()).data() for _ in "ab"] == [[1], [1]]
    assert server.metric("nv_inference_exec_count", model="labelled") == before + 1


def test_the_asyncio_http_client(server):
    async def ask():
        async with triton_aio.InferenceServerClient(f"127.0.0.1:{server.ports['http']}") as client:
            x = triton_aio.InferInput("x", [2], "FP32").set_data_from_numpy(np.ones(2, np.float32))
            result = await client.infer("chain", [x], response_compression_algorithm="gzip")
            return await client.is_model_ready("chain"), result.as_numpy("y").tolist()

    assert asyncio.run(ask()) == (True, [1, 1])
