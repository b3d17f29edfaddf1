"""Proxies, clients with old habits, and too few descriptors."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.support import repos
from tests.support.http import Client, probe_body
from tests.support.ports import free_port
from tests.support.server import TERCET, serve, wait_for
from tests.support.usage import wait_until_quiet

STREAMER = """
import journal
import trio

async def infer(x):
    yield x
    while not journal.is_open("stream"):
        await trio.sleep(0.01)
    yield x
"""
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
  access_log off;
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t;
  scgi_temp_path t;
  server { listen 127.0.0.1:%d; location / { proxy_pass http://127.0.0.1:%d; %s } }
}
"""
BODY = json.dumps(probe_body()).encode()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("networks")
    repos.write_probe(root, "probe")
    repos.write_model(root, "streamer", repos.X_TO_Y + repos.DECOUPLED, STREAMER)
    return root


@pytest.fixture(scope="module", params=["true", "false"], ids=["fast path", "hypercorn"])
def server(root, request):
    with serve(root, f"--http-fast-lane={request.param}") as server:
        yield server


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=60)


def post(body=BODY, fields=b""):
    head = b"POST /v2/models/probe/infer HTTP/1.1\r\nHost: a\r\n%bContent-Length: %d\r\n\r\n"
    return head % (fields, len(body)) + body


def read_all(sock):
    with sock.makefile("rb") as file:
        return file.read()


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
@pytest.mark.parametrize(
    ("port", "path"),
    [("http", b"/v2/health/live"), ("http", b"/v2/models/probe/ready"), ("metrics", b"/metrics")],
)
def test_a_probe_that_half_closes_is_answered(server, port, path, version):
    for _ in range(10):
        with connect(server.ports[port]) as sock:
            sock.sendall(b"GET %b HTTP/%b\r\nHost: a\r\n\r\n" % (path, version))
            sock.shutdown(socket.SHUT_WR)
            assert read_all(sock).startswith(b"HTTP/1.1 200")


def test_a_caller_that_half_closes_has_left(server, name):
    with connect(server.http.port) as sock:
        sock.sendall(post(json.dumps(probe_body(name, probe="hold")).encode()))
        server.wait_event("start", name)
        sock.shutdown(socket.SHUT_WR)
        server.wait_event("cancelled", name)


@pytest.mark.parametrize("spare", [b"\r\n", b"\n", b"\r\n\r\n"])
def test_empty_lines_after_a_body_are_ignored(server, spare):
    with connect(server.http.port) as sock:
        sock.sendall(post() + spare)
        heard = b""
        while not heard.endswith(b"}]}"):
            heard += sock.recv(4096)
        sock.sendall(spare + post() + spare + post(fields=b"Connection: close\r\n") + spare)
        heard += read_all(sock)
    assert (heard.count(b"HTTP/1.1 200"), heard.count(b"HTTP/1.1")) == (3, 3)


@contextmanager
def nginx(folder, upstream, port, extra=""):
    if (program := shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")) is None:
        assert not os.environ.get("TERCET_TEST_NO_SKIPS"), "nginx is not installed"
        pytest.skip("nginx is not installed")
    (folder / "nginx.conf").write_text(NGINX % (port, upstream, extra))

    def is_listening():
        assert process.poll() is None
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program, "-e", "stderr", "-p", folder, "-c", "nginx.conf"]) as process:
        try:
            wait_for(is_listening)
            yield Client(port)
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("route", "body"), [("infer_stream", probe_body()), ("generate_stream", {"x": [1]})]
)
def test_events_pass_nginx_one_at_a_time(server, tmp_path, route, body):
    (server.folder / "go-all-stream").unlink(missing_ok=True)
    with nginx(tmp_path, server.http.port, free_port()) as client:
        pending = client.start("streamer", body, route=route)
        with pending.connection.getresponse() as response:
            assert response.readline().startswith(b"data: ")  # The model has yet to end.
            server.let_go("stream")
            assert response.read().count(b"data: ") == 1
        pending.hang_up()


def test_a_proxy_may_pass_any_host_on(server, tmp_path):
    with nginx(tmp_path, server.http.port, free_port(), "proxy_set_header Host $host;") as client:
        assert client.infer("probe", probe_body(), {"Host": "models.example"}).status == 200


@pytest.fixture(scope="module")
def cramped(root):
    with serve(root, command=("prlimit", "--nofile=256", *TERCET)) as server:
        assert "the limit of 256 open files leaves room for" in server.output
        yield server
        assert "cannot accept" not in server.output


@pytest.mark.parametrize(
    ("port", "sent"),
    [
        ("http", b""),
        ("http", b"GET /v2/hea"),
        ("http", b"GET /v2 HTTP/1.1\r\nHost: a\r\n\r\n"),
        ("grpc", b""),
        ("metrics", b""),
    ],
)
def test_idle_connections_stop_neither_probes_nor_restarts(cramped, name, port, sent):
    with ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(sock := connect(cramped.ports[port])).sendall(sent)
            if sent.endswith(b"\n"):
                assert sock.recv(4096).startswith(b"HTTP/1.1 200")
        assert cramped.http.get("/v2/health/live").status == 200
        wait_for(lambda: cramped.http.infer("probe", probe_body(name)).status == 200)
        if not sent:
            os.kill(cramped.wait_event("start", name)["pid"], signal.SIGKILL)
            wait_for(lambda: cramped.http.infer("probe", probe_body()).status == 200)


def test_a_probe_is_answered_when_requests_hold_every_descriptor(cramped, name):
    wait_until_quiet(cramped)
    held = [cramped.http.start("probe", probe_body(name, probe="hold"))]
    cramped.wait_event("start", name)
    room = int(re.search(r"leaves room for (\d+)", cramped.output)[1])
    held += [cramped.http.start("probe", probe_body()) for _ in range(room - 1)]
    assert cramped.http.get("/v2/health/live").status == 200
    refused = cramped.http.infer("probe", probe_body())
    assert (refused.status, "ulimit -n" in refused.error) == (503, True)
    cramped.let_go(name)
    assert {each.answer().status for each in held} == {200}


def test_it_starts_on_a_python_that_was_built_with_old_headers(root):
    start = (
        "import runpy, _socket; vars(_socket).pop('TCP_NOTSENT_LOWAT', None); "
        "runpy.run_module('tercet', run_name='__main__')"
    )
    with serve(root, command=(sys.executable, "-c", start)) as server:
        assert server.http.infer("probe", probe_body()).status == 200
