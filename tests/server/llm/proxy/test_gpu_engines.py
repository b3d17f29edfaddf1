"""The adapters for TensorRT-LLM and vLLM, on stand-ins. Neither engine itself is run."""

from contextlib import ExitStack, closing
from functools import cache
from types import SimpleNamespace

import pytest

from tests.server.llm.proxy.stand_ins import API_KEY, SIGNING_KEY, TensorRtLlmStandIn, VllmStandIn
from tests.server.llm.servers import Relay, events_of, proxy
from tests.support.ports import free_port
from tests.support.server import PATIENCE, wait_for

CHAT = "/v1/chat/completions"
only_tensorrt_llm = pytest.mark.parametrize("engine", [TensorRtLlmStandIn], indirect=True)
only_vllm = pytest.mark.parametrize("engine", [VllmStandIn], indirect=True)
both = pytest.mark.parametrize("engine", [TensorRtLlmStandIn, VllmStandIn], indirect=True)


@pytest.fixture(scope="module")
def deployment_of():
    """One stand-in does both phases. The generation phase also lists a server that is not there."""
    with ExitStack() as stack:

        @cache
        def start(kind):
            server, relay = (stack.enter_context(closing(make())) for make in (kind, Relay))
            relay.port = server.server_port
            absent = SimpleNamespace(url=f"http://127.0.0.1:{free_port()}")
            keys = {"server_api_key": API_KEY, "internal_request_auth_key": SIGNING_KEY}
            front = stack.enter_context(
                proxy([server], [absent, relay], engine=kind.engine, **keys)
            )
            return front.ready(), server, relay

        yield start


@pytest.fixture
def engine(request, deployment_of):
    front, server, _ = deployment = deployment_of(request.param)
    server.asked.clear()
    yield deployment
    front.wait_gauge("proxy_requests_live", 0)
    wait_for(lambda: not server.held and not server.running, "everything to be freed")
    assert API_KEY not in front.output
    assert SIGNING_KEY not in front.output


@both
def test_a_completion_and_a_chat_are_split(engine):
    front, server, _ = engine
    more = {"frequency_penalty": 0.5, "min_tokens": 2}
    assert front.post(prompt="Hi", max_tokens=9, **more).json["choices"][0]["text"] == "ab"
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    answer = front.post(CHAT, messages=[], max_completion_tokens=9, **more, **streaming)
    assert events_of(answer.body)[1:] == ["[DONE]"]
    assert [bool(server.is_context(fields)) for fields in server.asked] == [True, False] * 2
    assert all(more.items() <= fields.items() for fields in server.asked[1::2])


@both
def test_the_kv_of_a_one_token_answer_is_collected(engine):
    front, server, _ = engine
    assert front.post(prompt="Hi", max_tokens=1).json["choices"][0]["text"] == "a"
    assert server.held == set()


@both
def test_a_client_cannot_steer_the_transfer(engine):
    front, server, _ = engine
    answer = front.post(prompt="Hi", **{server.private_field: {}})
    assert (answer.status, answer.json["error"]["param"]) == (400, server.private_field)
    assert server.asked == []


@both
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["prefilling", "decoding"])
def test_a_hang_up_stops_the_running_phase(engine, phase, stream):
    front, server, _ = engine
    pending = front.start(prompt="Hi", user=phase, stream=stream)
    wait_for(lambda: server.running == [phase])
    pending.hang_up()
    wait_for(lambda: server.running == [])


@both
def test_after_a_hang_up_between_the_phases_the_kv_is_collected(engine):
    front, server, relay = engine
    with relay.holding(b"POST"):
        pending = front.start(prompt="Hi", user="decoding", stream=True)
        assert relay.held.wait(PATIENCE)
        assert len(server.held) == 1
        pending.hang_up()
    wait_for(lambda: server.held == set())


@only_tensorrt_llm
def test_an_answer_that_has_ended_needs_no_request_id(engine):
    front, server, _ = engine
    [choice] = front.post(prompt="Hi", stop="a").json["choices"]
    assert choice == {"index": 0, "text": "", "finish_reason": "stop"}
    assert events_of(front.post(prompt="Hi", stop="a", stream=True).body) == [
        {"choices": [choice]},
        "[DONE]",
    ]
    assert len(server.asked) == 2


@only_tensorrt_llm
def test_the_kv_of_a_refused_generation_request_is_collected(engine):
    front, server, _ = engine
    answer = front.post(prompt="Hi", stream_options={"include_usage": True})
    assert (answer.status, answer.json["message"]) == (400, "stream_options is refused")
    wait_for(lambda: server.held == set())
    assert server.asked[-1]["max_tokens"] == 1


@only_vllm
def test_a_context_server_may_keep_no_kv_only_if_the_answer_has_ended(engine):
    front, server, _ = engine
    assert front.post(prompt="Hi", stop="a").status == 200
    assert "kv_transfer_params" not in server.asked[-1]
    answer = front.post(prompt="Hi", user="no connector")
    assert (answer.status, b"--kv-transfer-config" in answer.body) == (502, True)
