"""The framing that we wrote, against any input."""

from contextlib import suppress
from urllib.parse import unquote

import pytest
from hpack import Decoder
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc.service_pb2 import (
    ModelInferRequest,
    ModelInferResponse,
    ModelStreamInferResponse,
)

from tercet.scheduler.messages import Response
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.tensors import Tensor
from tercet.server.grpc import responses
from tercet.server.grpc.requests import decode
from tercet.server.grpc.transport import framing
from tercet.server.grpc.transport.frames import header_block
from tercet.server.grpc.transport.limits import MAX_STATUS_MESSAGE
from tercet.server.grpc.transport.status import RpcError, Status, encode_message
from tests.fuzz.grpc import inflate

encodings = st.sampled_from([None, "gzip", "deflate"])


@given(st.lists(st.tuples(st.binary(max_size=200), encodings)), st.integers(1, 300))
def test_messages_survive_any_split(messages, step):
    data = b"".join(part for text, how in messages for part in framing.frame([text], how))
    deframer, frames = framing.Deframer(), []
    for start in range(0, len(data), step):
        deframer.feed(data[start : start + step])
        frames += iter(lambda: deframer.take(1000), None)
        assert deframer.missing > 0
    assert (deframer.held, deframer.taken) == (0, len(data))
    for frame, (sent, encoding) in zip(frames, messages, strict=True):
        got = frame.payload
        assert (inflate(got, encoding, 200) if frame.compressed else got) == sent


@given(st.lists(st.binary(max_size=9) | st.integers(0, 40).map(lambda n: b"\0" + n.to_bytes(4))))
def test_any_bytes_are_messages_or_an_error_and_little_is_held(pieces):
    deframer = framing.Deframer()
    with suppress(RpcError):
        for piece in pieces:
            deframer.feed(piece)
            assert all(len(frame.payload) <= 20 for frame in iter(lambda: deframer.take(20), None))
            assert deframer.held + deframer.missing <= 25


@given(st.sampled_from(["gzip", "deflate"]), st.integers(101, 10**6))
def test_decompression_is_bounded(encoding, size):
    with pytest.raises(RpcError) as caught:
        inflate(b"".join(framing.frame([bytes(size)], encoding))[5:], encoding, 100)
    assert caught.value.status is Status.RESOURCE_EXHAUSTED


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(b"2H", 7200), (b"2M", 120), (b"2S", 2), (b"2m", 2e-3), (b"2u", 2e-6), (b"99999999n", 0.1)],
)
def test_timeouts(value, seconds):
    assert framing.parse_timeout(value) == pytest.approx(seconds)


@pytest.mark.parametrize("value", [b"", b"S", b"1", b"-1S", b"1.5S", b" 1S", b"123456789S", b"1s"])
def test_malformed_timeouts(value):
    with pytest.raises(RpcError, match="malformed grpc-timeout"):
        framing.parse_timeout(value)


@given(st.text(min_size=1, max_size=30), st.sampled_from([1, 200, 5000]))
def test_a_status_message_is_a_legal_header_that_keeps_its_text(piece, repeats):
    text = piece * repeats
    encoded = encode_message(text)
    assert len(encoded) <= MAX_STATUS_MESSAGE
    assert all(0x20 <= byte < 0x7F for byte in encoded)
    assert encoded == encoded.strip()
    [(_, value)] = Decoder().decode(header_block([(b"grpc-message", encoded)]))
    if (decoded := unquote(value, errors="strict")) != text:
        assert len(text) > MAX_STATUS_MESSAGE // 12
        half = (len(decoded) - len(" ... ")) // 2
        assert decoded == f"{text[:half]} ... {text[-half:]}"


KINDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
values = st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.text()
tensors = st.integers(0, 20_000).map(lambda size: Tensor("y", "UINT8", (size,), bytes(size)))


@given(st.lists(tensors, max_size=3), st.text(), st.dictionaries(st.text(max_size=9), values))
def test_messages_agree_with_protobufs_own(tensors, request_id, parameters):
    described = [{"name": t.name, "datatype": t.datatype, "shape": t.shape} for t in tensors]
    data, spec = [tensor.data for tensor in tensors], ModelSpec("m", 7, {}, {})
    shared = {
        "model_name": "m",
        "model_version": "7",
        "id": request_id,
        "parameters": {name: {KINDS[type(value)]: value} for name, value in parameters.items()},
    }
    sent = ModelInferRequest(**shared, inputs=described, raw_input_contents=data)
    request = decode(sent.SerializeToString()).take_request()
    assert (request.inputs, request.id, request.parameters) == (tensors, request_id, parameters)

    response = Response(tensors, parameters=parameters)
    expected = ModelInferResponse(**shared, outputs=described, raw_output_contents=data)
    assert (
        ModelInferResponse.FromString(b"".join(responses.encode(spec, request_id, response)))
        == expected
    )
    expected.parameters["triton_final_response"].bool_param = True
    streamed = b"".join(responses.encode_for_stream(spec, request_id, response))
    assert ModelStreamInferResponse.FromString(streamed).infer_response == expected
