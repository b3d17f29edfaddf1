"""A language model as an ordinary model: in a repository, on Triton's routes, in an ensemble."""

import numpy as np
import openai
import psutil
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


@pytest.fixture
def client(server):
    url = f"http://127.0.0.1:{server.ports['http']}/v1"
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield client


def test_openais_routes_reach_each_language_model(server, client):
    limits = {model.id: model.max_model_len for model in client.models.list()}
    assert limits == {"beside": 128, "named": 200_000}
    more = {"ignore_eos": True, "return_token_ids": True, "repetition_penalty": 3}
    for name in limits:
        options = {"model": name, "max_tokens": 12, "temperature": 0, "extra_body": more}
        answer = client.completions.create(prompt="Hello", logprobs=1, **options)
        expected = generate(server, repetition_penalty=3).json["output_ids"]
        assert (answer.model, answer.choices[0].token_ids) == (name, expected)
        messages = [{"role": "user", "content": "Hello"}]
        _, *chunks = client.chat.completions.create(messages=messages, stream=True, **options)
        expected = generate(server, chat=True, repetition_penalty=3).json["output_ids"]
        assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == expected
    tokenized = server.http.send("POST", "/tokenize", {"model": "beside", "prompt": "Hi"}).answer()
    assert tokenized.json == {"count": 2, "max_model_len": 128, "tokens": [72, 105]}


def test_openais_routes_need_a_language_models_name(server, client):
    for name in "shout", "other", "absent":
        with pytest.raises(openai.NotFoundError, match=f"'{name}' does not exist"):
            client.completions.create(model=name, prompt="Hi")
    answer = server.http.send("POST", "/v1/completions", {"prompt": "Hi"}).answer()
    assert (answer.status, answer.json["error"]["param"]) == (400, "model")


def test_choices_that_outgrow_the_pool_together_take_turns(server, client):
    def choices(model, **options):
        more = {"ignore_eos": True, "return_token_ids": True}
        options |= {"prompt": ["One", "Two"], "n": 3, "seed": 1, "max_tokens": 70}
        return client.completions.create(model=model, extra_body=more, **options)

    streamed = [[] for _ in range(6)]
    for chunk in choices("beside", stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].token_ids
    assert streamed == [choice.token_ids for choice in choices("named").choices]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server with a key and low limits, and the folder of its model."""
    root = tmp_path_factory.mktemp("guarded")
    folder = write_tiny(write_model(root, "tiny", LLM))
    flags = "--model-control-mode=explicit", "--load-model=tiny", "--api-key=secret"
    with serve(root, *flags, "--max-requests=40", "--max-request-bytes=500000") as server:
        yield server, folder


def send(server, path, body, key="secret"):
    return server.http.send("POST", path, body, {"Authorization": f"Bearer {key}"})


def wait_live(server, count):
    wait_for(lambda: server.metric("tercet_requests_live") == count)


def test_the_key_guards_both_kinds_of_route(guarded):
    server, _ = guarded
    for path in "/tokenize", "/v1/chat/completions", "/v1/embeddings":
        assert send(server, path, {}, "wrong").answer().status == 401
    assert server.http.get("/v1/models").status == 401
    assert send(server, "/v2/models/tiny/generate", BODY, "wrong").answer().status == 403


def test_choices_count_against_the_limits(guarded):
    server, _ = guarded
    endless = {"prompt": "Hi", "n": 30, "max_tokens": 150_000, "ignore_eos": True}
    first = send(server, "/v1/completions", endless)
    wait_live(server, 30)
    assert send(server, "/v1/completions", endless).answer().status == 503
    wait_live(server, 30)
    first.hang_up()
    wait_live(server, 0)

    scored = {"prompt": "a" * 100, "echo": True, "logprobs": 20, "max_tokens": 1}
    answer = send(server, "/v1/completions", scored | {"n": 12}).answer()
    assert (answer.status, b"the answers here would exceed" in answer.body) == (503, True)
    wait_live(server, 0)
    assert send(server, "/v1/completions", scored | {"n": 4}).answer().status == 200


def test_a_reloaded_model_gets_no_prompt_from_the_old_template(guarded):
    (server, folder), body = guarded, {"messages": [{"role": "user", "content": "Hello"}]}

    def prompt():
        return send(server, "/tokenize", body).answer().json["tokens"]

    assert len(prompt()) == 26
    children = psutil.Process(server.process.pid).children(recursive=True)
    [host] = [child for child in children if "tiny_0" in "".join(child.cmdline())]
    host.suspend()
    try:
        pending = send(server, "/v1/chat/completions", body | {"n": 33, "max_tokens": 1})
        wait_live(server, 32)
        (folder / "chat_template.jinja").write_text("New")
        loading = send(server, "/v2/repository/models/tiny/load", {})
        wait_for(lambda: prompt() == list(b"New"))
    finally:
        host.resume()
    answer = pending.answer()
    assert (answer.status, b"was reloaded" in answer.body) == (503, True)
    assert loading.answer().status == 200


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
        ({"beam_width": 2}, "'beam_width' is not supported"),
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
