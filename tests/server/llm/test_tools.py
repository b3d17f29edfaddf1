"""Tools and response formats through OpenAI's client. The weights are random, so only the grammar
can make an answer valid."""

import json
import re

import jsonschema
import openai
import psutil
import pytest

from tests.server.llm.test_openai import CHAT, HELLO
from tests.support.server import wait_for
from tests.support.tiny_llm import END

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "unit": {"$ref": "#/$defs/unit"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "unit", "days"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["°C", "°F"]}},
}
SCHEMAS = {"weather": WEATHER, "time": {"type": "object", "additionalProperties": False}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time", "description": "Tell the time"}},
]


def ask(client, seed=0, messages=HELLO, **options):
    options = {"max_tokens": 400} | options
    return client.chat.completions.create(model="tiny", messages=messages, seed=seed, **options)


def format_of(schema, strict=True):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": strict}}


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]


def test_an_answer_follows_its_schema(cluster, client):
    options = {"response_format": format_of(WEATHER)}
    answers = [ask(client, seed, **options).choices[0] for seed in range(3)]
    for answer in answers:
        jsonschema.validate(json.loads(answer.message.content), WEATHER)
        assert answer.finish_reason == "stop"
    with cluster.context.client() as elsewhere:
        assert answers == [
            c.model_copy(update={"index": 0}) for c in ask(elsewhere, n=3, **options).choices
        ]
    plain = client.completions.create(model="tiny", prompt="Hi", max_tokens=99, extra_body=options)
    jsonschema.validate(json.loads(plain.choices[0].text), WEATHER)


def test_a_json_object(client):
    options = {"response_format": {"type": "json_object"}, "logit_bias": {ord("}"): 100}}
    assert ask(client, **options).choices[0].message.content == "{}"


def test_a_schema_ends_an_answer_that_min_tokens_would_prolong(client):
    options = {"response_format": format_of({"const": 7}), "extra_body": {"min_tokens": 9}}
    [choice] = ask(client, **options).choices
    assert (choice.message.content, choice.finish_reason) == ("7", "stop")


def test_a_call_is_required(client):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    names = set()
    for seed in range(4):
        bias = {ord("wt"[seed % 2]): 20}
        [choice] = ask(client, seed, logit_bias=bias, **options).choices
        [(name, arguments)] = calls_of(choice.message)
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
        names.add(name)
    assert names == set(SCHEMAS)


def test_streamed_calls_add_up_to_the_whole_ones(client):
    options = {"tools": TOOLS, "tool_choice": "required", "logit_bias": {ord("w"): 20}}
    options |= {"seed": 1, "max_tokens": 400, "extra_body": {"min_tokens": 130}}
    options["logit_bias"][END] = 100
    [whole] = ask(client, **options).choices
    with client.chat.completions.stream(model="tiny", messages=HELLO, **options) as stream:
        parts = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        [added] = stream.get_final_completion().choices
    assert calls_of(added.message) == calls_of(whole.message)
    assert len({call.id for call in added.message.tool_calls}) == 2
    assert (added.finish_reason, len(parts) > 20) == ("tool_calls", True)


def test_a_named_call_and_its_result(server, client):
    named = {"type": "function", "function": {"name": "time"}}
    [choice] = ask(client, tools=TOOLS, tool_choice=named).choices
    assert (calls_of(choice.message), choice.finish_reason) == ([("time", "{}")], "stop")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Noon"}
    messages = [*HELLO, choice.message.model_dump(), result]
    answer = ask(client, messages=messages, tools=TOOLS, max_tokens=5)
    assert answer.choices[0].message.tool_calls is None

    body = {"messages": messages, "tools": TOOLS}
    tokens = server.http.send("POST", "/tokenize", body).answer().json["tokens"]
    assert len(tokens) == answer.usage.prompt_tokens
    prompt = bytes(token for token in tokens if token < 256).decode()
    for words in "Tell the time", '{"name": "time", "arguments": {}}', "<tool_response>\nNoon":
        assert words in prompt


def conversation(calls, results):
    """Each letter is a call's id. The results are numbered in the order in which they are sent."""
    function = {"name": "time", "arguments": "{}"}
    asked = {"role": "assistant", "tool_calls": [{"id": id, "function": function} for id in calls]}
    answers = [
        {"role": "tool", "tool_call_id": id, "content": f"result {number}"}
        for number, id in enumerate(results)
    ]
    return [*HELLO, asked, *answers]


@pytest.mark.parametrize(
    ("calls", "results", "shown"), [("abc", "cab", "120"), ("aba", "aab", "021"), ("ab", "", "")]
)
def test_results_are_shown_in_the_order_of_their_calls(server, calls, results, shown):
    body = {"messages": conversation(calls, results) * 2}
    tokens = server.http.send("POST", "/tokenize", body).answer().json["tokens"]
    prompt = bytes(token for token in tokens if token < 256).decode()
    assert re.findall(r"result (\d)", prompt) == [*shown] * 2


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        (conversation("a", "z"), "for 'z' answers no open call"),
        (conversation("a", "aa"), "for 'a' answers no open call"),
        (conversation("a", "a")[-1:], "for 'a' answers no open call"),
        (conversation("a", "") + HELLO + conversation("a", "a")[-1:], "'a' answers no open call"),
        (conversation("ab", "b"), "the call 'a' has no tool message"),
    ],
)
def test_results_that_do_not_pair_with_the_calls_are_refused(client, messages, words):
    with pytest.raises(openai.BadRequestError, match=words):
        ask(client, messages=messages, max_tokens=1)


def test_a_call_that_a_stop_string_cuts_off_is_not_reported_as_made(client):
    [choice] = ask(client, tools=TOOLS[:1], tool_choice="required", stop="city").choices
    assert (calls_of(choice.message), choice.finish_reason) == ([("weather", '{"')], "stop")


def test_tools_that_may_not_be_called_change_nothing(client):
    options = {"max_tokens": 9}
    assert (
        ask(client, tools=TOOLS, tool_choice="none", **options).choices
        == ask(client, **options).choices
    )


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "text"}, "Invalid type"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"type": "string", "pattern": "^(?=a)a$"}, r"pattern '\^\(\?=a\)a\$', look-around"),
        ({"$ref": "#"}, "no answer can match it"),
        ({"enum": list(range(60_000))}, "exceed 262144 bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_that_cannot_be_enforced_is_refused(client, schema, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        ask(client, response_format=format_of(schema), stream=True)
    assert caught.value.param == "response_format"


def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(client):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    options = {"response_format": format_of(schema | {"uniqueItems": True}, strict=False)}
    assert ask(client, **options).choices[0].message.content == "[1, 1]"


# llguidance compares each pair of these patterns, and follows these references on its stack.
SLOW = {"patternProperties": {f"^a{number}x[a-z]+$": {} for number in range(9000)}}
DEEP = {"$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(8000)}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize("schema", [SLOW, DEEP], ids=["slow", "deep"])
def test_a_schema_that_defeats_the_compiler_is_refused(cluster, schema):
    answer = cluster.generation.post(CHAT, messages=HELLO, response_format=format_of(schema))
    assert (answer.status, answer.json["error"]["param"]) == (400, "response_format")
    assert "too complex" in answer.json["error"]["message"]


@pytest.mark.parametrize("n", [1, 3])
def test_a_hang_up_stops_an_answer_that_its_schema_never_ends(cluster, server, n):
    worker, endless = (
        cluster.generation,
        format_of({"type": "string", "minLength": 100_000}),
    )
    left, tokens = worker.outcomes("client_left"), worker.gauge("llm_tokens_generated")
    pending = server.start(CHAT, messages=HELLO, response_format=endless, n=n)
    wait_for(lambda: worker.gauge("llm_tokens_generated") > tokens + 10)
    pending.hang_up()
    worker.wait_idle()
    assert worker.outcomes("client_left") == left + n


def test_a_hang_up_stops_the_compiler(cluster):
    server = cluster.generation

    def working_helper():
        for child in psutil.Process(server.process.pid).children():
            if "parser_pool" in "".join(child.cmdline()) and child.status() == "running":
                return child
        return None

    pending = server.start(CHAT, messages=HELLO, response_format=format_of(SLOW))
    helper = wait_for(working_helper)
    helper.suspend()  # It now uses no CPU time, so only the hang-up can end it.
    assert server.post(prompt="Hi").status == 200
    pending.hang_up()
    wait_for(lambda: not helper.is_running())
