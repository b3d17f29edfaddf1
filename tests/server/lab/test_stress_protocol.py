"""`tercet stress` against a small KServe server that can be made to misbehave as Tercet cannot."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tercet.server.cli.stress import main
from tercet.server.lab.stress.metrics import conventional_url

TENSOR = {"datatype": "INT8", "shape": [1]}
METADATA = {"name": "m", "inputs": [TENSOR | {"name": "x"}], "outputs": [TENSOR | {"name": "y"}]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        pages = {"/v2": {"name": self.server.title}, "/v2/models/m": METADATA}
        if self.path == "/metrics":
            self.reply(200, b'tercet_request_outcomes_total{cause="done"} 7\n')
        else:
            self.reply(200, pages[self.path])

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        [x] = request["inputs"]
        self.server.seen.append(x["data"])
        good = {"model_name": "m", "id": request["id"], "outputs": [x | {"name": "y"}]}
        if reply := self.server.twist(good) if x["data"][0] >= 10 else (200, good):
            self.reply(*reply)

    def reply(self, status, body, headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for header in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Peer(ThreadingHTTPServer):
    title = "other"
    request_queue_size = 128

    def handle_error(self, *arguments):
        """Callers hang up on purpose."""


@pytest.fixture
def peer():
    with Peer(("127.0.0.1", 0), Handler) as peer:
        peer.seen = []
        thread = threading.Thread(target=peer.serve_forever, args=(0.01,))
        thread.start()
        yield peer
        peer.shutdown()
        thread.join()


@pytest.fixture
def stress(peer, tmp_path, capsys):
    def stress(twist, *flags):
        peer.twist, url = twist, f"127.0.0.1:{peer.server_port}"
        target_flags = [
            f"--url={url}",
            f"--metrics-url={url}",
            "--model=m",
            f"--save-dir={tmp_path}",
        ]
        status = main(
            [*target_flags, "--seed=1", "--timeout=60", "--range=0:20", "--callers=1", *flags]
        )
        return status, "".join(capsys.readouterr())

    return stress


def output(**changes):
    return lambda good: (200, good | {"outputs": [good["outputs"][0] | changes]})


@pytest.mark.parametrize(
    ("twist", "fault"),
    [
        (lambda good: (200, good | {"id": "another"}), "wrong id"),
        (lambda good: (200, good | {"model_name": "n"}), "wrong id"),
        (lambda good: (200, b"<html>"), "malformed response: not JSON"),
        (lambda good: (200, good | {"outputs": 2 * good["outputs"]}), "comes twice"),
        (lambda good: (200, good | {"outputs": []}), "'y' is missing"),
        (lambda good: (200, good, {"Content-Length": 999}), "connection lost"),
        (lambda good: None, "connection lost"),
        (lambda good: (503, {"error": "the worker died"}), "HTTP 503: the worker died"),
        (lambda good: (504, b"upstream"), "HTTP 504"),
        (output(data=[1, 2]), "2 elements do not fill shape [1]"),
        (output(data=[300]), "does not fit INT8"),
        (output(datatype="INT16"), "has type INT16; expected INT8"),
        (output(name="z"), "no output 'z'"),
        (output(parameters={"binary_data_size": 1}), "claim 1 binary bytes"),
    ],
)
def test_a_fault_is_found_and_shrunk_to_its_threshold(stress, twist, fault):
    status, text = stress(twist)
    assert status == 1, text
    assert fault in text
    assert "caller 1 waits for the answer" in text
    assert '"data":[10]' in text


@pytest.mark.parametrize(
    ("reply", "counted"),
    [
        ((422, {"error": "no"}), "rejected"),
        ((429, b""), "overloaded"),
        ((503, {"error": "Exceeds maximum queue size"}), "overloaded"),
        ((503, b"", {"Retry-After": 1}), "overloaded"),
    ],
)
def test_a_stated_refusal_is_counted_and_verifies_nothing(stress, reply, counted):
    status, text = stress(lambda good: reply, "--range=10:20", "--duration=0.1")
    assert status == 2
    assert counted in text
    assert "NOT CHECKED whether anything was left alive: the server is not Tercet" in text


def test_a_second_run_overwrites_no_file(stress, tmp_path):
    for _ in range(2):
        assert stress(lambda good: None)[0] == 1
    first, second = (json.loads(path.read_text()) for path in tmp_path.iterdir())
    assert first == second


def test_nothing_is_blamed_on_a_server_that_stays_down(stress, peer, monkeypatch):
    def break_for_good(good):
        monkeypatch.setattr(Handler, "do_POST", lambda self: None)

    status, text = stress(break_for_good, "--timeout=1")
    assert status == 1
    assert "did not recover" in text
    assert f'"data":{peer.seen[-1]}' in text


def test_another_servers_metrics_are_not_believed(stress, peer):
    peer.title = "tercet"
    status, text = stress(None)
    assert status == 2
    assert "did not count our request" in text


def test_the_conventional_metrics_port_is_on_the_same_host():
    assert conventional_url(urlsplit("grpc://[::1]:8001"), 1).geturl() == "http://[::1]:8002"
    for url in ("http://localhost", "http://localhost:65535", "http://localhost:80/proxied"):
        assert conventional_url(urlsplit(url), 2) is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "line 1"),
        ('{"format": 3}', "reads format 1"),
        ('{"format": 1, "callers": [{"inputs": [], "manner": "x"}]}', "callers[0].manner"),
    ],
)
def test_a_bad_replay_file_is_named(stress, tmp_path, content, message):
    (tmp_path / "bad.json").write_text(content)
    status, text = stress(None, f"--replay={tmp_path / 'bad.json'}")
    assert status == 2
    assert "bad.json: " in text
    assert message in text


@pytest.mark.parametrize(
    "flag", ["--duration=nan", "--range=3:1", "--sizes=1.5:2", "--url=ftp://", "--callers=0"]
)
def test_a_bad_flag_is_named(stress, capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        stress(None, flag)
    assert f"argument {flag.partition('=')[0]}" in capsys.readouterr().err
