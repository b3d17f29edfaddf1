"""Logprobs and the repetition penalty against transformers, alone and split."""

import pytest

from tests.server.llm.test_openai import HELLO, ON, chat, complete
from tests.support.tiny_llm import prompt_of

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def reference(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def expected(reference, tokens, count):
    """For each token after the first: its logprob, and the highest `count` in its place."""
    with torch.no_grad():
        rows = reference(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    own = rows[range(len(rows)), tokens[1:]].tolist()
    return own, rows.topk(count).values.tolist()


def close_to(values):
    return pytest.approx(values, abs=2e-3)


def test_a_prompt_is_scored_as_lm_eval_asks(client, reference):
    """The longer takes several steps, and the second time it is in the prefix cache."""
    prompts = [prompt_of(130, 77), prompt_of(1), prompt_of(9)]
    for _ in range(2):
        answer = complete(client, prompts, echo=True, logprobs=2, max_tokens=1)
        for prompt, choice in zip(prompts, answer.choices, strict=True):
            own, best = expected(reference, prompt + choice.token_ids, 2)
            found = choice.logprobs
            assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
            assert found.token_logprobs[1:] == close_to(own)
            rows = zip(found.tokens[1:], found.top_logprobs[1:], own, best, strict=True)
            for token, top, logprob, highest in rows:
                assert [top[token], *list(top.values())[:2]] == close_to([logprob, *highest])


@pytest.mark.parametrize("max_tokens", [1, 12])
def test_an_answers_logprobs_are_the_models_own(client, reference, max_tokens):
    options = {"temperature": 2, "seed": 1, "frequency_penalty": 1, "max_tokens": max_tokens}
    [choice] = complete(client, logprobs=0, **options).choices
    own, _ = expected(reference, [*b"Hello", *choice.token_ids], 1)
    assert choice.logprobs.token_logprobs == close_to(own[4:])
    chunks = complete(client, logprobs=0, stream=True, **options)
    assert [p for c in chunks for p in c.choices[0].logprobs.token_logprobs] == close_to(own[4:])


def test_a_chats_logprobs(server, client, reference):
    prompt = server.http.send("POST", "/tokenize", {"messages": HELLO}).answer().json["tokens"]
    options = {"logprobs": True, "top_logprobs": 3, "max_tokens": 8}
    [choice] = chat(client, **options).choices
    own, best = expected(reference, prompt + choice.token_ids, 3)
    _, *chunks = chat(client, stream=True, **options)
    streamed = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    for entries in choice.logprobs.content, streamed:
        assert [entry.bytes for entry in entries] == [[token] for token in choice.token_ids]
        assert [entry.logprob for entry in entries] == close_to(own[-8:])
        tops = [top.logprob for entry in entries for top in entry.top_logprobs]
        assert tops == close_to([value for row in best[-8:] for value in row])


def test_the_repetition_penalty(client, reference):
    prompt = prompt_of(40, 3)
    tokens = reference.generate(
        torch.tensor([prompt]), max_new_tokens=30, repetition_penalty=1.5, do_sample=False
    )[0, 40:].tolist()
    options = {"extra": ON | {"repetition_penalty": 1.5}, "max_tokens": len(tokens)}
    assert complete(client, prompt, **options).choices[0].token_ids == tokens
    assert complete(client, prompt, max_tokens=len(tokens)).choices[0].token_ids != tokens
