"""When each adapter hangs up on a server, under the mock clock, and how chunks are added up."""

import json
from contextlib import ExitStack, asynccontextmanager

import httpx2
import pytest
import trio

from tercet.server.llm.proxy.chunks import WholeAnswer
from tercet.server.llm.proxy.completion import parse
from tercet.server.llm.proxy.config import Config, PhaseConfig
from tercet.server.llm.proxy.routes import Proxy
from tercet.server.settings.fields import Settings

PARAMS = {"ctx_request_id": 5}
CONTEXT_REPLY = {
    "choices": [{"finish_reason": "length", "disaggregated_params": PARAMS}],
    "kv_transfer_params": PARAMS,
}
PREFILL_ENDS, KV_MOVES = 1, 11


class Events(httpx2.AsyncByteStream):
    def __init__(self, first_at):
        self._first_at = first_at

    async def __aiter__(self):
        await trio.sleep_until(self._first_at)
        yield b"data: {}\n\n"
        await trio.sleep_forever()


@asynccontextmanager
async def proxy_of(engine, handle):
    """The mock transport is all that is reached."""
    phases = [PhaseConfig(urls=[f"http://127.0.0.1:{port}"], engine=engine) for port in (1, 2)]
    async with (
        httpx2.AsyncClient(transport=httpx2.MockTransport(handle)) as client,
        trio.open_nursery() as nursery,
    ):
        yield Proxy(Config("", 0, 1, None, *phases, []), Settings(), client, nursery)


@pytest.mark.parametrize(
    ("engine", "stream", "kv_moves", "client_leaves", "proxy_leaves"),
    [
        ("tensorrt-llm", True, KV_MOVES, 0.5, 0.5),
        ("tensorrt-llm", True, KV_MOVES, 1.5, KV_MOVES),
        ("tensorrt-llm", True, 1000, 1.5, PREFILL_ENDS + 30),
        ("tensorrt-llm", False, KV_MOVES, 1.5, PREFILL_ENDS + 2),
        ("tensorrt-llm", False, KV_MOVES, 500, 500),
        ("vllm", True, KV_MOVES, 0.5, 0.5),
        ("vllm", True, KV_MOVES, 1.5, PREFILL_ENDS + 1),
        ("vllm", False, KV_MOVES, 500, 500),
    ],
)
async def test_a_hang_up_waits_only_for_the_kv_to_be_collected(
    autojump_clock, engine, stream, kv_moves, client_leaves, proxy_leaves
):
    async def handle(request):
        if request.url.port == 1:
            await trio.sleep_until(PREFILL_ENDS)
            return httpx2.Response(200, json=CONTEXT_REPLY)
        headers = {"Content-Type": "text/event-stream"}
        return httpx2.Response(200, headers=headers, stream=Events(kv_moves))

    completion = parse("/v1/completions", json.dumps({"stream": stream}).encode())
    async with proxy_of(engine, handle) as proxy:
        with trio.move_on_at(client_leaves), ExitStack() as lifetime:
            await proxy.complete(completion, lifetime)
    assert trio.current_time() == proxy_leaves


def test_a_chats_chunks_add_up_for_each_choice_and_tool_call():
    def call(index, arguments, **head):
        return {"tool_calls": [{"index": index, "function": head | {"arguments": arguments}}]}

    whole = WholeAnswer()
    for index, delta, more in [
        (1, {"role": "assistant", "content": None}, {}),
        (0, {"role": "assistant", "content": "a"}, {"logprobs": {"content": [1]}}),
        (1, call(0, "{", name="f"), {}),
        (0, {"content": "b"}, {"logprobs": {"content": [2]}}),
        (1, call(0, "}"), {}),
        (1, call(1, "[]", name="g"), {"finish_reason": "tool_calls"}),
        (0, {}, {"logprobs": None, "finish_reason": "stop"}),
    ]:
        choice = {"index": index, "delta": delta, "finish_reason": None} | more
        whole.add({"id": "x", "object": "chat.completion.chunk", "choices": [choice]})
    whole.add({"choices": [], "usage": {"total_tokens": 3}})
    functions = {"name": "f", "arguments": "{}"}, {"name": "g", "arguments": "[]"}
    calls = [{"function": function} for function in functions]
    assert whole.finish(parse("/v1/chat/completions", b"{}")) == {
        "id": "x",
        "object": "chat.completion",
        "usage": {"total_tokens": 3},
        "choices": [
            {
                "index": 0,
                "message": {"role": "assistant", "content": "ab"},
                "logprobs": {"content": [1, 2]},
                "finish_reason": "stop",
            },
            {
                "index": 1,
                "message": {"role": "assistant", "content": "", "tool_calls": calls},
                "finish_reason": "tool_calls",
            },
        ],
    }
