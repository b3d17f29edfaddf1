"""The options of sampling, several choices and the tokenizer's routes, alone and split."""

import openai
import pytest

from tests.server.llm.servers import tokens_of
from tests.server.llm.test_openai import HELLO, ON, chat, complete
from tests.support.server import wait_for
from tests.support.tiny_llm import END, prompt_of

A = ord("a")


def draw(client, prompt="Hello", **options):
    return complete(client, prompt, ON | options).choices[0].token_ids


@pytest.mark.parametrize(
    "option",
    [
        {"presence_penalty": 2},
        {"frequency_penalty": -1},
        {"repetition_penalty": 1.8},
        {"min_p": 0.4},
        {"logit_bias": {"97": 4}},
    ],
    ids=str,
)
def test_an_option_gives_the_same_answer_split_as_alone(cluster, option):
    fields = {"prompt": "Hello", "temperature": 1, "seed": 4, "max_tokens": 60} | ON
    alone, split = (tokens_of(s.post(**fields, **option)) for s in (cluster.context, cluster.proxy))
    assert split == alone != tokens_of(cluster.context.post(**fields))


def test_a_penalty_counts_the_first_token(client):
    [first] = draw(client, max_tokens=1)
    assert draw(client, repetition_penalty=1e-6, max_tokens=1)[0] in b"Hello"
    assert first not in draw(client, repetition_penalty=1e6, max_tokens=40)[1:]
    assert first not in draw(client, logit_bias={first: -100})
    assert draw(client, logit_bias={A: 100}, max_tokens=3) == [A] * 3


def test_the_limits_of_top_k_and_min_p(client):
    options = {"temperature": 1, "seed": 1}
    assert draw(client, top_k=-1, **options) == draw(client, **options) != draw(client)
    assert draw(client, min_p=1, **options) == draw(client)


@pytest.mark.parametrize("least", [0, 1, 2, 5])
def test_min_tokens_puts_off_the_end_token_and_stop_strings(client, least):
    options = {"ignore_eos": False, "min_tokens": least}
    assert draw(client, logit_bias={END: 100, A: 50}, **options) == [A] * least + [END]
    [choice] = complete(client, extra=options, logit_bias={A: 100}, stop="a").choices
    assert (choice.text, choice.finish_reason) == ("a" * least, "stop")


def test_each_prompt_has_n_choices(client):
    prompts, options = ["One", "Three"], {"temperature": 1, "max_tokens": 20}
    answer = complete(client, prompts, n=2, seed=5, **options)
    expected = [draw(client, prompt, seed=seed, **options) for prompt in prompts for seed in (5, 6)]
    assert [(c.index, c.token_ids) for c in answer.choices] == list(enumerate(expected))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (8, 80)
    ids = [list(prompt.encode()) for prompt in prompts]
    assert complete(client, ids, n=2, seed=5, **options).choices == answer.choices


def test_more_choices_than_run_at_once_are_streamed(client):
    """Each is longer than a stream's window, so those that run must be read for others to start."""
    options = {"n": 35, "max_tokens": 20}
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    [whole] = chat(client, max_tokens=20).choices
    for index in range(35):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", "length")
        assert "".join(choice.delta.content for choice in own) == whole.message.content
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (26, 700)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_frees_every_choice(cluster, server, stream):
    worker, fields = cluster.generation, {"n": 20, "max_tokens": 150_000, "stream": stream}
    before = worker.outcomes("client_left")
    pending = server.start(prompt=["One", "Two"], **fields)
    wait_for(lambda: worker.gauge("requests_live") == 32 and worker.gauge("kv_blocks_held") >= 4)
    pending.hang_up()
    worker.wait_idle()
    assert worker.outcomes("client_left") == before + 32


def test_one_bad_prompt_refuses_them_all(server, client):
    with pytest.raises(openai.BadRequestError, match="the prompt is empty"):
        complete(client, ["Hello", ""], stream=True)
    with pytest.raises(openai.BadRequestError, match="may give 500000"):
        complete(client, prompt_of(3000), echo=True, logprobs=20, n=10)
    with pytest.raises(openai.BadRequestError, match="may give 500000"):
        complete(client, prompt_of(4000), echo=True, n=128)


def test_echo(client):
    [plain] = complete(client, "Héllo").choices
    assert complete(client, "Héllo", echo=True).choices[0].text == "Héllo" + plain.text
    chunks = complete(client, "Héllo", echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Héllo" + plain.text
    answer = complete(client, [256, *"é!".encode()], echo=True, max_tokens=0, logprobs=0)
    [choice] = answer.choices
    assert (choice.text, answer.usage.completion_tokens) == ("<s>é!", 0)
    assert choice.logprobs.tokens == ["<s>", r"bytes:\xc3", r"bytes:\xa9", "!"]
    assert choice.logprobs.text_offset == [0, 3, 3, 4]


@pytest.mark.parametrize("max_tokens", [1, 6])
def test_usage_in_every_chunk(client, max_tokens):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = complete(client, max_tokens=max_tokens, stream=True, stream_options=options)
    counts = [(chunk.usage.prompt_tokens, chunk.usage.completion_tokens) for chunk in chunks]
    assert counts == [(5, count) for count in [*range(1, max_tokens + 1), max_tokens]]


def test_the_template_gets_its_own_variables(client):
    text = "<s><turn>user: Hello</s><turn>assistant: Well,"
    extra = ON | {"chat_template_kwargs": {"opening": "Well,"}}
    answer = client.chat.completions.create(
        model="tiny", messages=HELLO, temperature=0, max_tokens=16, extra_body=extra
    )
    assert answer.choices[0].token_ids == draw(client, text)


def test_tokenize_and_detokenize(server):
    def post(path, **body):
        return server.http.send("POST", path, body).answer()

    tokens = [256, *"é".encode()]
    expected = {"count": 3, "max_model_len": 200_000, "tokens": tokens}
    assert post("/tokenize", model="tiny", prompt="<s>é").json == expected
    assert post("/detokenize", tokens=tokens).json == {"prompt": "<s>é"}
    for prompt in "", "a" * 200_001:  # A client may tokenize a text in order to cut it down.
        ids = post("/tokenize", prompt=prompt).json["tokens"]
        assert post("/detokenize", tokens=ids).json == {"prompt": prompt}
    ids = post("/tokenize", messages=HELLO, add_generation_prompt=False).json["tokens"]
    assert post("/detokenize", tokens=ids).json == {"prompt": "<s><turn>user: Hello</s>"}
    assert post("/tokenize").status == post("/detokenize", tokens=[-1]).status == 400
    assert post("/tokenize", model="other", prompt="Hi").status == 404


def test_each_token_is_timed_once(cluster, server):
    def counts():
        return [
            sum(each.gauge(f"llm_{name}_seconds_count") for each in servers)
            for name in ("time_to_first_token", "inter_token")
        ]

    servers = cluster.context, cluster.generation
    firsts, others = counts()
    server.post(prompt="Hi", max_tokens=9)
    wait_for(lambda: counts() == [firsts + 1, others + 8])
    assert cluster.generation.gauge("llm_inter_token_seconds_sum") > 0
