"""Loads that cost a gRPC server far more than they cost their client. Tests and the soak run them.

Each takes a server that has the model `swell`, checks the answers that it reads, and leaves.
"""

import gzip
import random
from collections import Counter
from contextlib import ExitStack, contextmanager

import grpc
from hpack import Encoder
from tritonclient.grpc.service_pb2 import ModelInferRequest

from tercet.server.grpc.wire import opening
from tests.support import grpc_wire as h2
from tests.support.grpc import address
from tests.support.grpc_wire import Wire, frame, number
from tests.support.repos import X_TO_Y, write_model
from tests.support.server import PATIENCE
from tests.support.usage import MIB

SERVICE = "/inference.GRPCInferenceService/"
_SWELL = """
import numpy as np
import tercet

async def infer(x, context: tercet.Context):
    return {"y": np.full(context.parameters.get("size", 4) // 4, x.flat[0], np.float32)}
"""


def write_swell(root):
    """It answers with as many bytes as the parameter `size` says."""
    write_model(root, "swell", X_TO_Y, _SWELL)


def field(tag, value):
    return opening(tag, len(value)) + value


def swell(count=1, **fields):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [count]}]
    built = ModelInferRequest(
        model_name="swell", inputs=inputs, raw_input_contents=[bytes(4 * count)], **fields
    )
    return built.SerializeToString()


def typed(datatype, count, contents):
    tensor = ModelInferRequest.InferInputTensor(name="x", datatype=datatype, shape=[count])
    return field(1, b"swell") + field(5, tensor.SerializeToString() + field(5, contents))


@contextmanager
def channel(server):
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(address(server), options) as opened:
        yield opened


def ask(server, method, payload, copies=1, timeout=PATIENCE):
    """How many of the calls, all made at once, ended in each way."""
    with channel(server) as opened:
        call = opened.unary_unary(SERVICE + method)
        futures = [call.future(payload, timeout=timeout) for _ in range(copies)]
        return Counter(f"{future.code().name}: {future.details() or ''}" for future in futures)


def expect(outcomes, *beginnings):
    assert all(outcome.startswith(beginnings) for outcome in outcomes), outcomes


def large_messages(server, copies=60):
    expect(ask(server, "ModelInfer", swell(15 * MIB // 4), copies), "OK", "UNAVAILABLE")


def compressed_messages(server, copies=60):
    body = h2.message(gzip.compress(swell(15 * MIB // 4)), 1)
    streams = range(1, 2 * copies, 2)
    with Wire(server) as wire:
        wire.send(
            b"".join(h2.call(n, "ModelInfer", body, {"grpc-encoding": "gzip"}) for n in streams)
        )
        assert {wire.status(n)[0] for n in streams} <= {0, 14}


def long_ids(server, copies=30):
    expect(ask(server, "ModelInfer", swell(id="i" * 7 * MIB), copies), "OK", "UNAVAILABLE")


def empty_entries(server, count=8_000_000):
    """Each repeated field and map, with entries of two bytes or one."""
    for method, payload in [
        *(("ModelInfer", field(tag, b"") * count) for tag in (4, 5, 6, 7, 15)),
        ("ModelInfer", field(5, field(3, bytes(count)))),
        ("ModelInfer", field(5, field(4, b"") * count)),
        ("ModelInfer", field(5, field(5, b"") * count)),
        ("ModelInfer", field(6, field(2, b"") * count)),
        ("RepositoryModelLoad", field(3, b"") * count),
    ]:
        expect(ask(server, method, payload), "INVALID_ARGUMENT: the request has over 65536 fields")
    for method in ("LogSettings", "TraceSetting", "RepositoryModelUnload", "ServerLive"):
        outcomes = ask(server, method, field(1, b"") * count)
        expect(outcomes, "RESOURCE_EXHAUSTED: Received message larger than max")


def typed_contents(server, count=4_000_000):
    for payload in (
        typed("INT64", count, field(3, bytes(count))),
        typed("BYTES", count // 10, field(8, b"") * (count // 10)),
    ):
        expect(ask(server, "ModelInfer", payload, 2), "INVALID_ARGUMENT: [request id", "UNAV")
    expect(ask(server, "ModelInfer", typed("FP32", count, field(6, bytes(4 * count)))), "OK")


@contextmanager
def unread_responses(server, method, count=100, extra=None):
    """Yields a connection that has asked for 8 MiB so many times, and grants no window."""
    body = h2.request("swell", size=8 * MIB)
    with Wire(server) as wire:
        if method == "ModelInfer":
            wire.send(b"".join(h2.call(2 * n + 1, method, body, extra) for n in range(count)))
        else:
            wire.send(h2.call(1, method, body * count, extra))
        wire.until(lambda: any(wire.data.values()))
        yield wire


@contextmanager
def flood(server, connections, data):
    """Yields once the server has read it all."""
    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(server)) for _ in range(connections)]
        for wire in wires:
            wire.send(data)
        for wire in wires:
            wire.sync()
        yield wires


def idle_streams(server, connections=30, method="ModelStreamInfer"):
    streams = b"".join(h2.headers(2 * n + 1, method) for n in range(1024))
    with flood(server, connections, streams):
        expect(ask(server, "ModelInfer", swell(), 32), "OK")


def watchers(server, connections=8):
    path = {":path": "/grpc.health.v1.Health/Watch"}
    with flood(
        server, connections, b"".join(h2.call(2 * n + 1, "", extra=path) for n in range(1024))
    ):
        pass


def large_headers(server, connections=20):
    text = random.Random(0).randbytes(48_000).hex()[:80_000]
    block = h2.headers(1, "ServerLive")[9:] + Encoder().encode([("note", text, True)])
    with flood(server, connections, frame(h2.HEADERS, h2.END_HEADERS, 1, block)):
        pass


def small_frames(server, connections=30, count=1000):
    settings = (frame(h2.SETTINGS, 0, 0, b"\0\4" + number(n)) for n in range(count // 10))
    resets = (
        h2.headers(n, "ModelInfer") + frame(h2.RST_STREAM, 0, n, number(8))
        for n in range(3, count // 2, 2)
    )
    data = h2.headers(1, "ModelStreamInfer") + b"".join([*settings, *resets])
    data += (frame(h2.DATA, 0, 1) + frame(h2.WINDOW_UPDATE, 0, 0, number(1))) * count
    with flood(server, connections, data):
        pass


def small_messages(server, connections=5):
    calls = (h2.call(2 * n + 1, "ModelStreamInfer", h2.message(b"") * 256) for n in range(10))
    window = frame(h2.SETTINGS, 0, 0, b"\0\4" + number(1 << 30))
    window += frame(h2.WINDOW_UPDATE, 0, 0, number(1 << 30))
    with flood(server, connections, window + b"".join(calls)) as wires:
        assert [wire.status(19) for wire in wires] == [(0, "")] * connections


COSTLY = [
    long_ids,  # It needs the most, so it comes before others leave spare pages with malloc.
    large_messages,
    compressed_messages,
    empty_entries,
    typed_contents,
    idle_streams,
    watchers,
    large_headers,
    small_frames,
    small_messages,
]
