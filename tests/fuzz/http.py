"""The fast path, held to h11; and the bodies of `/infer` and `/generate`."""

import json
import re
import socket
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch

import h11
import numpy as np
import trio

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Response
from tercet.scheduler.tensors import DATATYPES, Tensor, dtype_of
from tercet.scheduler.validation import prepare
from tercet.server.extensions.access import Access
from tercet.server.http import generate, json_values, kserve
from tercet.server.http.bodies import Bodies
from tercet.server.http.fast_path import FastPath
from tercet.server.http.replies import Reply
from tercet.server.net.connection import Connection
from tercet.server.net.memory import Memory
from tests.fuzz.support import SPECS, Target, same


class _Drip(socket.socket):
    step = 1

    def recv(self, size, flags=0):
        return super().recv(min(size, self.step), flags)

    def recv_into(self, buffer):
        return super().recv_into(buffer[: self.step])


async def _through_the_fast_path(stream, step):
    """The inferences that it ran, the statuses that it sent, and what it left for Hypercorn."""
    taken, statuses, left = [], [], None

    async def infer(model, version, sent):
        taken.append((model, version, bytes(sent.body)))
        return Reply(200, b"." * len(sent.body))

    async def note(data, more):
        statuses.extend(re.findall(rb"\AHTTP/1.1 (\d+)", data))

    state = SimpleNamespace(draining=False, is_ready=lambda: True)
    fast_path = FastPath(
        SimpleNamespace(infer=infer, generate=infer),
        state,
        Bodies(2048, 2048, Memory(), None),
        Access(),
    )
    ours, theirs = socket.socketpair()
    with ours, _Drip(fileno=theirs.detach()) as drip, suppress(trio.BrokenResourceError):
        ours.sendall(stream)
        ours.shutdown(socket.SHUT_WR)
        drip.step, connection = step, Connection(drip, 1)
        connection.send_now = note
        if unread := await fast_path.serve(connection, connection):
            drip.step = len(stream)
            left = unread + drip.recv(len(stream))
    return taken, statuses, left


def check_fast_path(data):
    """Hypercorn reads with h11, so the two paths must agree on where each request ends."""
    if len(data) < 2:
        return False
    stream = data[1:]
    taken, statuses, left = trio.run(_through_the_fast_path, stream, 8 * data[0] + 1)
    for _ in range(statuses.count(b"200")):
        parser = h11.Connection(h11.SERVER)
        parser.receive_data(stream.lstrip(b"\r\n"))
        request, body = parser.next_event(), b""
        while isinstance(event := parser.next_event(), h11.Data):
            body += event.data
        assert isinstance(event, h11.EndOfMessage)
        if request.method == b"POST":
            _, _, _, model, *version, _ = request.target.decode().split("/")
            assert taken.pop(0) == (model, int(version[1]) if version else None, body)
        stream = parser.trailing_data[0]
    assert not taken
    assert left in (None, stream.lstrip(b"\r\n"))
    return b"200" in statuses


def http_seeds():
    probe = b"GET /v2/health/ready HTTP/1.1\r\nHost: a\r\n\r\n"
    post = b"POST /v2/models/m%b/infer HTTP/1.1\r\nHost: a\r\n%bContent-Length: %d\r\n\r\n%b"
    extras = [
        b"Connection: close",
        b"Connection: keep-alive, upgrade\r\nUpgrade: h2c",
        b"Transfer-Encoding: chunked",
        b"Expect: 100-continue",
        b"Content-Length: 2",
        b"Accept: a,\r\n\tb",
    ]
    for step in (b"\x01", b"\x08", b"\xff"):
        yield step + probe + post % (b"/versions/12", b"", 100, b"x" * 100) + probe
        for extra in extras:
            yield step + post % (b"", extra + b"\r\n", 2, b"{}") + probe


def _outcome(codec, spec, body, length):
    try:
        decoded = codec.decode(spec, body, length)
    except InferenceError as error:
        return None, error.message
    request = decoded.request
    inputs = [(t.name, t.datatype, t.shape, bytes(t.data)) for t in request.inputs]
    wishes = sorted(decoded.binary_outputs), decoded.all_binary, decoded.options is None
    return decoded, (inputs, request.outputs, request.id, request.parameters, wishes)


def _echo(codec, spec, decoded):
    """What passes validation can be given to a model, and written back."""
    if decoded is None or decoded.options is not None:
        return False
    try:
        tensors = prepare(spec, decoded.request).request.inputs
        for tensor in tensors:
            assert tensor.to_numpy().shape == tensor.shape
        text, *_ = codec.encode(spec, decoded, Response(tensors))
    except InferenceError:
        return False
    assert isinstance(json.loads(bytes(text)), dict)
    return True


def check_infer(data):
    """The first byte chooses the model, and the first NUL stands where the JSON ends."""
    if not data:
        return False
    spec, (text, cut, binary) = SPECS[data[0] % len(SPECS)], data[1:].partition(b"\0")
    arguments = (kserve, spec, memoryview(text + binary), len(text) if cut else None)
    decoded, quick = _outcome(*arguments)
    with patch.object(json_values, "parse_plain", lambda *_: None):
        same(quick, _outcome(*arguments)[1])
    return _echo(kserve, spec, decoded)


def examples():
    """A tensor of each type, named after it, and its values."""
    for datatype in DATATYPES:
        values = {"BOOL": [True, False], "BYTES": ["a:b", "é\n"]}.get(datatype, [1, 100]) * 4
        values = [value / 4 for value in values] if "F" in datatype else values
        array = np.array(values, dtype_of(datatype))
        yield Tensor.from_numpy(datatype, array), values


def infer_seeds():
    parameters = {"a": 1.5, "b": "c", "priority": 1, "deadline_ms": 5, "binary_data_output": True}
    shared = {"shared_memory_region": "r", "shared_memory_byte_size": 8, "shared_memory_offset": 0}
    for tensor, values in examples():
        entry = {"name": tensor.name, "datatype": tensor.datatype, "shape": [1, 4, 2]}
        output = {"name": tensor.name, "parameters": {"binary_data": True, "classification": 0}}
        bodies = [
            ({"inputs": [entry | {"data": [values]}], "id": "a", "parameters": parameters}, b""),
            ({"inputs": [entry | {"data": values}]}, b""),
            ({"inputs": [entry | {"parameters": shared}]}, b""),
            (
                {
                    "inputs": [entry | {"parameters": {"binary_data_size": len(tensor.data)}}],
                    "outputs": [output],
                },
                b"\0" + tensor.data,
            ),
        ]
        for model in range(len(SPECS) if tensor.name in ("FP32", "BYTES") else 1):
            yield bytes([model, 0]) + tensor.data
            for body, binary in bodies:
                yield bytes([model]) + json.dumps(body).encode() + binary


def check_generate(data):
    if not data:
        return False
    spec = SPECS[data[0] % len(SPECS)]
    return _echo(generate, spec, _outcome(generate, spec, data[1:], None)[0])


def generate_seeds():
    for tensor, values in examples():
        body = {tensor.name: values, "id": "a", "b": 1, "parameters": {"c": "d"}}
        for model in range(len(SPECS)):
            yield bytes([model]) + json.dumps(body).encode()


TARGETS = {
    "fast-path": Target(check_fast_path, http_seeds),
    "infer-body": Target(check_infer, infer_seeds),
    "generate-body": Target(check_generate, generate_seeds),
}
