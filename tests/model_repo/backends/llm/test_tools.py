"""Each form of tool call: as a chat template writes it, and as its grammar allows it."""

import json

import pytest

from tercet.model_repo.backends.llm.chat_template import ChatTemplate
from tercet.model_repo.backends.llm.grammar import Vocabulary
from tercet.model_repo.backends.llm.request import CallForm, Details, Grammar, Schema
from tercet.model_repo.backends.tokenizer import parse_tokenizer
from tests.support import tiny_llm

MARKERS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<think>", "</think>"]
TOOL = {"type": "function", "function": {"name": "f", "description": "Adds", "parameters": {}}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": {"a": "é"}}}
MESSAGES = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "3", "tool_call_id": "call_1"},
    {"role": "user", "content": "Why?"},
]
TAGGED = '<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'
BARE = '{"name": "f", "parameters": {"a": "é"}}'
LISTED = '[TOOL_CALLS][{"name": "f", "arguments": {"a": "é"}}]'
PLAIN = "{% for m in messages %}({{ m.role }}: {{ m.content }}){% endfor %}"


def writing(call):
    return (
        "{% for t in tools or [] %}{{ t.function.description }}{% endfor %}"
        "{% for m in messages %}({{ m.role }}: {{ m.content }}"
        "{% for c in m.tool_calls %}" + call + "{% endfor %}){% endfor %}"
    )


WRITERS = {
    CallForm.TAGGED: writing("<tool_call>\n{{ c.function | tojson }}\n</tool_call>"),
    CallForm.BARE: writing(
        '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
    ),
    CallForm.LISTED: writing(
        "{{ raise_exception('bad id') if c.id | length != 9 }}"
        "[TOOL_CALLS][{{ c.function | tojson }}]"
    ),
}
WRITTEN = {CallForm.TAGGED: TAGGED, CallForm.BARE: BARE, CallForm.LISTED: LISTED}


def template_of(folder, source):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": source}))
    return ChatTemplate(folder)


@pytest.mark.parametrize("form", CallForm)
def test_a_template_that_knows_tools_writes_them_itself(tmp_path, form):
    template = template_of(tmp_path, WRITERS[form])
    expected = f"Adds(user: Hi)(assistant: {WRITTEN[form]})(tool: 3)(user: Why?)"
    assert (template.call_form, template.render(MESSAGES, [TOOL], {})) == (form, expected)


def test_a_template_for_tools_is_used_only_with_them(tmp_path):
    sources = {"default": PLAIN, "tool_use": "Tools: " + WRITERS[CallForm.BARE]}
    template = template_of(tmp_path, [{"name": n, "template": t} for n, t in sources.items()])
    assert template.render(MESSAGES[:1], [], {}) == "(user: Hi)"
    assert template.render(MESSAGES[:1], [TOOL], {}) == "Tools: Adds(user: Hi)"
    assert BARE in template.render(MESSAGES, [], {})


@pytest.mark.parametrize(
    ("source", "start"),
    [
        (PLAIN, "(system: You can call"),
        (writing("<function={{ c.function.name }}>"), "(system: You can call"),
        ("{{ raise_exception('no') if messages[0].role == 'system' }}" + PLAIN, "(user: You can"),
    ],
)
def test_any_other_template_is_told_of_tools_in_its_messages(tmp_path, source, start):
    template = template_of(tmp_path, source)
    text = template.render(MESSAGES, [TOOL], {})
    assert (template.call_form, text[: len(start)]) == (CallForm.TAGGED, start)
    assert json.dumps(TOOL) in text
    assert text.endswith(
        f"Hi)(assistant: {TAGGED})(user: <tool_response>\n3\n</tool_response>\nWhy?)"
    )


@pytest.fixture(params=[[], MARKERS], ids=["spelt out", "special tokens"])
def allows(request, tmp_path):
    tokenizer = tiny_llm.tokenizer()
    added = tokenizer["added_tokens"]
    for marker in request.param:
        added.append(added[0] | {"id": 256 + len(added), "content": marker})
    (tmp_path / "tokenizer.json").write_text(source := json.dumps(tokenizer))
    vocabulary = Vocabulary(Details(str(tmp_path), 99, 256 + len(added), (tiny_llm.END,), 0))

    def allows(text, **fields):
        schema = Schema('{"properties": {"a": {"type": "string"}}, "type": "object"}', True)
        matcher = vocabulary.matcher(Grammar(functions=(("f", schema),), **fields))
        for token in [*parse_tokenizer(source).encode_batch([text])[0].ids, tiny_llm.END]:
            if not matcher.allowed()[token]:
                return False
            matcher.advance(token)
        return True

    return allows


@pytest.mark.parametrize("form", CallForm)
def test_a_grammar_allows_what_the_template_writes(allows, form):
    call = WRITTEN[form]
    for free in False, True:
        assert allows(call, form=form, allows_text=free)
        assert not allows(call.replace('"é"', "1"), form=form, allows_text=free)
        assert not allows(call.replace('"f"', '"g"'), form=form, allows_text=free)
        assert allows("No {need}.", form=form, allows_text=free) == free
    for text in call, '{"city": 1}', '{"name": "Ann"}', "[1]":
        assert allows(text, form=form, answer=Schema("{}", True))


def test_several_calls_need_to_be_allowed(allows):
    twice = {
        CallForm.TAGGED: f"{TAGGED}\n{TAGGED}",
        CallForm.LISTED: f"{LISTED[:-1]}, {LISTED.removeprefix('[TOOL_CALLS][')}",
    }
    for form, text in twice.items():
        assert allows(text, form=form, parallel=True)
        assert not allows(text, form=form)


def test_text_may_come_before_a_strict_call(allows):
    text = f"<think>\nHm\n</think>\n\nI will add.\n{TAGGED}"
    assert allows(text, allows_text=True)
    assert not allows(text.replace('"é"', "1"), allows_text=True)
