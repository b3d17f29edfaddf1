"""From tokens to text, and from logits to tokens."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tercet.model_repo.backends.llm.detokenizer import Detokenizer
from tercet.model_repo.backends.llm.request import GenerationRequest, Options
from tercet.model_repo.backends.llm.sampling import sample
from tercet.model_repo.backends.tokenizer import parse_tokenizer
from tests.support import tiny_llm

BYTES = parse_tokenizer(json.dumps(tiny_llm.tokenizer()))
PIECES = parse_tokenizer(json.dumps(tiny_llm.piece_tokenizer()))
texts = st.text("ab é€🙂\n", min_size=1, max_size=12)


def pieces_of(tokenizer, prompt, tokens, **options):
    answer = Detokenizer(
        tokenizer, GenerationRequest(prompt, Options(**options)), len(tokens), {tiny_llm.END}
    )
    pieces = []
    while not answer.finish_reason:
        answer.add(tokens[len(pieces)])
        pieces.append(answer.take()[0])
    return pieces, answer.finish_reason


@given(st.sampled_from([BYTES, PIECES]), texts, texts)
def test_the_pieces_are_whole_characters_and_continue_the_prompt(tokenizer, prompt, rest):
    ids = tokenizer.encode(prompt + "|" + rest).ids
    cut = ids.index(ord("|")) + 1
    pieces, _ = pieces_of(tokenizer, ids[:cut], ids[cut:], ignore_eos=True)
    assert "".join(pieces) == rest


@given(st.lists(st.integers(0, 256), min_size=1, max_size=12))
def test_any_bytes_come_out_as_python_decodes_them(tokens):
    expected = bytes(token for token in tokens if token < 256).decode(errors="replace")
    assert "".join(pieces_of(BYTES, [97], tokens)[0]) == expected.rstrip("\ufffd")


@given(texts, st.lists(st.text("ab€", min_size=1, max_size=3), min_size=1, max_size=3))
def test_no_part_of_a_stop_string_is_given_out(text, stops):
    pieces, reason = pieces_of(BYTES, [97], list(text.encode()), stop=stops)
    for end in range(len(text) + 1):
        if found := [text[:end].find(stop) for stop in stops if stop in text[:end]]:
            assert ("".join(pieces), reason) == (text[: min(found)], "stop")
            break
    else:
        assert ("".join(pieces), reason) == (text, "length")


def test_a_token_may_complete_the_prompts_last_character():
    euro = list("€".encode())
    assert pieces_of(BYTES, [97, euro[0]], [*euro[1:], 98])[0] == ["", "€", "b"]


def test_the_end_token_lets_out_what_was_held():
    assert pieces_of(BYTES, [97], [97, tiny_llm.END, 98], stop=["ab"]) == (["", "a"], "stop")
    assert pieces_of(BYTES, [97], [97, tiny_llm.END, 99], ignore_eos=True) == (
        ["a", "", "c"],
        "length",
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1, "top_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_k": 3}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 2, "top_p": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_they_should_be(options, expected):
    logits = np.log(np.array([0.1, 0.4, 0.2, 0.3], np.float32))
    counts = Counter(sample(logits, Options(seed=-5, **options), at) for at in range(3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.03)
    assert set(counts) == set(np.flatnonzero(expected))
