"""Calls of tools are found in each model's form, however the text is cut up."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tercet.server.openai.tool_calls import CallParser

ARGUMENTS = r'{"a": {"b": "}\"</tool_call>\\"}}'
CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
F = ("f", ARGUMENTS)
CALLS = [
    (TAGGED, "", [F]),
    (f"Let me see.\n{TAGGED}\n{TAGGED}\n", "Let me see.", [F, F]),
    (f"<think>\nHm\n</think>\n\n{TAGGED}", "<think>\nHm\n</think>", [F]),
    (f"\n{CALL}\n", "", [F]),  # The tags were special tokens, which have no text.
    (f'{{"name": "f", "parameters": {ARGUMENTS}}}; {CALL}', "", [F, F]),
    (f'{{"type": "function", "name": "f", "parameters": {ARGUMENTS}}}', "", [F]),
    (f'[TOOL_CALLS] [{CALL[:-1]}, "id": "a"}}, {CALL}]', "", [F, F]),
    ('<tool_call>{"arguments": {"a":1.10}, "name": "g"}</tool_call>', "", [("g", '{"a":1.10}')]),
    ('<tool_call>{"name": "g"}</tool_call>', "", [("g", "{}")]),
    ('<tool_call>\n{"name": "f", "arguments": {"cut', "", [("f", '{"cut')]),
    (f"{TAGGED} Done.", " Done.", [F]),
]
TEXTS = [
    *("", " ", "[1, 2]", "a < b <tool", "<tool_call> is a tag", f"Write {CALL} for it"),
    *('{"name": "f"}', '{"name": "other", "arguments": {}}', '{"city": {}}', '{"name": "f", '),
    *("<tool_call>{not json}</tool_call>", " " * 200 + "{", '{"name":' + "[" * 5000 + "}"),
]


def parsed(pieces, parallel=True):
    parser, content, calls = CallParser({"f", "g"}, parallel=parallel), "", []
    for number, piece in enumerate(pieces, 1):
        text, parts = parser.feed(piece, is_last=number == len(pieces))
        content += text
        for part in parts:
            calls += [(part.name, "")] if part.name else []
            calls[part.index] = calls[part.index][0], calls[part.index][1] + part.arguments
    return content, calls


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    CALLS + [(text, text, []) for text in TEXTS],
    ids=lambda value: str(value)[:30],
)
def test_calls_and_content(text, content, calls):
    assert parsed([text]) == parsed([*text, ""]) == (content, calls)
    assert parsed([text], parallel=False) == (content, calls[:1])


@given(st.lists(st.sampled_from([*'{}[",:\\ a', "<tool_call>", "</tool_call>", CALL, '"name"'])))
def test_no_text_is_lost_unless_it_has_a_call(pieces):
    content, calls = parsed([*pieces, ""])
    assert (content, calls) == parsed(["".join(pieces)])
    assert calls or content == "".join(pieces)


def test_a_json_answer_is_not_held_back():
    text = '{"city": "Par'
    assert CallParser({"f"}, parallel=True).feed(text, is_last=False) == (text, [])
