"""The protocol, as Triton's own clients see it."""

import asyncio

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from tests.support.grpc import CANCEL_STYLES, Answers, address, connect, given, probe, streaming
from tests.support.repos import write_chain, write_identity, write_probe
from tests.support.server import serve, wait_for

TYPED = {
    "BOOL": ("bool_contents", [True, False]),
    "INT8": ("int_contents", [-128, 127]),
    "UINT64": ("uint64_contents", [0, 2**64 - 1]),
    "FP64": ("fp64_contents", [0.1, -2.0]),
    "BYTES": ("bytes_contents", [b"", b"\xff\x00a"]),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for model in ("first", "second"):
        write_probe(root, model)
    write_probe(root, "producer", "producer")
    write_chain(root, "chain", "first", "second")
    return root


@pytest.fixture(scope="module")
def server(root, tmp_path_factory):
    typed = tmp_path_factory.mktemp("typed")
    for datatype in TYPED:
        write_identity(typed, datatype, datatype.replace("BYTES", "STRING"))
    with serve(root, typed, f"--grpc-max-message-size={20 << 20}") as server:
        yield server


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(address(server)) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def failure(function, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        function(*arguments, **options)
    return f"{caught.value.status().removeprefix('StatusCode.')}: {caught.value.message()}"


def typed_request(datatype, field, values):
    tensor = {"name": "INPUT0", "datatype": datatype, "shape": [2], "contents": {field: values}}
    return service_pb2.ModelInferRequest(model_name=datatype, inputs=[tensor])


def is_final(result):
    return result.get_response().parameters["triton_final_response"].bool_param


def test_health_and_metadata(server, client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("first", "1")
    assert not client.is_model_ready("first", "2")
    assert client.get_server_metadata(as_json=True) == server.http.get("/v2").json
    [x] = client.get_model_metadata("first").inputs
    assert (x.name, x.datatype, x.shape) == ("x", "FP32", [-1])
    assert client.get_model_config("producer").config.model_transaction_policy.decoupled


def test_statistics_count_inferences(client):
    [before] = client.get_inference_statistics("second").model_stats
    client.infer(**probe("second"))
    [after] = [s for s in client.get_inference_statistics().model_stats if s.name == "second"]
    assert after.inference_stats.success.count == before.inference_stats.success.count + 1


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("size", [0, 3, 4 << 20])
def test_raw_contents(client, compression, size):
    x = np.arange(size, dtype=np.float32) % 7
    result = client.infer(**probe("first", "é", x), compression_algorithm=compression)
    assert np.array_equal(result.as_numpy("y"), x)
    assert (result.get_response().id, result.get_response().model_version) == ("é", "1")


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_message_over_the_limit_is_refused(client, compression):
    said = failure(
        client.infer, **probe("first", x=np.zeros(6 << 20)), compression_algorithm=compression
    )
    assert said.startswith("RESOURCE_EXHAUSTED: Received message larger than max")
    assert "--grpc-max-message-size" in said


@pytest.mark.parametrize("datatype", TYPED)
def test_typed_contents(stub, datatype):
    field, values = TYPED[datatype]
    result = triton.InferResult(stub.ModelInfer(typed_request(datatype, field, values)))
    assert result.as_numpy("OUTPUT0").tolist() == values
    assert result.as_numpy("OUTPUT0").dtype == triton_to_np_dtype(datatype)


@pytest.mark.parametrize(
    ("field", "values", "words"),
    [
        ("int_contents", [1, 128], "the value 128 in input tensor 'INPUT0'"),
        ("int_contents", [1], "input byte size mismatch"),
        ("fp32_contents", [1, 2], "unexpected explicit tensor data for input tensor 'INPUT0'"),
    ],
)
def test_wrong_typed_contents(stub, field, values, words):
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(typed_request("INT8", field, values))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert words in caught.value.details()


@pytest.mark.parametrize(
    ("change", "start"),
    [
        ({"model_name": "né%41\r\n"}, "NOT_FOUND: Request for unknown model: 'né%41\r\n' is not"),
        ({"model_name": "é" * 100_000}, "NOT_FOUND: Request for unknown model: 'ééé"),
        ({"model_version": "x"}, "INVALID_ARGUMENT: failed to get model version"),
        ({"model_name": "producer"}, "UNIMPLEMENTED: ModelInfer RPC doesn't support models with"),
        ({"inputs": [given("x", np.ones(1), "FP64")]}, "INVALID_ARGUMENT: [request id: "),
        ({"inputs": [triton.InferInput("x", [1], "FP32")]}, "INVALID_ARGUMENT: unable to find"),
        ({"outputs": [triton.InferRequestedOutput("y", -2)]}, "INVALID_ARGUMENT: 'classificat"),
    ],
    ids=["model", "long", "version", "decoupled", "datatype", "no data", "classification"],
)
def test_errors(client, change, start):
    assert failure(client.infer, **probe("first") | change).startswith(start)


def test_other_methods_are_unimplemented_by_name(client):
    said = failure(
        client.register_cuda_shared_memory, name="r", raw_handle="", device_id=0, byte_size=1
    )
    assert said == "UNIMPLEMENTED: Tercet does not implement the method 'CudaSharedMemoryRegister'"


def test_asyncio_client(server):
    async def main():
        async with triton_aio.InferenceServerClient(address(server)) as client:
            return await asyncio.gather(*(client.infer(**probe("chain", x=[n])) for n in range(50)))

    assert [result.as_numpy("y")[0] for result in asyncio.run(main())] == list(range(50))


def test_a_stream_runs_requests_at_once_and_answers_in_order(server, client, name):
    with streaming(client) as answers:
        client.async_stream_infer(**probe("first", name, first="hold"))
        client.async_stream_infer(**probe("second", f"{name}b"))
        client.async_stream_infer(**probe("producer", "decoupled", count=1))
        server.wait_event("end", f"{name}b")
        assert answers.next().get_response().id == "decoupled"
        server.let_go(name)
        results = [answers.next(), answers.next()]
    assert [(r.get_response().id, is_final(r)) for r in results] == [
        (name, True),
        (f"{name}b", True),
    ]


@pytest.mark.parametrize("empty_final", [False, True])
def test_decoupled_responses(client, empty_final):
    answers = []
    client.start_stream(lambda result, error: answers.append(error or result))
    client.async_stream_infer(
        **probe("producer", fail_at=1), enable_empty_final_response=empty_final
    )
    client.stop_stream()
    first, error, last, *rest = answers
    assert [(r.as_numpy("y")[0], is_final(r)) for r in (first, last)] == [(0, False), (2, False)]
    assert "the probe failed" in error.message()
    assert [(r.as_numpy("y"), is_final(r)) for r in rest] == [(None, True)] * empty_final


def test_large_responses_of_many_requests_do_not_mix(client):
    with streaming(client) as answers:
        for request_id in "abc":
            client.async_stream_infer(**probe("producer", request_id, size=1 << 19, thread=True))
        results = [answers.next() for _ in range(9)]
    for request_id in "abc":
        own = [r.as_numpy("y") for r in results if r.get_response().id == request_id]
        assert [(y.min(), y.max()) for y in own] == [(0, 0), (1, 1), (2, 2)]


def test_triton_grpc_error_ends_the_stream_and_its_requests(server, client, name):
    with streaming(client, headers={"triton_grpc_error": "true"}) as answers:
        client.async_stream_infer(**probe("nope"))
        assert answers.next().status() is None  # As in Triton, only a model's error ends it.
        client.async_stream_infer(**probe("first", name, first="hold"))
        server.wait_event("start", name)
        client.async_stream_infer(**probe("producer", fail_at=0))
        assert answers.next().status() == "StatusCode.INTERNAL"
        server.wait_event("cancelled", name)


SEEN = {
    "cancel_future": "StatusCode.CANCELLED",
    "stop_stream": "StatusCode.CANCELLED",
    "time_out": "StatusCode.DEADLINE_EXCEEDED",
    "cancel_task": "CancelledError",
    "cancel_iterator": "CancelledError",
}


@pytest.mark.parametrize("model", ["first", "chain"])
@pytest.mark.parametrize("style", CANCEL_STYLES)
def test_a_cancel_reaches_the_running_model(server, style, model, name):
    request = probe(model, name, first="hold")
    cancel = CANCEL_STYLES[style]
    with cancel(address(server), request, lambda: server.wait_event("start", name)) as seen:
        assert seen == SEEN[style]
        server.wait_event("cancelled", name, "first")
        server.wait_live(0)
    assert not server.events("start", name, "second")


@pytest.mark.parametrize("style", CANCEL_STYLES)
def test_a_cancelled_request_leaves_the_queue(server, client, style, name):
    blocker = f"{name}b"
    client.async_infer(**probe("first", blocker, first="hold"), callback=(answers := Answers()))
    server.wait_event("start", blocker)
    failures = server.metric("nv_inference_request_failure", reason="CANCELED")
    cancel = CANCEL_STYLES[style]
    with cancel(address(server), probe("first", name), lambda: server.wait_live(2)) as seen:
        assert seen == SEEN[style]
        wait_for(
            lambda: server.metric("nv_inference_request_failure", reason="CANCELED") > failures
        )
        server.wait_live(1)
        server.let_go(blocker)
        assert answers.next().as_numpy("y") == [1]
        client.infer(**probe("first"))
    assert not server.events("start", name)


def test_sigterm_finishes_accepted_calls_and_closes_what_is_idle(root):
    with (
        serve(root, "--exit-timeout-secs=1000") as server,
        connect(server) as client,
        connect(server) as other,
        grpc.insecure_channel(address(server)) as channel,
        streaming(client) as busy,
        streaming(other) as idle,
    ):
        health, ask = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
        watch = health.Watch(ask)
        assert (
            health.Check(ask).status == next(watch).status == health_pb2.HealthCheckResponse.SERVING
        )
        other.async_stream_infer(**probe("first"))
        idle.next()
        client.async_infer(**probe("first", "a", first="hold"), callback=(unary := Answers()))
        client.async_stream_infer(**probe("second", "b", second="hold"))
        server.wait_live(2)
        server.process.terminate()
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert idle.next().status() == "StatusCode.UNAVAILABLE"
        server.let_go("a")
        server.let_go("b")
        assert unary.next().as_numpy("y") == busy.next().as_numpy("y") == [1]
        assert "Server is stopping" in busy.next().message()
        assert server.process.wait(60) == 0


def test_tls_and_the_connection_limit(tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    write_probe(tmp_path / "models", "first")
    flags = (f"--tls-cert={pem}", f"--tls-key={pem}", "--max-connections=1")
    options = {
        "creds": grpc.ssl_channel_credentials(authority.cert_pem.bytes()),
        "channel_args": [("grpc.use_local_subchannel_pool", 1)],
    }
    with (
        serve(tmp_path / "models", *flags) as server,
        triton.InferenceServerClient(address(server), **options) as client,
        triton.InferenceServerClient(address(server), **options) as extra,
    ):
        x = np.arange(500_000, dtype=np.float32)
        assert np.array_equal(client.infer(**probe("first", x=x)).as_numpy("y"), x)
        assert failure(extra.is_server_live).startswith("UNAVAILABLE: too many connections")
        server.process.terminate()
        assert server.process.wait(60) == 0
