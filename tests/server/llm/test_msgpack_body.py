"""The MessagePack bodies that TensorRT-LLM's proxy sends."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet.server.openai.errors import ApiError
from tercet.server.openai.msgpack_body import as_json

HEADERS = {"Content-Type": "application/json", "X-TRTLLM-Msgpack": "1"}
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(-1e9, 1e9)
VALUES = st.recursive(
    SCALARS | st.text() | st.sampled_from(["é" * 200, "a" * 70_000, [0] * 20]),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
)


def send(server, body):
    body = body if isinstance(body, bytes) else msgspec.msgpack.encode(body)
    return server.http.send("POST", "/v1/completions", body, HEADERS).answer()


def count(value):
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return 1 + (sum(map(count, parts)) if isinstance(parts, list) else 0)


@settings(max_examples=40)
@given(st.lists(VALUES, min_size=1))
def test_the_limit_on_values_is_exact(value):
    body = msgspec.msgpack.encode(value)
    assert json.loads(as_json(body, count(value))) == value
    with pytest.raises(ApiError, match="over"):
        as_json(body, count(value) - 1)


def test_tensorrt_llms_proxy_can_drive_both_phases(cluster):
    fields = {"model": "tiny", "prompt": "Hi", "temperature": 0, "ignore_eos": True}
    params = {"disagg_request_id": 2**40, "schedule_style": 0, "return_prompt_token_ids_b64": False}
    context = {"disaggregated_params": params | {"request_type": "context_only"}}
    first = send(cluster.context, fields | context | {"stream": False, "stream_options": None}).json
    params = first["choices"][0]["disaggregated_params"] | {"ctx_usage": first["usage"]}
    generation = {"disaggregated_params": params | {"request_type": "generation_only"}}
    second = send(cluster.generation, fields | generation | {"prompt": first["prompt_token_ids"]})
    assert second.json["choices"] == cluster.context.post(**fields).json["choices"]


def test_a_bad_body_is_refused(cluster):
    for body, status in [
        *((bad, 400) for bad in (b"", b"{}", b"\x81\xa1a", b"\xa1\xff", b"\x81\x90\x00", b"\xc1")),
        (b"\x91" * 100_000 + b"\x00", 400),
        ({"prompt": b"Hi"}, 400),
        (b"\xdd\xff\xff\xff\xff", 413),
        ({"prompt": "Hi", "metadata": [[]] * 1_000_000}, 413),
    ]:
        answer = send(cluster.generation, body)
        assert (answer.status, answer.json["error"]["type"]) == (status, "invalid_request_error")
