"""gRPC from the bottom up: HTTP/2's frames, a whole connection, messages, and requests."""

import logging
from contextlib import suppress
from unittest.mock import patch

import trio
import trio.testing
from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Response
from tercet.scheduler.validation import prepare
from tercet.server.grpc import contents, requests, responses
from tercet.server.grpc.transport import framing
from tercet.server.grpc.transport.limits import Limits
from tercet.server.grpc.transport.quota import Resources
from tercet.server.grpc.transport.session import Session
from tercet.server.grpc.transport.status import RpcError
from tercet.server.net.memory import Memory
from tests.fuzz import http2
from tests.fuzz.http import examples
from tests.fuzz.support import SPECS, Target, pieces, same
from tests.support import grpc_wire as h2

_MAX_MESSAGE = 300
_BETWEEN_READS = b"|||"
_OPENING = (h2.GREETING, h2.headers(1, "ModelInfer"))


def _reads(data):
    return [*_OPENING, *data.split(_BETWEEN_READS)]


def check_frames(data):
    reads = _reads(data)
    return http2.compare(reads) and http2.ours(reads) != http2.ours(_OPENING)


def frame_seeds():
    zipped = b"".join(framing.frame([b"a" * 50], "gzip"))
    options = {"grpc-timeout": "5S", "grpc-encoding": "gzip", "grpc-accept-encoding": "gzip"}
    block = h2.headers(5, "A")[9:]
    frames = [
        h2.call(3, "A", h2.message(b"hello") * 2),
        h2.call(3, "A", zipped, options),
        h2.call(3, "A", extra={"content-length": "5"}),
        h2.frame(h2.HEADERS, 0, 5, block[:9]) + h2.frame(h2.CONTINUATION, 4, 5, block[9:]),
        h2.frame(h2.HEADERS, 4, 7, block + b"\x40\x01a\x01b") + h2.frame(1, 4, 9, b"\x83\xbe"),
        h2.frame(h2.HEADERS, 0x2D, 7, b"\x01\0\0\0\x01\x09" + block + b"\0"),
        h2.frame(h2.DATA, 8, 1, b"\x02" + h2.message(b"padded") + b"\0\0"),
        h2.frame(h2.WINDOW_UPDATE, 0, 0, h2.number(9)) + h2.frame(8, 0, 1, h2.number(9)),
        h2.frame(h2.SETTINGS, 0, 0, b"\0\4" + h2.number(3)) + h2.frame(h2.SETTINGS, h2.ACK, 0),
        h2.frame(h2.PING, 0, 0, bytes(8)),
        h2.frame(h2.RST_STREAM, 0, 1, h2.number(8)),
        h2.frame(h2.GOAWAY, 0, 0, bytes(8)),
    ]
    for frame in frames:
        for between in (b"", _BETWEEN_READS):
            yield between.join([frame, h2.frame(h2.DATA, h2.END_STREAM, 1, h2.message(b"end"))])


async def _converse(reads, resources):
    echoed = []

    async def echo(rpc):
        while (message := await rpc.receive(bytes)) is not None:
            await rpc.send(message)
            echoed.append(message)

    ours, theirs = trio.testing.memory_stream_pair()
    with trio.fail_after(3600):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(Session(theirs, echo, resources).run, trio.Event())
            for read in reads:
                with suppress(trio.BrokenResourceError):
                    await ours.send_all(read)
                await trio.sleep(1)
            await ours.aclose()
    return echoed


def check_connection(data):
    """Whatever a client sends, its connection ends without a logged bug, and holds nothing."""
    resources = Resources(Limits(_MAX_MESSAGE, 2), memory := Memory())
    clock = trio.testing.MockClock(autojump_threshold=0)
    with patch.object(logging.getLogger("tercet"), "error") as log:
        echoed = trio.run(_converse, _reads(data), resources, clock=clock)
    log.assert_not_called()
    assert (memory.requests.held, memory.responses.held, resources.idle_calls) == (0, 0, 0)
    return bool(echoed)


def inflate(payload, encoding, limit):
    return trio.run(framing.inflate, payload, encoding, limit, Memory().requests.claim())


def check_messages(data):
    """However the bytes are cut, the messages are those that a plain reading finds."""
    expected, rest = [], data[1:]
    while len(rest) >= 5:
        size = int.from_bytes(rest[1:5])
        if rest[0] > 1 or size > _MAX_MESSAGE:
            expected.append(None)
            break
        if len(rest) < 5 + size:
            break
        expected.append((rest[0] == 1, rest[5 : 5 + size]))
        rest = rest[5 + size :]

    deframer, frames, refused = framing.Deframer(), [], []
    try:
        for piece in pieces(data):
            deframer.feed(piece)
            while frame := deframer.take(_MAX_MESSAGE):
                frames.append(frame)
            assert deframer.held + deframer.missing <= _MAX_MESSAGE + 5
    except RpcError:
        refused = [None]
    # Only now, since a payload may be a view, which later bytes must not have changed.
    assert [(frame.compressed, bytes(frame.payload)) for frame in frames] + refused == expected
    for frame in frames:
        for encoding in ("gzip", "deflate") if frame.compressed else ():
            with suppress(RpcError):
                assert len(inflate(frame.payload, encoding, _MAX_MESSAGE)) <= _MAX_MESSAGE
    return bool(frames)


def message_seeds():
    for encoding in (None, "gzip", "deflate"):
        parts = [framing.frame([b"ab" * size], encoding) for size in (0, 3, 100, 151)]
        for step in (b"\0", b"\x20", b"\xff"):
            yield step + b"".join(part for message in parts for part in message)


def _parse_whole(payload):
    message = ModelInferRequest.FromString(payload)
    return requests.Decoded(message, message.raw_input_contents[:], len(payload))


def _request_outcome(decode, payload):
    try:
        decoded = decode(payload)
        request = decoded.take_request()
    except DecodeError:
        return None, None
    except InferenceError as error:
        return None, error.message
    inputs = [(t.name, t.datatype, t.shape, bytes(t.data)) for t in request.inputs]
    names = decoded.model_name, decoded.model_version, request.id, request.outputs
    return decoded, (names, inputs, sorted(request.parameters.items()))


def check_request(data):
    """Taking the tensors out changes nothing that protobuf alone would have found."""
    with patch.object(contents, "_SLICE", 3):
        decoded, split = _request_outcome(requests.decode, data)
    unsplit, whole = _request_outcome(_parse_whole, data)
    if decoded is not None:
        same(split, whole)
    elif unsplit is not None:  # Too many values are found sooner, and either may name any mistake.
        assert "more values than its shape" in split
    if decoded is None or decoded.options is not None:
        return False
    try:
        requests.parse_version(decoded.model_version)
        tensors = prepare(SPECS[0], requests.decode(data).take_request()).request.inputs
    except InferenceError:
        return False
    assert [tensor.to_numpy().shape for tensor in tensors] == [tensor.shape for tensor in tensors]
    parts = responses.encode(SPECS[0], decoded.id, Response(tensors))
    echoed = ModelInferResponse.FromString(b"".join(parts))
    assert list(echoed.raw_output_contents) == [bytes(tensor.data) for tensor in tensors]
    return True


def request_seeds():
    common = {
        "model_name": "m",
        "model_version": "1",
        "id": "a",
        "parameters": {"b": {"double_param": 1.5}, "priority": {"uint64_param": 1}},
    }
    typed = {"INT8": "int", "UINT16": "uint", "FP32": "fp32", "INT64": "int64", "BOOL": "bool"}
    shared = {
        "shared_memory_region": {"string_param": "r"},
        "shared_memory_byte_size": {"int64_param": 8},
    }
    for tensor, values in examples():
        entry = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        forms = [{"inputs": [entry], "raw_input_contents": [tensor.data]}]
        if field := typed.get(tensor.name):
            output = {"name": tensor.name, "parameters": {"classification": {"int64_param": 1}}}
            forms.append({"inputs": [entry | {"contents": {f"{field}_contents": values}}]})
            forms.append({"inputs": [entry | {"parameters": shared}], "outputs": [output]})
        for form in forms:
            yield ModelInferRequest(**common, **form).SerializeToString(deterministic=True)


TARGETS = {
    "http2": Target(check_frames, frame_seeds),
    "grpc-connection": Target(check_connection, frame_seeds),
    "grpc-messages": Target(check_messages, message_seeds),
    "grpc-request": Target(check_request, request_seeds),
}
