"""Starting, stopping, and the flags that govern them."""

import signal
import socket
import ssl
import subprocess
import time
from contextlib import ExitStack, closing

import psutil
import pytest
import trustme

from tests.support import repos
from tests.support.http import Client, given, probe_body, read_answer
from tests.support.server import PATIENCE, serve, wait_for


@pytest.fixture
def root(tmp_path):
    repos.write_probe(tmp_path / "models", "probe")
    return tmp_path / "models"


def stop(server, number=signal.SIGTERM):
    server.process.send_signal(number)
    wait_for(lambda: "stopping" in server.output)


def all_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_for(lambda: all(map(is_gone, processes)), "the children to end")


def test_with_no_arguments_it_serves_the_examples_on_loopback():
    with serve("--log-verbose=1") as server:
        inputs = [given("INPUT0", [1, 2, 3, 4]), given("INPUT1", [1, 1, 1, 1])]
        answer = server.http.infer("add_sub", {"id": "a\nb", "inputs": inputs})
        assert (answer.data("OUTPUT0"), answer.data("OUTPUT1")) == ([2, 3, 4, 5], [0, 1, 2, 3])
        assert "loopback only" in server.output
        assert r"request 'a\nb' for model 'add_sub'" in server.output
        listening = psutil.Process(server.process.pid).net_connections()
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}


@pytest.mark.parametrize("fast_path", ["true", "false"])
def test_sigterm_finishes_accepted_requests(root, fast_path):
    with (
        serve(root, f"--http-fast-lane={fast_path}") as server,
        closing(server.http.connect()) as idle,
    ):
        idle.request("GET", "/v2/health/live")
        read_answer(idle)
        running = server.http.start("probe", probe_body("running", probe="hold"))
        host = psutil.Process(server.wait_event("start", "running")["pid"])
        queued = server.http.start("probe", probe_body("queued"))
        server.wait_live(2)
        host.terminate()  # A service manager signals every process.
        stop(server)
        assert idle.sock.recv(1) == b""
        server.let_go("running")
        assert running.answer().status == queued.answer().status == 200
        assert server.process.wait(PATIENCE) == 0
        assert server.events("finalize")
        assert not server.events("cancelled")


@pytest.mark.parametrize("mode", ["hold", "stubborn"])
@pytest.mark.parametrize("by", ["signal", "timeout"])
def test_a_second_signal_or_the_timeout_cancels_them(root, by, mode):
    with serve(root, f"--exit-timeout-secs={0 if by == 'timeout' else 600}") as server:
        running = server.http.start("probe", probe_body("running", probe=mode))
        host = psutil.Process(server.wait_event("start", "running")["pid"])
        stop(server, signal.SIGINT)
        if by == "signal":
            stop(server)
        answer = running.answer()
        assert (answer.status, answer.error[:18]) == (503, "Server is stopping")
        assert server.process.wait(PATIENCE) == 0
        assert mode == "stubborn" or server.events("cancelled")
        assert all_gone([host])


@pytest.mark.parametrize("fast_path", ["true", "false"])
def test_a_client_that_does_not_read_cannot_hold_the_server(tmp_path, fast_path):
    repos.write_identity(tmp_path, "echo")
    with serve(tmp_path, f"--http-fast-lane={fast_path}", "--exit-timeout-secs=0") as server:
        pending = server.http.start("echo", bytes(32 << 20), {"Inference-Header-Content-Length": 0})
        assert pending.connection.sock.recv(1) == b"H"
        stop(server)
        assert server.process.wait(PATIENCE / 2) == 0
        pending.hang_up()


def test_sigkill_leaves_no_process(tmp_path):
    code = """
        import ctypes, subprocess
        from journal import note

        child = subprocess.Popen(["sleep", "600"])

        async def infer(x):
            note("start", "r")
            ctypes.PyDLL(None).sleep(600)  # It keeps the GIL, so no thread can help.
    """
    repos.write_model(tmp_path, "locked", repos.X_TO_Y, code)
    with serve(tmp_path) as server:
        pending = server.http.start("locked", probe_body())
        server.wait_event("start", "r")
        children = psutil.Process(server.process.pid).children(recursive=True)
        assert len(children) == 3  # They are the fork server, the host and its child.
        server.process.kill()
        assert all_gone(children)
        pending.hang_up()


def test_a_signal_ends_a_slow_load(tmp_path):
    code = "import time, journal\njournal.note('start', 'load')\ntime.sleep(600)"
    repos.write_model(tmp_path, "slow", repos.X_TO_Y, code)
    with serve(tmp_path, ready=False) as server:
        host = psutil.Process(server.wait_event("start", "load")["pid"])
        assert "loading model 'slow' version 1" in server.output
        wait_for(lambda: "still loading model 'slow' version 1 after 1" in server.output)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert all_gone([host])


def test_a_finalize_that_is_killed_is_a_failure(tmp_path):
    code = """
        import time

        class TritonPythonModel:
            def execute(self, requests): ...

            def finalize(self):
                time.sleep(600)
    """
    repos.write_model(tmp_path, "stuck", repos.X_TO_Y, code)
    repos.write_identity(tmp_path, "quick")
    with serve(tmp_path, "--exit-timeout-secs=0") as server:
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 1
        assert "killing model 'stuck' version 1, whose finalize" in server.output
        assert "killing model 'quick'" not in server.output


def test_a_repository_may_be_a_link_into_another_processs_root(tmp_path):
    """KServe's modelcar does this. The folder exists only in the sidecar's mount namespace."""
    repos.write_probe(tmp_path / "image", "probe")
    (inside := tmp_path / "inside").mkdir()
    script = 'mount -t tmpfs none "$1" && cp -r "$0"/. "$1" && echo ready && exec cat'
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, tmp_path / "image", inside], **pipes) as sidecar:
        if not sidecar.stdout.readline():
            pytest.skip("this machine allows no mount namespace")
        (link := tmp_path / "models").symlink_to(f"/proc/{sidecar.pid}/root{inside}")
        assert not (link.resolve() / "probe").exists()
        with serve(link) as server:
            assert server.http.infer("probe", probe_body()).status == 200


def test_a_failed_model_stops_the_start_unless_told_otherwise(root, tmp_path):
    repos.write_model(tmp_path / "more", "broken", repos.X_TO_Y, "raise ValueError('[b]no[/b]')")
    with serve(root, tmp_path / "more", ready=False) as server:
        assert server.process.wait(PATIENCE) == 1
        assert "model.py:1: ValueError: [b]no[/b]" in server.output
    for strict, status in [("true", 400), ("false", 200)]:
        flags = "--exit-on-error=false", "--strict-readiness", strict
        with serve(root, tmp_path / "more", *flags) as server:
            assert server.http.get("/v2/health/ready").status == status
            assert server.http.infer("probe", probe_body()).status == 200
            assert "has no available versions" in server.http.infer("broken", probe_body()).error


def test_an_instance_that_cannot_come_back_refuses_work_until_it_can(tmp_path):
    down = tmp_path / "database is down"
    file = repos.write_probe(tmp_path / "models", "probe") / "model.py"
    check = f"import os\nif os.path.exists({str(down)!r}): raise ValueError('not now')\n"
    file.write_text(file.read_text() + check)
    with serve(tmp_path / "models") as server:
        server.http.infer("probe", probe_body("r"))
        down.touch()
        psutil.Process(server.wait_event("start", "r")["pid"]).kill()
        answer = server.http.infer("probe", probe_body())
        assert (answer.status, answer.error) == (
            503,
            "model 'probe' is not ready: ValueError: not now",
        )
        assert server.http.get("/v2/models/probe/ready").status == 400
        down.unlink()
        wait_for(lambda: server.http.get("/v2/health/ready").status == 200)
        assert server.http.infer("probe", probe_body()).status == 200


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--model-repository=/nonexistent", "cannot read the model repository"),
        ("--http-port={taken}", "Address already in use"),
        ("--http-port=99999", "expected a number from 0 to 65535"),
        ("--strict-readiness=maybe", "expected true or false"),
        ("--tls-cert=cert.pem", "go together"),
        ("--tls-cert=cert.pem --tls-key=key.pem", "cannot use the certificate cert.pem"),
    ],
)
def test_a_bad_flag_gets_a_plain_error(flag, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = flag.format(taken=taken.getsockname()[1]).split()
        with serve(*flags, ready=False) as server:
            assert server.process.wait(PATIENCE) != 0
            assert words in server.output
            assert "Traceback" not in server.output


def test_limits_on_requests_and_connections_refuse_at_once(root):
    with serve(root, "--max-requests=2", "--max-connections=4") as server, ExitStack() as stack:
        held = [server.http.start("probe", probe_body("r", probe="hold")) for _ in range(2)]
        server.wait_live(2)
        answer = server.http.infer("probe", probe_body())
        assert answer.status == 503
        assert "--max-requests" in answer.error
        for _ in range(4):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.http.port)))
        answer = server.http.get("/v2/health/live")
        assert answer.status == 503
        assert "--max-connections" in answer.error
        server.let_go("r")
        assert [pending.answer().status for pending in held] == [200, 200]


@pytest.mark.parametrize("fast_path", ["true", "false"])
def test_limits_on_json_and_on_unread_replies(tmp_path, fast_path):
    repos.write_identity(tmp_path, "echo")
    flags = (
        f"--http-max-input-size={16 << 20}",
        "--http-max-json-size=99",
        f"--http-fast-lane={fast_path}",
    )
    raw = {"Inference-Header-Content-Length": 0}
    with serve(tmp_path, *flags) as server:
        answer = server.http.infer("echo", b" " * 100)
        assert answer.status == 413
        assert "--http-max-json-size" in answer.error
        unread = []
        for _ in range(4):
            unread.append(server.http.start("echo", bytes(16 << 20), raw))
            assert unread[-1].connection.sock.recv(1) == b"H"
        time.sleep(1.1)  # Until the readers count as stalled, a new request would be queued.
        wait_for(lambda: b"waiting to be read" in server.http.infer("echo", bytes(4), raw).body)
        for pending in unread:
            pending.hang_up()
        assert wait_for(lambda: server.http.infer("echo", bytes(4), raw).status == 200)


def test_tls(root, tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("localhost")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    context = ssl.create_default_context()
    authority.configure_trust(context)
    context.set_alpn_protocols(["h2", "http/1.1"])
    with serve(root, f"--tls-cert={tmp_path}/cert.pem", f"--tls-key={tmp_path}/key.pem") as server:
        with pytest.raises(ConnectionError):
            server.http.get("/v2")
        client = Client(server.http.port, context)
        assert client.infer("probe", probe_body()).data() == [1]
        pending = client.start("probe", probe_body("r", probe="hold"))
        assert pending.connection.sock.selected_alpn_protocol() == "http/1.1"
        server.wait_event("start", "r")
        pending.hang_up()
        assert server.wait_event("cancelled", "r")


def test_metrics_have_tritons_names_from_the_start(tmp_path):
    repos.write_identity(tmp_path, 'odd"\\name')
    repos.write_probe(tmp_path, "probe", extra="max_batch_size: 4")
    with serve(tmp_path) as server:
        lines = server.metrics_text().splitlines()
        for reason in ("REJECTED", "CANCELED", "BACKEND", "OTHER"):
            assert (
                f'nv_inference_request_failure{{model="probe",reason="{reason}",version="1"}} 0'
                in lines
            )
        assert server.metric("tercet_requests_live", model='odd"\\name') == 0
        server.let_go("r")
        server.http.infer("probe", probe_body("r", [1, 2, 3], [3, 1]))
        server.http.infer("probe", probe_body("r", [1], [1, 1], probe="fail"))
        names = ("request_success", "count", "exec_count", "pending_request_count")
        assert [server.metric(f"nv_inference_{name}") for name in names] == [1, 3, 2, 0]
        assert server.metric("nv_inference_request_failure", reason="BACKEND") == 1
        assert server.metric("nv_inference_request_duration_us") > 0
        [statistics] = server.http.get("/v2/models/probe/stats").json["model_stats"]
        assert statistics["inference_stats"]["fail"]["count"] == 1
