"""The Python API, with real host processes. Every client keeps one contract."""

import gc
import json
import logging
import os
import re
import resource
import signal
import socket
import ssl
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import trio
import trio.testing
import trustme

import tercet
from tercet import Code, InferenceError
from tercet.scheduler.tensors import DATATYPES, dtype_of
from tests.support.repos import DECOUPLED, X_TO_Y, tensor, write_model
from tests.support.shared_server import server as server

FREE = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}
ONE = {"x": np.ones(1, np.float32)}
NAP = """
import atexit, os
from pathlib import Path
import numpy as np, trio
from tercet import Code, Context, InferenceError

atexit.register(Path(__file__).with_name("ended").touch)

async def infer(x, context: Context):
    if "code" in context.parameters:
        raise InferenceError("no thanks", Code(context.parameters["code"]))
    if note := context.parameters.get("note"):
        Path(note, "started").touch()
        try:
            while not Path(note, "go").exists():
                await trio.sleep(0.002)
        except trio.Cancelled:
            Path(note, "cancelled").touch()
            raise
    return np.array([os.getpid()], np.float32)
"""
COUNT = """
import itertools
from pathlib import Path
import numpy as np
from tercet import Context, InferenceError

async def infer(x, context: Context):
    try:
        for number in itertools.count():
            if number == x[0]:
                return
            if number == context.parameters.get("fail_at"):
                raise InferenceError("enough")
            yield np.array([number, np.inf], np.float32)
    finally:
        if note := context.parameters.get("note"):
            Path(note, "cancelled").touch()
"""


@pytest.fixture
def root(tmp_path):
    write_model(tmp_path / "models", "nap", X_TO_Y, NAP)
    return tmp_path / "models"


async def appears(path):
    with trio.fail_after(60):
        while not path.exists():  # noqa: ASYNC110
            await trio.sleep(0.002)


async def carries_every_type(client, note):
    arrays = {
        f"INPUT{n}": np.array([[0, 1, 1]]).astype(dtype_of(datatype))
        for n, datatype in enumerate(DATATYPES)
    }
    text = f"INPUT{DATATYPES.index('BYTES')}"
    outputs = await client.infer("same", arrays | {text: [[b"\xff\0", b"", b"\0"]]})
    assert outputs[text.replace("IN", "OUT")].tolist() == [[b"\xff\0", b"", b"\0"]]
    arrays[text] = np.array([["é".encode(), b"", b"x"]], object)
    async with client.stream("same", arrays) as responses:
        [streamed] = [response async for response in responses]
    for name, array in arrays.items():
        np.testing.assert_array_equal(streamed[name.replace("IN", "OUT")], array, strict=True)
        assert outputs[name.replace("IN", "OUT")].dtype == array.dtype
    assert list(await client.infer("same", arrays, outputs=["OUTPUT3"])) == ["OUTPUT3"]
    assert (await client.metadata("nap", version=1))["inputs"][0]["name"] == "x"


async def passes_a_cancel_to_the_model(client, note):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: client.infer("nap", ONE, parameters={"note": str(note)}))
        await appears(note / "started")
        nursery.cancel_scope.cancel()
    await appears(note / "cancelled")
    assert (await client.infer("nap", ONE))["y"] != os.getpid()


async def stops_a_stream_that_is_left_and_loses_no_response(client, note):
    seen, endless = [], {"x": np.float32([-1])}
    async with client.stream("count", endless, parameters={"note": str(note)}) as responses:
        for delay in (0, 1e-5, 1e-4, 1e-3) * 10:
            with trio.move_on_after(delay):
                seen.append((await anext(responses))["y"].tolist())
            with trio.testing.assert_checkpoints():
                seen.append((await anext(responses))["y"].tolist())
    assert seen == [[number, np.inf] for number in range(len(seen))]
    await appears(note / "cancelled")
    with pytest.raises(trio.ClosedResourceError):
        await anext(responses)


async def raises_errors_with_their_codes(client, note):
    async def read(model, inputs, **options):
        async with client.stream(model, inputs, **options) as responses:
            return [response async for response in responses]

    for call in (client.infer, read):
        for model, inputs, options, code, message in [
            ("nap", {"x": [1.0]}, {}, Code.INVALID_ARG, "expects 'FP32'"),
            ("nap", ONE, {"version": 2}, Code.NOT_FOUND, "version 2"),
            ("no such?", ONE, {}, Code.NOT_FOUND, "no such"),
            ("nap", ONE, {"parameters": {"code": 1}}, Code.INTERNAL, "no thanks"),
            ("nap", ONE, {"parameters": {"deadline_ms": 0}}, Code.DEADLINE_EXCEEDED, "Deadline"),
        ]:
            with pytest.raises(InferenceError, match=message) as raised:
                await call(model, inputs, **options)
            assert raised.value.code is code
    with pytest.raises(InferenceError, match="decoupled"):
        await client.infer("count", ONE)
    async with client.stream("count", {"x": np.float32([9])}, parameters={"fail_at": 1}) as rest:
        await anext(rest)
        with pytest.raises(InferenceError, match="enough"):
            await anext(rest)
        assert [response async for response in rest] == []


async def serves_many_tasks(client, note):
    async def count(to):
        async with client.stream("count", {"x": np.float32([to])}) as responses:
            assert [response["y"][0] async for response in responses] == list(range(to))

    async with trio.open_nursery() as nursery:
        for to in range(20):
            nursery.start_soon(count, to)


CONTRACT = [
    carries_every_type,
    passes_a_cancel_to_the_model,
    stops_a_stream_that_is_left_and_loses_no_response,
    raises_errors_with_their_codes,
    serves_many_tasks,
]


async def test_both_clients_keep_the_contract(root, tmp_path):
    """In one test, since a server cannot outlive its Trio run, and is slow to load."""
    write_model(root, "count", X_TO_Y + DECOUPLED, COUNT)
    tensors = [
        tensor(kind, f"{kind.upper()}{n}", datatype.replace("BYTES", "STRING"), "-1, -1")
        for n, datatype in enumerate(DATATYPES)
        for kind in ("input", "output")
    ]
    write_model(root, "same", 'backend: "identity"\n' + "".join(tensors))
    async with (
        tercet.open_server(root, **FREE) as server,
        tercet.connect(server.addresses["http"]) as remote,
    ):
        assert set(server.addresses) == {"http", "grpc", "metrics"}
        for title, client in (("local", server), ("remote", remote)):
            for promise in CONTRACT:
                (note := tmp_path / title / promise.__name__).mkdir(parents=True)
                await promise(client, note)
    for client in (server, remote):
        with pytest.raises(trio.ClosedResourceError):
            await client.infer("nap", ONE)


async def test_a_cancel_closes_every_connection(server):
    before = sockets("ESTABLISHED")
    with trio.CancelScope() as scope:
        async with tercet.connect(server.url) as client:
            async with trio.open_nursery() as nursery:
                for _ in range(3):
                    nursery.start_soon(client.metadata, "hello")
            assert len(sockets("ESTABLISHED") - before) > 1
            scope.cancel()
    assert sockets("ESTABLISHED") <= before


async def test_a_stream_that_was_refused_or_lost_has_ended(server):
    """Or a reader that goes on after errors would loop for ever."""

    async def break_off(stream):
        async with stream:
            await stream.receive_some()
            await stream.send_all(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n")
            await stream.send_all(b"Transfer-Encoding: chunked\r\n\r\n")

    async with trio.open_nursery() as nursery:
        faulty = await listen(nursery, break_off)
        for url, code in ((server.url, Code.NOT_FOUND), (faulty, Code.UNAVAILABLE)):
            async with tercet.connect(url) as client, client.stream("absent", ONE) as responses:
                with pytest.raises(InferenceError) as raised:
                    await anext(responses)
                assert raised.value.code is code
                with trio.testing.assert_checkpoints():
                    assert await anext(responses, "ended") == "ended"
        nursery.cancel_scope.cancel()


async def test_a_host_header_replaces_that_of_the_url():
    """An ingress, such as KServe's, chooses the service by it."""

    async def echo_hosts(stream):
        async with stream:
            hosts = re.findall(r"(?i)\nhost: (.*)\r", (await stream.receive_some()).decode())
            await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n" + json.dumps({"is": hosts}).encode())

    async with trio.open_nursery() as nursery:
        url = await listen(nursery, echo_hosts)
        for headers, host in (({}, url), ({"host": "m.example"}, "m.example")):
            async with tercet.connect(url, headers=headers) as client:
                assert await client.metadata("m") == {"is": [host]}
        nursery.cancel_scope.cancel()


async def listen(nursery, handler):
    [listener] = await nursery.start(partial(trio.serve_tcp, handler, 0, host="127.0.0.1"))
    return f"127.0.0.1:{listener.socket.getsockname()[1]}"


def process_state():
    loggers = [logging.getLogger(name) for name in (None, "tercet")]
    return (
        [signal.getsignal(number) for number in signal.valid_signals()],
        (gc.get_freeze_count(), gc.get_threshold()),
        resource.getrlimit(resource.RLIMIT_NOFILE),
        [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers],
    )


def sockets(status):
    return {c.laddr for c in psutil.Process().net_connections("tcp") if c.status == status}


async def test_the_engine_is_a_guest_and_an_exception_ends_it_at_once(root, capfd):
    before, listening = process_state(), sockets("LISTEN")

    async def program():
        async with tercet.open_engine(root) as client:
            pid = int((await client.infer("nap", ONE))["y"][0])
            assert (process_state(), sockets("LISTEN")) == (before, listening)
            raise KeyError(pid)

    with pytest.raises(KeyError) as raised:
        await program()
    assert not psutil.pid_exists(raised.value.args[0])
    assert capfd.readouterr() == ("", "")


async def test_leaving_finishes_accepted_requests_over_tls(root, tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    pem = tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    answers = []

    async def call(url):
        async with tercet.connect(url) as suspicious:
            with pytest.raises(InferenceError, match="CERTIFICATE_VERIFY_FAILED"):
                await suspicious.infer("nap", ONE)
        async with tercet.connect(url, ssl_context=trusting) as client:
            await client.infer("nap", ONE)
            kept = sockets("ESTABLISHED")
            await client.metadata("nap")
            assert sockets("ESTABLISHED") <= kept
            answers.append(await client.infer("nap", ONE, parameters={"note": str(tmp_path)}))
            await stopped.wait()
            with pytest.raises(InferenceError, match="no answer from") as raised:
                await client.infer("nap", ONE)
            assert raised.value.code is Code.UNAVAILABLE

    async def let_go_once_it_drains(port):
        while port in {address.port for address in sockets("LISTEN")}:  # noqa: ASYNC110
            await trio.sleep(0.005)
        (tmp_path / "go").touch()

    stopped = trio.Event()
    async with trio.open_nursery() as nursery:
        async with tercet.open_server(root, **FREE, tls_cert=pem, tls_key=pem) as server:
            nursery.start_soon(call, url := server.addresses["http"])
            await appears(tmp_path / "started")
            nursery.start_soon(let_go_once_it_drains, int(url.rpartition(":")[2]))
        stopped.set()
    assert len(answers) == 1
    assert (root / "nap/1/ended").exists()


async def test_what_cannot_start_says_why(tmp_path):
    async def fails(kind, message, opened):
        with pytest.raises(kind, match=message):
            async with opened:
                pass

    await fails(ValueError, "unrecognized.*htp-port", tercet.open_server(htp_port=1))
    await fails(ValueError, "http-port: expected a number", tercet.open_server(http_port=-1))
    await fails(ValueError, "needs --model-control", tercet.open_engine(load_model=["a", "b"]))
    await fails(ValueError, "configure the logger", tercet.open_engine(log_format="json"))
    await fails(RuntimeError, "no models in", tercet.open_engine(tmp_path))
    await fails(RuntimeError, "cannot read", tercet.open_engine(tmp_path / "absent"))
    write_model(tmp_path, "bad", "\nmax_batch: 1", NAP)
    await fails(RuntimeError, r"config\.pbtxt:2", tercet.open_engine(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = FREE | {"grpc_port": taken.getsockname()[1]}
        await fails(OSError, "already in use", tercet.open_server(tmp_path, **ports))
    await fails(ValueError, "expected http:// or https://", tercet.connect("grpc://localhost:1"))
    await fails(ValueError, "headers", tercet.connect("localhost:1", headers={"a": "b\r\nc: d"}))


async def test_a_failure_is_logged_if_it_does_not_end_the_server(tmp_path, caplog):
    write_model(tmp_path, "bad", "\nmax_batch: 1", NAP)
    async with tercet.open_engine(tmp_path, exit_on_error=False) as client:
        with pytest.raises(InferenceError, match="no available versions"):
            await client.metadata("bad")
    assert "config.pbtxt:2" in caplog.text


def test_the_manuals_program(tmp_path):
    page = (Path(__file__).parents[3] / "docs/reference/python-api.md").read_text()
    [code] = re.findall(r"# main.py\n(.*?)```", page, re.DOTALL)
    command = [sys.executable, "-W", "error", "-c", code]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert {"[2. 2. 2. 2.]", "[0.]"} <= set(result.stdout.splitlines())
