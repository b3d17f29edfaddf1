"""The proxy in front of stand-in servers that misbehave on request, and its choice of servers."""

import json
import ssl
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import httpx2
import pytest
import trio
import trustme

from tercet.server.llm.client import new_client
from tercet.server.llm.proxy import upstream
from tercet.server.llm.proxy.config import PhaseConfig, RouterConfig
from tercet.server.llm.proxy.routers import Probe, Router
from tests.server.llm.proxy.stand_ins import BackgroundServer
from tests.server.llm.servers import events_of, proxy
from tests.support.ports import free_ports
from tests.support.tiny_llm import prompt_of

PARAMS = {"request_type": "context_only", "ctx_request_id": 5, "first_gen_tokens": [9]}
CHOICE = {"text": "a", "finish_reason": "length", "disaggregated_params": PARAMS}
GOOD = 200, {"choices": [CHOICE], "prompt_token_ids": [1, 2]}
TOKEN = b'data: {"choices": [{"text": "a"}]}\n\n'


class StandIn(BackgroundServer):
    """It gives the replies in `script`, in turn. `None` closes the connection unanswered."""

    def __init__(self, tls=None):
        self.health, self.script, self.asked, self.deleted = 200, [], [], []
        super().__init__(_Handler, tls)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(self.server.health, {})

    def do_DELETE(self):
        self.server.deleted.append(int(self.path.split("/")[-1]))
        self._answer(200, {})

    def do_POST(self):
        self.server.asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if reply := self.server.script.pop(0):
            self._answer(*reply)

    def _answer(self, status, body):
        is_raw = isinstance(body, bytes)
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if is_raw else "application/json")
        self.end_headers()
        self.wfile.write(body if is_raw else json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def _stand_ins():
    """Each phase also lists a server that is not there, which must cost no retry."""
    absent = [SimpleNamespace(url=f"http://127.0.0.1:{port}") for port in free_ports(2)]
    with (
        closing(StandIn()) as context,
        closing(StandIn()) as generation,
        proxy([absent[0], context], [absent[1], generation]) as front,
    ):
        yield front.ready(), context, generation


@pytest.fixture
def stand_ins(_stand_ins):
    for server in _stand_ins[1:]:
        server.health, server.script, server.asked, server.deleted = 200, [], [], []
    assert _stand_ins[0].http.get("/health").status == 200
    yield _stand_ins
    assert [server.script for server in _stand_ins[1:]] == [[], []]


def assert_leases_were_cancelled(context):
    numbers = [fields["disaggregated_params"]["disagg_request_id"] for fields in context.asked]
    assert context.deleted == numbers


def test_it_speaks_tensorrt_llms_flow(stand_ins):
    front, context, generation = stand_ins
    context.script, generation.script = [GOOD], [(200, TOKEN + b"data: [DONE]\n\n")]
    answer = front.post(prompt="Hi", stream=True, stream_options={"include_usage": True})
    assert answer.body == TOKEN + b"data: [DONE]\n\n"
    [first], [second] = context.asked, generation.asked
    assert (first["stream"], first["disaggregated_params"]["request_type"]) == (
        False,
        "context_only",
    )
    assert "stream_options" not in first
    assert second["disaggregated_params"] == PARAMS | {"request_type": "generation_only"}
    assert (second["prompt"], second["stream"]) == ([1, 2], True)


def test_what_the_proxy_does_not_know_passes_both_ways(stand_ins):
    front, context, generation = stand_ins
    unknown = {"frequency_penalty": 0.5, "made_up": {"a": [None]}, "logprobs": 3, "suffix": None}
    whole = {"choices": [{"text": "a", "logprobs": {"tokens": ["a"]}}], "timings": {"n": 1}}
    context.script, generation.script = [GOOD], [(200, whole)]
    assert front.post(prompt="Hi", **unknown).json == whole
    for fields in (*context.asked, *generation.asked):
        assert {name: fields[name] for name in unknown} == unknown


@pytest.mark.parametrize(
    "more",
    [{"n": 2}, {"best_of": 2}, {"prompt": ["a", "b"]}, {"prompt": [[1], [2]]}, {"echo": True}],
)
def test_what_one_transfer_cannot_serve_runs_whole_on_a_generation_server(stand_ins, more):
    front, context, generation = stand_ins
    whole = {"choices": [{"index": 0, "text": "a"}, {"index": 1, "text": "b"}]}
    generation.script = [(200, whole)]
    fields = {"prompt": "Hi"} | more
    assert front.http.send("POST", "/v1/completions", fields).answer().json == whole
    assert (context.asked, generation.asked) == ([], [fields])


def test_an_answer_that_ends_in_prefill_keeps_all_its_fields(stand_ins):
    front, context, _ = stand_ins
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    message = {"role": "assistant", "content": None, "tool_calls": [call]}
    choice = {"index": 0, "logprobs": {"content": [{"token": "a"}]}, "finish_reason": "tool_calls"}
    head = {"id": "chatcmpl-1", "object": "chat.completion", "usage": {"total_tokens": 3}}
    private = {"message": message, "disaggregated_params": PARAMS}
    context.script = [(200, head | {"choices": [choice | private], "prompt_token_ids": [1]})] * 2

    answer = front.post("/v1/chat/completions", messages=[])
    assert answer.json == head | {"choices": [choice | {"message": message}]}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    first, last, done = events_of(front.post("/v1/chat/completions", messages=[], **streaming).body)
    assert first["choices"] == [choice | {"delta": message | {"tool_calls": [call | {"index": 0}]}}]
    assert (last, done) == (head | {"object": "chat.completion.chunk", "choices": []}, "[DONE]")


@pytest.mark.parametrize("path", ["/tokenize", "/detokenize"])
def test_the_tokenizer_is_the_servers(stand_ins, path):
    front, context, _ = stand_ins
    context.script = replies = [(200, {"tokens": [1], "count": 1}), (400, {"error": "no"})]
    for reply in list(replies):
        answer = front.http.send("POST", path, {"prompt": "Hi"}).answer()
        assert (answer.status, answer.json) == reply
    assert context.asked == [{"prompt": "Hi"}] * 2


def test_a_server_that_wants_another_key_is_not_the_clients_fault(stand_ins):
    front, context, _ = stand_ins
    context.script = [(401, {"error": {"message": "the key 'secret' is wrong"}})]
    answer = front.post(prompt="Hi")
    assert (answer.status, b"server_api_key" in answer.body) == (502, True)
    assert b"secret" not in answer.body


@pytest.mark.parametrize(
    ("reply", "word"),
    [
        ({"choices": []}, "choice"),
        ({}, "choice"),
        ({"choices": [CHOICE, CHOICE]}, "choice"),
        (b"<html>", "choice"),
        ({"choices": [{"text": "a"}]}, "disaggregated_params"),
        ({"choices": [CHOICE | {"disaggregated_params": None}]}, "disaggregated_params"),
        (
            {"choices": [CHOICE | {"disaggregated_params": {"ctx_request_id": None}}]},
            "ctx_request_id",
        ),
    ],
)
def test_a_bad_context_reply_is_a_502_that_names_the_server(stand_ins, reply, word):
    front, context, generation = stand_ins
    context.script = [(200, reply)]
    answer = front.post(prompt="Hi", stream=True)
    assert answer.status == 502
    assert context.url in answer.json["error"]["message"]
    assert word in answer.json["error"]["message"]
    assert generation.asked == []
    assert_leases_were_cancelled(context)


@pytest.mark.parametrize("status", [400, 404, 429])
def test_a_4xx_passes_through_and_is_not_retried(stand_ins, status):
    front, context, generation = stand_ins
    refusal = status, {"error": {"message": "its own words"}}
    context.script, generation.script = [refusal, GOOD], [refusal]
    for _ in "context", "generation":
        answer = front.post(prompt="Hi")
        assert (answer.status, answer.json) == refusal
    assert (len(context.asked), len(generation.asked)) == (2, 1)
    assert_leases_were_cancelled(context)


def test_a_servers_own_failure_is_told_with_its_words(stand_ins):
    front, context, _ = stand_ins
    context.script = [(500, {"error": {"message": "out of memory"}})]
    answer = front.post(prompt="Hi")
    assert answer.status == 502
    assert answer.json["error"]["message"] == f"server {context.url} answered 500: out of memory"


@pytest.mark.parametrize("failure", [None, (503, {}), (200, b"")], ids=["dies", "503", "empty"])
def test_a_failure_before_the_first_token_is_retried_up_to_max_retries(stand_ins, failure):
    front, context, generation = stand_ins
    context.script = [GOOD] * 4
    generation.script = [failure, failure, failure, (200, TOKEN + b"data: [DONE]\n\n")]
    answer = front.post(prompt="Hi", stream=True)
    assert answer.status in (502, 503)
    assert generation.url in answer.json["error"]["message"]
    assert_leases_were_cancelled(context)
    assert events_of(front.post(prompt="Hi", stream=True).body)[-1] == "[DONE]"


def test_after_the_first_token_a_failure_is_an_error_event(stand_ins):
    front, context, generation = stand_ins
    context.script, generation.script = [GOOD], [(200, TOKEN + b'data: {"choi')]
    token, last = events_of(front.post(prompt="Hi", stream=True).body)
    assert token == {"choices": [{"text": "a"}]}
    assert generation.url in last["error"]["message"]


def test_health_needs_a_live_server_in_each_phase(stand_ins):
    front, context, generation = stand_ins
    for name, server in ("context", context), ("generation", generation):
        server.health = 503
        answer = front.http.get("/health")
        assert (answer.status, answer.json["error"]["message"]) == (
            503,
            f"no {name} server is alive",
        )
        server.health = 200
        assert front.http.get("/health").status == 200


async def test_a_frozen_server_loses_its_requests(autojump_clock):
    async def never(request):
        await trio.sleep_forever()

    url = "http://127.0.0.1:1"  # The transport below is all that is reached.
    async with httpx2.AsyncClient(transport=httpx2.MockTransport(never)) as client:
        servers = upstream.Upstream({url: None}, client)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(servers.watch, url)
            with pytest.raises(upstream.Unavailable, match="answered nothing"):
                async with servers.call(url, "/v1/completions", {}):
                    pass
            nursery.cancel_scope.cancel()
    assert (trio.current_time(), servers.alive) == (upstream.FROZEN_AFTER, {url: False})


async def test_a_private_authority_is_trusted_once_it_is_named(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")

    async def status_of(url):
        async with (
            new_client() as client,
            upstream.Upstream({url: None}, client).call(url, "/health") as response,
        ):
            return response.status_code

    with closing(StandIn(tls)) as server:
        with pytest.raises(upstream.Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            await status_of(server.url)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        assert await status_of(server.url) == 200


def routed(router, prompts, *, overlap, cached=()):
    """Where each prompt, given as its length, goes among servers a, b and c."""
    config = PhaseConfig(urls=list("abc"), router=RouterConfig(**router), max_batch_size=4)
    router, chosen = Router("context", config), ""
    with ExitStack() as running:
        for length in prompts:
            probes = {url: Probe(length, dict(cached).get(url, 0)) for url in "abc"}
            chosen += router.choose("abc", probes)
            running.enter_context(router.busy(chosen[-1], probes))
            if not overlap:
                running.close()
    return chosen


def test_the_routers():
    assert routed({}, [900, 1, 1, 1, 1], overlap=True) == "abcab"
    by_tokens = {"type": "load_balancing", "use_tokens": True}
    assert routed(by_tokens, [900, 1, 1, 1, 1], overlap=True) == "abcbc"
    aware = {"type": "kv_cache_aware"}
    assert routed(aware, [100] * 3, overlap=False) == "abc"
    assert routed(aware, [100] * 3, overlap=False, cached={"b": 32, "c": 64}) == "ccc"
    assert routed(aware, [100] * 5, overlap=True, cached={"c": 64}) == "cccab"

    config = PhaseConfig(urls=list("ab"), router=RouterConfig("load_balancing"))
    router = Router("generation", config)
    with router.busy("a", {}):
        with router.busy("b", {}):
            pass
        assert (router.choose("ab", {}), router.choose("a", {})) == ("b", "a")


def test_cache_aware_routing_and_conditional_disaggregation(cluster):
    both = [cluster.context, cluster.generation]

    def work_for(prompt):
        """The prompt tokens that each server computed, and how many requests they had in all."""
        before = [server.gauge("llm_tokens_prefilled") for server in both]
        calls = sum(server.metric("nv_inference_exec_count") for server in both)
        assert front.post(prompt=prompt).status == 200
        computed = [s.gauge("llm_tokens_prefilled") - b for s, b in zip(both, before, strict=True)]
        return computed, sum(server.metric("nv_inference_exec_count") for server in both) - calls

    conditional = {"conditional_disagg_config": {"max_local_prefill_length": 10}}
    with proxy(both, both, {"type": "kv_cache_aware"}, **conditional) as front:
        front.ready()
        for number, holder in enumerate([1, 1, 0]):
            prefix = prompt_of(96, 2000 + number)
            both[holder].post(prompt=prefix)
            for extra, calls in (10, 1), (11, 2):
                expected = [extra * (holder == 0), extra * (holder == 1)]
                assert work_for(prefix + [1] * extra) == (expected, calls)
