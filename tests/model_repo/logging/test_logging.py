"""The log never holds up serving, loses nothing that is read, and keeps callers' text as text."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tercet.model_repo.logging.output_relay import MAX_HELD, Backlog
from tests.support.http import Client, probe_body
from tests.support.repos import X_TO_Y, write_model
from tests.support.server import FREE_PORTS, PATIENCE, TERCET, serve, wait_for

MODEL = """
import ctypes, logging, logging.config, os, sys, threading
import json
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        [request] = requests
        asked = json.loads(request.parameters())
        for _ in range(asked.get("lines", 0)):
            print("p" * 999)
            ctypes.PyDLL(None).dprintf(2, b"c" * 999 + b"\\n")
            pb_utils.Logger.log_info("l" * 999)
        if "prompt" in asked:
            print(f"terminal: {sys.stdout.isatty()}>", end="")
        if "crash" in asked:
            ctypes.string_at(0)
        if "configure" in asked:
            logging.config.dictConfig({"version": 1, "loggers": {"tercet": {"level": "CRITICAL"}}})
            logging.config.dictConfig({"version": 1})
            logging.disable()
        if text := asked.get("text"):
            pb_utils.Logger.log_info(text)
            thread = threading.Thread(target=self.fail, args=[text])
            thread.start()
            thread.join()
            self.fail(text)
        x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x)])]

    def fail(self, text):
        raise ValueError(text)
"""
FLOOD = MAX_HELD // 2000  # Three lines each time, so half as much again as a relay holds.
FORGED = "one\n2030-01-01 00:00:00,000 ERROR tercet: forged\r\x1b[2J\x9b\u2028é"
ESCAPED = "one\n  | 2030-01-01 00:00:00,000 ERROR tercet: forged\\r\\x1b[2J\\x9b\\u2028é"
NOTICE = re.compile(r"WARNING tercet: (\d+) lines were dropped")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("logging")
    write_model(root, "m", 'backend: "python"\n' + X_TO_Y, MODEL)
    return root


class Output:
    """The end of a stream that is read only when a test says so."""

    def __init__(self, descriptor):
        self.descriptor = descriptor
        self.data = bytearray()

    def read(self, until=None):
        with suppress(OSError):  # A terminal ends with an error.
            while not (until and until in self.data) and (data := os.read(self.descriptor, 65536)):
                self.data += data
        return self.data.decode().replace("\r\n", "\n")


def socket_ends():
    return [end.detach() for end in socket.socketpair()]


@contextmanager
def running(command, ends=os.pipe):
    ours, theirs = ends()
    with subprocess.Popen(command, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        try:
            yield process, Output(ours)
        finally:
            process.kill()
            os.close(ours)


def command(root, *flags):
    return [*TERCET, "serve", *FREE_PORTS, f"--model-repository={root}", *flags]


def client_of(output):
    return Client(int(re.search(r"HTTP on \S+:(\d+) ", output.read(b"tercet: ready"))[1]))


def written_and_dropped(text):
    written = sum(line.endswith(("p" * 999, "c" * 999, "l" * 999)) for line in text.split("\n"))
    return written, sum(map(int, NOTICE.findall(text)))


@pytest.mark.parametrize("ends", [os.pipe, socket_ends, os.openpty])
def test_output_that_nobody_reads_holds_nothing_up_and_its_loss_is_counted(root, ends):
    with running(command(root, "--log-verbose=1"), ends) as (process, output):
        client = client_of(output)
        assert client.infer("m", probe_body(prompt=True)).status == 200
        output.read(f"terminal: {ends is os.openpty}>".encode())  # It has no newline.
        assert client.infer("m", probe_body(lines=FLOOD)).status == 200
        assert client.infer("m", probe_body("second")).status == 200
        assert client.get("/v2/health/live").status == 200
        process.terminate()
        assert process.wait(PATIENCE) == 0
        written, dropped = written_and_dropped(output.read())
    assert written > MAX_HELD // 1100
    assert dropped > 0
    assert 0 <= written + dropped - 3 * FLOOD <= 2  # The server's own last lines.


def test_last_words_outlive_a_crash_and_a_kill(root):
    with running(command(root)) as (process, output):
        assert client_of(output).infer("m", probe_body(lines=1000, crash=True)).status >= 500
        process.send_signal(signal.SIGKILL)
        text = output.read()
    assert written_and_dropped(text) == (3000, 0)
    assert "Segmentation fault" in text


def test_a_log_file_that_is_a_pipe_holds_nothing_up(root, tmp_path):
    os.mkfifo(path := tmp_path / "log")
    with serve(root, f"--log-file={path}", ready=False, quiet=True) as server, path.open() as log:
        client = client_of(Output(log.fileno()))
        assert client.infer("m", probe_body(lines=2000)).status == 200
        server.process.terminate()
        assert written_and_dropped(log.read()) == (2000, 0)


def test_an_embedded_server_s_models_do_not_wait_for_the_program_s_reader(root):
    program = f"""if True:
        import numpy, tercet, trio
        async def main():
            async with tercet.open_engine({str(root)!r}) as engine:
                await engine.infer("m", {{"x": numpy.ones(1, "f")}}, parameters={{"lines": 1000}})
        trio.run(main)
    """
    with running([sys.executable, "-c", program]) as (process, output):
        assert process.wait(PATIENCE) == 0, output.read()
        assert written_and_dropped(output.read()) == (3000, 0)


@given(st.lists(st.none() | st.text("x\n", min_size=1, max_size=30).map(str.encode)))
def test_every_line_is_written_or_counted(steps):
    backlog, taken = Backlog(lambda lines: b"%d\n" % lines, limit=40), b""
    for data in steps:
        if data is None:
            taken += backlog.take() or b""
        else:
            backlog.put(data)
    backlog.put(b"\n")
    while data := backlog.take():
        taken += data
    counted = sum(int(line) if line.isdigit() else 1 for line in taken.splitlines())
    sent = b"".join(filter(None, steps)).count(b"\n") + 1
    cut = len(re.findall(rb"(?m)^\d+$", taken))  # A line that was begun is written and counted.
    assert sent <= counted <= sent + cut


def test_a_caller_s_text_stays_text_whatever_the_model_does_to_logging(root):
    with serve(root, "--model-control-mode=explicit", "--load-model=m") as server:
        for times, configure in ((3, {}), (6, {"configure": True})):
            assert server.http.infer("m", probe_body(text=FORGED, **configure)).status == 500
            assert server.output.count(ESCAPED) == times
        assert 'model.py", line' in server.output
        config = json.dumps({"backend": FORGED})
        body = {"parameters": {"config": config}}
        server.http.send("POST", "/v2/repository/models/m/load", body).answer()
        text = (server.folder / "output").read_bytes().decode().partition("tercet: ready\n")[2]
        assert not re.search("[\r\x1b\x9b\u2028]|^2030", text, re.MULTILINE)
        server.http.send("POST", "/v2/logging", {"log_format": "json"}).answer()
        server.http.infer("m", probe_body(text=FORGED))
        wait_for(lambda: f'"message": {json.dumps(FORGED)}' in server.output)


def test_a_program_s_own_handler_gets_a_caller_s_text_as_text():
    program = f"""if True:
        import logging, tercet.model_repo.logging.logs
        logging.basicConfig()
        logging.getLogger("tercet").error("%s", {FORGED!r}, exc_info=ValueError({FORGED!r}))
    """
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr == f"ERROR:tercet:{ESCAPED}\n  | ValueError: {ESCAPED}\n"
