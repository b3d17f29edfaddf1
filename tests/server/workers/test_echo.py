"""The echo example, as the real client sees it, on Trio and on asyncio."""

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc.model_config_pb2 import ModelConfig
from tritonclient.utils import InferenceServerException

from tests.server.workers.support import ECHO, PYTHON, running, wait_instances, worker_port
from tests.support import http
from tests.support.grpc import connect, given, streaming

TENSORS = {
    "INT32": np.arange(16, dtype=np.int32),
    "BYTES": np.array([b"\x00\xff%d" % number for number in range(16)], object),
    "FP32": np.array([1, 2.5, np.inf, -0.0], np.float32),
}
FAULTS = {
    "malformed_response": ("INTERNAL", 500, "missing required field `data_type`"),
    "data_mismatch": ("INVALID_ARGUMENT", 400, "shape implies 16 elements, but its data has 3"),
    "raise_exception": ("INTERNAL", 500, "ValueError: the echo worker was asked to fail"),
}


@pytest.fixture(scope="module", params=["trio", "asyncio"])
def server(request, front):
    code = ECHO.read_text()
    if request.param == "asyncio":
        code = code.replace("trio.run(worker.serve)", "import asyncio; asyncio.run(worker.serve())")
    with running(*PYTHON, "-c", code, worker_port(front)) as worker:
        wait_instances(front, "echo", 1)
        yield front
        worker.process.terminate()
        assert worker.wait_exit() == 0
        assert "lost" not in worker.output


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


def echo(**parameters):
    inputs = [given(datatype.lower(), array, datatype) for datatype, array in TENSORS.items()]
    return {"model_name": "echo", "inputs": inputs, "parameters": parameters}


def check_echoed(result):
    for datatype, array in TENSORS.items():
        np.testing.assert_array_equal(result.as_numpy(datatype.lower()), array, strict=True)
    assert result.get_response().parameters["processed"].bool_param


def test_the_config_comes_back_whole(client):
    expected = ModelConfig(
        name="echo",
        platform="custom",
        input=[
            {"name": "input", "data_type": "TYPE_STRING", "dims": [-1]},
            {"name": "optional_input", "data_type": "TYPE_INT32", "dims": [-1], "optional": True},
        ],
        output=[{"name": "dummy_output", "data_type": "TYPE_STRING", "dims": [-1]}],
        model_transaction_policy={"decoupled": True},
    )
    assert client.get_model_config("echo").config == expected
    assert client.get_model_metadata("echo").platform == "custom"
    assert client.is_model_ready("echo")


def test_unlisted_tensors_are_echoed_by_a_unary_call_and_on_a_stream(client):
    check_echoed(client.infer(**echo()))
    with streaming(client) as answers:
        client.async_stream_infer(**echo())
        check_echoed(answers.next())


def test_parameters_keep_their_types(client):
    result = client.infer(**echo(yes=True, no=False, one=1, text="1", half=0.5))
    assert result.get_response(as_json=True)["parameters"] == {
        "yes": {"bool_param": True},
        "no": {"bool_param": False},
        "one": {"int64_param": "1"},
        "text": {"string_param": "1"},
        "half": {"double_param": 0.5},
        "processed": {"bool_param": True},
    }


def test_only_the_outputs_that_were_asked_for_come_back(client):
    result = client.infer(**echo(), outputs=[tritonclient.grpc.InferRequestedOutput("fp32")])
    assert [output.name for output in result.get_response().outputs] == ["fp32"]


def test_http_echoes_json_and_binary(server):
    answer = server.http.infer("echo", {"inputs": [http.given("any", [1, 2], "INT32")]})
    assert answer.data("any") == [1, 2]
    large = np.arange(1 << 20, dtype=np.float32)
    tensor = tritonclient.http.InferInput("large", [len(large)], "FP32").set_data_from_numpy(large)
    with tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.ports['http']}") as client:
        result = client.infer("echo", [tensor])
    np.testing.assert_array_equal(result.as_numpy("large"), large)
    assert result.get_output("large")["parameters"] == {"binary_data_size": large.nbytes}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gives_its_status_and_harms_nothing_else(server, client, fault):
    status, http_status, words = FAULTS[fault]
    with pytest.raises(InferenceServerException, match=words) as raised:
        client.infer(**echo(**{fault: True}))
    assert raised.value.status() == f"StatusCode.{status}"
    assert (
        server.http.infer("echo", {"inputs": [], "parameters": {fault: True}}).status == http_status
    )
    with streaming(client) as answers:
        client.async_stream_infer(**echo(**{fault: True}))
        assert words in answers.next().message()
        client.async_stream_infer(**echo())
        check_echoed(answers.next())
    check_echoed(client.infer(**echo()))
    server.wait_live(0)
