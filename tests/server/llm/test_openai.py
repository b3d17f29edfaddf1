"""OpenAI's routes through its own client: on one server, and the same through the proxy."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.server.llm.servers import events_of, tokens_of
from tests.support.tiny_llm import END, prompt_of

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f"}}
BROKEN_CALL = {"id": "1", "function": {"name": "f", "arguments": "{"}}
ON = {"ignore_eos": True, "return_token_ids": True}


def complete(client, prompt="Hello", extra=ON, **options):
    options = {"temperature": 0} | options
    return client.completions.create(model="tiny", prompt=prompt, extra_body=extra, **options)


def chat(client, messages=HELLO, **options):
    return client.chat.completions.create(
        model="tiny", messages=messages, temperature=0, extra_body=ON, **options
    )


def spelt(tokens):
    return bytes(t for t in tokens if t < 256).decode(errors="replace").rstrip("\ufffd")


def test_health_and_models(server, client):
    assert server.http.get("/health").status == 200
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").max_model_len == 200_000


def test_other_ports_open_only_when_named(cluster):
    assert cluster.context.ports["metrics"] == cluster.context.ports["http"]
    assert cluster.generation.ports["metrics"] != cluster.generation.ports["http"]
    assert "grpc" not in cluster.generation.ports
    answer = cluster.context.http.infer(
        "tiny", {"text_input": "Hi", "max_tokens": 2}, route="generate"
    )
    assert answer.json["prompt_tokens"] == 2


def test_a_verbose_server_logs_each_request(cluster):
    name = cluster.proxy.post(prompt="Hi").json["id"]
    assert f"request '{name}' for model 'tiny'" in cluster.generation.output


def test_a_completion_of_text_or_of_token_ids(client):
    answer = complete(client, "Héllo")
    [choice] = answer.choices
    assert (choice.text, choice.finish_reason) == (spelt(choice.token_ids), "length")
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (6, 16, 22)
    assert "disaggregated" not in answer.to_json()
    for prompt in (list("Héllo".encode()), ["Héllo"], [list("Héllo".encode())]):
        assert complete(client, prompt).choices == [choice]


def test_a_chat_is_its_template_completed(client):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    answer = chat(client, messages, max_completion_tokens=9)
    text = "<s><turn>system: Be brief</s><turn>user: Hel\nlo</s><turn>assistant: "
    plain = complete(client, text, max_tokens=9)
    assert answer.choices[0].message.content == plain.choices[0].text
    assert (answer.object, answer.choices[0].message.role) == ("chat.completion", "assistant")
    assert answer.usage.total_tokens == plain.usage.total_tokens


@pytest.mark.parametrize("max_tokens", [1, 2, 300])
def test_a_stream_adds_up_to_the_whole_answer(client, max_tokens):
    streaming = {
        "max_tokens": max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    [whole] = complete(client, max_tokens=max_tokens).choices
    *chunks, last = complete(client, **streaming)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.text
    assert [t for chunk in chunks for t in chunk.choices[0].token_ids] == whole.token_ids
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (max_tokens - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], max_tokens)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1

    [whole] = chat(client, max_tokens=max_tokens).choices
    *chunks, last = chat(client, **streaming)
    assert (chunks[0].choices[0].delta.role, last.object) == ("assistant", "chat.completion.chunk")
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.message.content
    assert last.usage.completion_tokens == len(whole.token_ids) == max_tokens


def test_a_stream_never_splits_a_character(client):
    chunks = list(complete(client, max_tokens=400, temperature=2, seed=1, stream=True))
    text = "".join(chunk.choices[0].text for chunk in chunks)
    assert text == spelt([token for chunk in chunks for token in chunk.choices[0].token_ids])
    assert any("\x7f" < character != "\ufffd" for character in text)


def test_the_end_token_stops_it_unless_it_is_ignored(client):
    options = {"temperature": 2, "seed": 3}
    [ended] = complete(client, extra={"return_token_ids": True}, max_tokens=1200, **options).choices
    assert (ended.token_ids[-1], ended.finish_reason) == (END, "stop")
    [longer] = complete(client, max_tokens=len(ended.token_ids) + 2, **options).choices
    assert (longer.token_ids[:-2], longer.finish_reason) == (ended.token_ids, "length")


def test_stop_strings(client):
    options = {"max_tokens": 60, "temperature": 1, "seed": 2}
    text = complete(client, **options).choices[0].text
    for at in range(0, 12, 3):  # The first of them span the two phases.
        stop = text[at : at + 2]
        expected = text[: text.index(stop)]
        [choice] = complete(client, stop=stop, **options).choices
        assert (choice.text, choice.finish_reason) == (expected, "stop")
        chunks = complete(client, stop=["never", stop], stream=True, **options)
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_an_answer_that_ends_on_its_first_token_still_streams_it(server):
    firsts = (
        (seed, server.post(prompt="Hi", temperature=2, seed=seed, max_tokens=1))
        for seed in range(99)
    )
    seed, text = next((s, text) for s, a in firsts if (text := a.json["choices"][0]["text"]))
    options = {"prompt": "Hi", "temperature": 2, "seed": seed, "stream": True}
    for extra, expected in ({"max_tokens": 1}, (text, "length")), ({"stop": text}, ("", "stop")):
        answer = server.post(**options, **extra)
        chunk, done = events_of(answer.body)
        assert (chunk["choices"][0]["text"], chunk["choices"][0]["finish_reason"]) == expected
        assert done == "[DONE]"
        assert answer.headers["Content-Type"].startswith("text/event-stream")


def test_a_seed_gives_the_same_answer_on_any_path(cluster, client):
    def draw(**options):
        return complete(client, **{"temperature": 1} | options).choices[0].token_ids

    elsewhere = cluster.context.post(prompt="Hello", temperature=1, top_p=0.9, seed=7, **ON)
    assert draw(seed=7, top_p=0.9) == tokens_of(elsewhere) != draw(seed=8, top_p=0.9)
    assert draw() != draw()
    assert draw(top_p=0) == draw(temperature=0)


def test_more_callers_than_a_batch_each_get_their_own_answer(cluster, server):
    def send(target, number):
        return tokens_of(target.post(prompt=prompt_of(1 + 13 * number, number), **ON))

    with ThreadPoolExecutor(12) as threads:
        together = list(threads.map(send, [server] * 12, range(12)))
    assert together == [send(cluster.context, number) for number in range(12)]


def test_usage_tells_what_the_cache_gave(server):
    prompt = prompt_of(70, server.ports["http"])
    answers = [server.post(prompt=prompt).json["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in answers] == [0, 64]


def test_parameters_that_ask_for_nothing_are_taken(client):
    neutral = {"n": 1, "frequency_penalty": 0, "logprobs": None, "echo": False, "user": "me"}
    assert complete(client, **neutral).choices == complete(client).choices


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        ("/v1/completions", name, value)
        for name, value in [
            *(("n", 0), ("best_of", 3), ("logprobs", 21), ("min_tokens", 17), ("suffix", "x")),
            *(("presence_penalty", 2.5), ("repetition_penalty", 0), ("made_up", 1)),
            *(("logit_bias", {"a": 2}), ("logit_bias", {"259": 2}), ("logit_bias", {"1": 101})),
            *(("top_k", -2), ("min_p", 2), ("prompt", ["a"] * 1025)),
            *(("temperature", -1), ("temperature", "hot"), ("top_p", 1.5), ("max_tokens", 0)),
            *(("seed", 2**70), ("stop", [""]), ("stop", ["x"] * 17), ("stream", "yes")),
            *(("prompt", ["a", 1]), ("prompt", None), ("prompt", [1.5])),
        ]
    ]
    + [
        (CHAT, "tools", [{"type": "function"}]),
        (CHAT, "tools", [TOOL, TOOL]),
        (CHAT, "tools", [{"type": "function", "function": {"name": 'a"b'}}]),
        (CHAT, "tool_choice", "required"),
        (CHAT, "tool_choice", TOOL),
        (CHAT, "top_logprobs", 2),
        (CHAT, "response_format", {"type": "json_schema"}),
        (CHAT, "chat_template_kwargs", {"messages": []}),
        (CHAT, "chat_template_kwargs", {"deep": json.loads("[" * 70 + "]" * 70)}),
        (CHAT, "messages", [{"role": "tool", "content": "For which call?"}]),
        (CHAT, "messages", [{"role": "assistant", "tool_calls": [BROKEN_CALL]}]),
        (CHAT, "messages", []),
        (CHAT, "messages", [{"role": "assistant", "content": "", "function_call": {"name": "f"}}]),
        (CHAT, "messages", [{"role": "user"}]),
        (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
    ],
    ids=lambda value: str(value)[:60],
)
def test_what_cannot_be_honoured_is_refused_by_name(cluster, path, name, value):
    fields = {"messages": HELLO} if path == CHAT else {"prompt": "Hi"}
    for server in (cluster.generation, cluster.proxy):
        answer = server.post(path, **fields | {name: value})
        error = answer.json["error"]
        assert (answer.status, error["type"], error["param"]) == (
            400,
            "invalid_request_error",
            name,
        )
        assert name in error["message"]


def test_a_body_of_countless_values_is_not_decoded(server):
    body = b'{"prompt": "Hi", "metadata": [%b[]]}' % (b"[]," * 2_000_000)
    answer = server.http.send("POST", "/v1/completions", body).answer()
    assert (answer.status, answer.json["error"]["type"]) == (413, "invalid_request_error")


def test_errors_have_openais_shape(server, client):
    with pytest.raises(openai.NotFoundError, match="'other' does not exist") as caught:
        client.completions.create(model="other", prompt="Hi")
    assert caught.value.code == "model_not_found"
    for options in ({"max_tokens": 200_000}, {"prompt": "x" * 2_000_000}):
        with pytest.raises(openai.BadRequestError, match="200000 tokens") as caught:
            complete(client, stream=True, **options)
        assert caught.value.code == "context_length_exceeded"
    for prompt, words in ("", "empty"), ([], "empty"), ([259], "token 259"), ([-1], "token -1"):
        with pytest.raises(openai.BadRequestError, match=words):
            complete(client, prompt)
    with pytest.raises(openai.BadRequestError, match="a system message must come first"):
        chat(client, [*HELLO, {"role": "system", "content": "Late"}])
    with pytest.raises(openai.NotFoundError, match="/v1/responses is not supported"):
        client.responses.create(model="tiny", input="Hi")
    for body in (b"", b"[]", b'{"prompt": "\\ud800"}', b'{"prompt": "\xff"}', b"[" * 100_000):
        answer = server.http.send("POST", "/v1/completions", body).answer()
        assert (answer.status, answer.json["error"]["type"]) == (400, "invalid_request_error")
    marked = server.http.send("POST", "/v1/completions", b'\xef\xbb\xbf{"prompt": "Hi"}\r\n')
    assert marked.answer().status == 200
