"""Run real `tercet llm` and `tercet disaggregated` processes, and stand between them."""

import json
import os
import socket
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import yaml

from tests.support.server import TERCET, Server, wait_for

FAULTS = ("error on a", "Error in ASGI", "Exception on request", "Warning:", "Traceback")


class LlmServer(Server):
    def ready(self):
        self.wait_until_ready()
        self.ports.setdefault("metrics", self.ports["http"])
        self.url = f"http://127.0.0.1:{self.ports['http']}"
        return self

    @contextmanager
    def client(self):
        with openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0) as client:
            yield client

    def start(self, path="/v1/completions", **fields):
        return self.http.send("POST", path, {"temperature": 0, "ignore_eos": True} | fields)

    def post(self, path="/v1/completions", **fields):
        return self.start(path, **fields).answer()

    def gauge(self, name):
        return self.metric(f"tercet_{name}")

    def wait_gauge(self, name, value):
        wait_for(lambda: self.gauge(name) == value, f"{name} to be {value}")

    def wait_idle(self):
        self.wait_gauge("requests_live", 0)
        assert self.gauge("kv_blocks_held") == 0

    def outcomes(self, cause):
        return self.metric("tercet_request_outcomes", cause=cause)


@contextmanager
def started(*arguments, config=None, env=None, show_output=True):
    """The process is only started, so that several can load at once. Call `ready`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if config is not None:
            (folder / "config.yaml").write_text(yaml.safe_dump(config))
        with (folder / "output").open("w") as output:
            process = subprocess.Popen(
                [*TERCET, *map(str, arguments)],
                stdout=output,
                stderr=output,
                cwd=folder,
                env=os.environ | {"TMPDIR": name} | (env or {}),
            )
        server = LlmServer(process, folder)
        try:
            yield server
            for fault in FAULTS:
                assert fault not in server.output
        finally:
            process.kill()
            process.wait()
            if show_output:
                print(server.output)


def llm(model, *flags, env=None):
    defaults = ("--http-port=0", "--threads=1", "--served-model-name=tiny")
    return started("llm", model, *defaults, *flags, env=env)


def proxy(contexts, generators, router=None, *flags, show_output=True, env=None, **keys):
    config = {
        "hostname": "127.0.0.1",
        "port": 0,
        "context_servers": {"urls": [server.url for server in contexts]},
        "generation_servers": {"urls": [server.url for server in generators]},
        "router": router or {},
    }
    arguments = "disaggregated", "-c", "config.yaml", *flags
    return started(*arguments, config=config | keys, env=env, show_output=show_output)


def events_of(body):
    """A stream's events, of which `[DONE]` stays text."""
    *events, rest = body.decode().split("\n\n")
    assert rest == ""
    texts = [event.removeprefix("data: ") for event in events]
    return [text if text == "[DONE]" else json.loads(text) for text in texts]


def tokens_of(answer):
    assert answer.status == 200, answer.body
    return answer.json["choices"][0]["token_ids"]


class Relay:
    """Forwards TCP to a loopback port. It can hold up the requests that start a certain way."""

    def __init__(self):
        self.port = None  # Where to.
        self.held = threading.Event()
        self._released = threading.Event()
        self._rule = None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    @contextmanager
    def holding(self, start, reply_bytes=None):
        """Stop such a request on its way, or else its reply once so many bytes have passed."""
        self.held, self._released = threading.Event(), threading.Event()
        self._rule = start, reply_bytes
        try:
            yield
        finally:
            self._rule = None
            self._released.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[near], daemon=True).start()

    def _relay(self, near):
        with near, socket.socket() as far, suppress(OSError):
            first = near.recv(1 << 16)
            rule, released = self._rule, self._released
            is_held = rule is not None and first.startswith(rule[0])
            if is_held and rule[1] is None:
                self.held.set()
                released.wait()
            far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
            far.connect(("127.0.0.1", self.port))
            far.sendall(first)
            limit = rule[1] if is_held else None
            back = threading.Thread(
                target=self._pump, args=[far, near, limit, released], daemon=True
            )
            back.start()
            self._pump(near, far, None, released)
            far.shutdown(socket.SHUT_RDWR)

    def _pump(self, source, sink, limit, released):
        passed = 0
        with suppress(OSError):
            while data := source.recv(1 << 16):
                passed += len(data)
                if limit is not None and passed > limit:
                    self.held.set()
                    released.wait()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
