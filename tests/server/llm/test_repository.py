"""A language model as an ordinary model: in a repository, on Triton's routes, in an ensemble."""

import numpy as np
import pytest
import tritonclient.grpc as grpcclient

from tests.support.repos import parameter, tensor, write_ensemble, write_model
from tests.support.server import serve, wait_for
from tests.support.tiny_llm import write_tiny

LLM = 'backend: "llm"\n' + parameter("threads", 1)
BODY = {"text_input": "Hello", "max_tokens": 12, "ignore_eos": True}
SHOUT = """
    import numpy as np
    from numpy.typing import NDArray

    async def infer(x: NDArray[np.str_]) -> NDArray[np.str_]:
        return np.array([text.upper() for text in x])
"""
STEPS = """
  step { model_name: "shout" input_map { key: "x" value: "x" }
         output_map { key: "output" value: "loud" } }
  step { model_name: "beside" input_map { key: "text_input" value: "loud" }
         output_map { key: "output_ids" value: "y" } }
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    root = tmp_path_factory.mktemp("repository")
    write_tiny(write_model(root, "beside", LLM + parameter("kv_cache_tokens", 128)))
    write_model(root, "named", LLM + "max_batch_size: 2\n" + parameter("model", model))
    write_tiny(write_model(root, "other", LLM), architectures=["BertModel"])
    write_model(root, "shout", code=SHOUT)
    tensors = tensor("input", "x", "STRING", "1") + tensor("output", "y", "INT32")
    write_ensemble(root, "chain", [STEPS], tensors)
    with serve(root, "--exit-on-error=false", "--slow-reader-timeout-secs=1") as server:
        yield server


def generate(server, name="beside", **fields):
    return server.http.infer(name, BODY | fields, route="generate")


def test_generate_and_generate_stream(server):
    whole = generate(server).json
    assert (len(whole["output_ids"]), whole["finish_reason"], whole["prompt_tokens"]) == (
        12,
        "length",
        5,
    )
    body = BODY | {"parameters": {"stream": True}}
    events = server.http.infer("beside", body, route="generate_stream").events
    assert [event["output_ids"] for event in events] == whole["output_ids"]
    assert "".join(event["text_output"] for event in events) == whole["text_output"]
    assert generate(server, "named").json["output_ids"] == whole["output_ids"]
    assert generate(server, chat=True).json["prompt_tokens"] == 26


def test_over_grpc(server):
    given = grpcclient.InferInput("input_ids", [1, 5], "INT32")
    given.set_data_from_numpy(np.array([list(b"Hello")], np.int32))
    with grpcclient.InferenceServerClient(f"127.0.0.1:{server.ports['grpc']}") as client:
        results = []
        client.start_stream(lambda result, error: results.append(result or error))
        client.async_stream_infer(
            "named", [given], parameters={"max_tokens": 12, "ignore_eos": True}
        )
        [result] = wait_for(lambda: results)
    assert result.as_numpy("output_ids").tolist() == [generate(server).json["output_ids"]]


def test_as_a_step_of_an_ensemble(server):
    body = {"x": "Hello", "max_tokens": 12, "ignore_eos": True, "stream": True}
    events = server.http.infer("chain", body, route="generate_stream").events
    assert [e["y"] for e in events] == generate(server, text_input="HELLO").json["output_ids"]


def test_requests_that_outgrow_the_pool_together_take_turns(server):
    bodies = [BODY | {"text_input": f"Prompt {number}", "max_tokens": 110} for number in range(5)]
    pendings = [server.http.start("beside", body, route="generate") for body in bodies]
    together = [pending.answer().json["output_ids"] for pending in pendings]
    assert together == [generate(server, "named", **body).json["output_ids"] for body in bodies]


def test_a_deadline_gives_back_the_blocks(server):
    assert generate(server, "named", max_tokens=150_000, deadline_ms=100).status == 504
    server.wait_live(0)
    assert server.metric("tercet_kv_blocks_held") == 0


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": 124}, "maximum context length is 128 tokens"),
        ({"temperature": -1}, "temperature"),
        ({"input_ids": [1]}, "either 'text_input' or 'input_ids'"),
        ({"repetition_penalty": 1.2}, "'repetition_penalty' is not supported"),
    ],
)
def test_a_bad_request(server, fields, words):
    answer = generate(server, **fields)
    assert answer.status == 400
    assert words in answer.error


def test_no_client_can_send_kv(server):
    given = {"name": "tercet kv", "datatype": "UINT8", "shape": [1], "data": [0]}
    answer = server.http.infer("beside", {"inputs": [given]}, route="infer_stream")
    assert "unexpected inference input 'tercet kv'" in answer.body.decode()


def test_an_unsupported_architecture_is_named_at_load(server):
    assert "architecture BertModel is not supported" in server.output
