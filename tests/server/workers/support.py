"""Real workers, front ends and etcd on loopback, and a network between them that can fail."""

import asyncio
import base64
import inspect
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import trio

import tercet
from tests.support.http import Client
from tests.support.ports import free_port
from tests.support.server import PATIENCE, TERCET, Server, serve, wait_for

TOKEN = "a token that only the tests hold"
ENV = {"TERCET_WORKER_TOKEN": TOKEN}
ECHO = Path(__file__).parents[3] / "docs/examples/echo_worker.py"
PYTHON = (sys.executable, "-W", "error")


def need(is_there, reason):
    if not is_there:
        (pytest.fail if os.environ.get("TERCET_TEST_NO_SKIPS") else pytest.skip)(reason)


@contextmanager
def front_end(*arguments, port=0, ready=True, env=None):
    with serve(f"--worker-port={port}", *arguments, ready=ready, env=ENV | (env or {})) as server:
        yield server


def worker_port(server):
    return f"127.0.0.1:{server.ports['workers']}"


def is_ready(server, model):
    return server.http.get(f"/v2/models/{model}/ready").status == 200


def wait_instances(server, model, count):
    def joined():
        with suppress(AssertionError):  # No such model yet.
            return server.metric("tercet_remote_instances", model=model) == count
        return count == 0

    wait_for(joined, f"{count} instances of {model}")


class Process(Server):
    """A worker. As with a server, `events` reads what its probe models have noted."""

    def wait_output(self, text, times=1):
        wait_for(lambda: self.output.count(text) >= times, repr(text))

    def wait_exit(self):
        return self.process.wait(PATIENCE)

    def signal_all(self, number):
        """The worker and its hosts, as when their machine stops."""
        root = psutil.Process(self.process.pid)
        for process in [root, *root.children(recursive=True)]:
            process.send_signal(number)


@contextmanager
def running(*command, env=None, journal=None):
    """`journal` is a server or worker whose journal and `let_go` this one shares."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shared = (folder if journal is None else journal.folder) / "journal"
        shared.touch()
        with (folder / "output").open("w") as output:
            env = os.environ | ENV | {"TERCET_TEST_JOURNAL": str(shared)} | (env or {})
            process = subprocess.Popen(command, stdout=output, stderr=output, cwd=folder, env=env)
        started = Process(process, folder)
        try:
            yield started
            assert "Warning:" not in started.output
        finally:
            process.kill()
            process.wait()
            print(started.output)


def worker(root, *arguments, env=None, journal=None):
    """An argument is a flag, or a front end to connect to, whose journal the worker then shares."""
    flags = [a if isinstance(a, str) else f"--connect={worker_port(a)}" for a in arguments]
    journal = journal or next((a for a in arguments if not isinstance(a, str)), None)
    command = (*TERCET, "worker", f"--model-repository={root}", *flags)
    return running(*command, env=env, journal=journal)


@contextmanager
def program(*front_ends, loop="trio", **options):
    """A Python program's worker, in a thread. Register its models, and then `start` it."""
    connect = [each if isinstance(each, str) else worker_port(each) for each in front_ends]
    started = tercet.Worker(connect, **{"token": TOKEN} | options)

    def run():
        trio.run(started.serve) if loop == "trio" else asyncio.run(started.serve())

    with ThreadPoolExecutor(1) as pool:
        started.start = lambda: pool.submit(run)
        try:
            yield started
        finally:
            started.stop()
            started.stop()


class Probe:
    """A handler that answers with its name. With the parameter `hold` it waits to be let go."""

    def __init__(self, name=""):
        self.name = name
        self.started, self.cancelled, self.open = [], [], set()

    async def __call__(self, request, context):
        name, parameters = request["id"], request["parameters"]
        self.started.append(name)
        try:
            if parameters.get("chatter"):
                yield {}
            while parameters.get("hold") and name not in self.open:
                await (trio.sleep if trio.lowlevel.in_trio_task() else asyncio.sleep)(0.002)
        except (trio.Cancelled, asyncio.CancelledError):
            self.cancelled.append(name)
            raise
        yield {"tensors": {"y": request["tensors"]["x"]}, "parameters": {"by": self.name}}

    def wait_started(self, name):
        wait_for(lambda: name in self.started, f"the start of {name}")

    def wait_cancelled(self, name):
        wait_for(lambda: name in self.cancelled, f"the cancel of {name}")


@contextmanager
def probing(model, *front_ends, name="", config=None, concurrency=1, **options):
    probe = Probe(name)
    with program(*front_ends, **options) as probe.worker:
        probe.worker.register(probe, model=model, config=config, concurrency=concurrency)
        probe.ending = probe.worker.start()
        yield probe


@contextmanager
def serve_remotely(root, *flags):
    """As `serve`, but the repository is a worker's."""
    with front_end(*flags) as server, worker(root, server) as server.worker:
        for folder in filter(Path.is_dir, root.iterdir()):
            wait_for(lambda name=folder.name: is_ready(server, name), folder.name)
        yield server


def remote_twin(module):
    """A module's `server` fixture with its models on a worker, and the tests that use it."""

    @pytest.fixture(scope="module")
    def server(tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, "serve", serve_remotely)
            yield from inspect.unwrap(module.server)(tmp_path_factory)

    tests = {name: test for name, test in vars(module).items() if name.startswith("test_")}
    return {"server": server} | {
        name: test for name, test in tests.items() if "server" in inspect.signature(test).parameters
    }


class Etcd:
    def __init__(self, folder, tls):
        """`tls` is etcd's flags for a second port, `tls_port`, which speaks only TLS."""
        self.tls_port, self._tls = free_port(), tls
        self.port, self._peer_port = free_port(), free_port()
        self.url = f"etcd://127.0.0.1:{self.port}"
        self._folder = folder
        self._process = None

    def start(self):
        client, peer = (f"http://127.0.0.1:{port}" for port in (self.port, self._peer_port))
        flags = {
            "data-dir": self._folder / "data",
            "listen-client-urls": client,
            "advertise-client-urls": client,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
            "heartbeat-interval": 20,
            "election-timeout": 100,
        }
        if self._tls:
            flags |= self._tls
            flags["listen-client-urls"] += f",https://127.0.0.1:{self.tls_port}"
        with (self._folder / "output").open("a") as output:
            command = ["etcd", *(f"--{name}={value}" for name, value in flags.items())]
            self._process = subprocess.Popen(command, stdout=output, stderr=output)
        wait_for(self._answers, "etcd")

    def kill(self, *, lose_data=False):
        self._process.kill()
        self._process.wait()
        if lose_data:
            shutil.rmtree(self._folder / "data")

    def call(self, method, body):
        answer = Client(self.port).send("POST", f"/v3/{method}", body).answer()
        if answer.status != 200:
            raise OSError(answer.body)
        return answer.json

    def put(self, key):
        self.call("kv/put", {"key": base64.b64encode(key.encode()).decode()})

    def watchers(self):
        metrics = Client(self.port).get("/metrics").body.decode()
        return int(re.search(r"^etcd_debugging_mvcc_watcher_total (\d+)", metrics, re.MULTILINE)[1])

    def keys(self):
        listing = self.call("kv/range", {"key": "AA==", "range_end": "AA=="})  # All of them.
        return [base64.b64decode(pair["key"]).decode() for pair in listing.get("kvs", [])]

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "output").read_text()
        with suppress(OSError):
            return self.keys() is not None


@contextmanager
def etcd(tls=None):
    need(shutil.which("etcd"), "needs etcd on the PATH: apt-get install etcd-server")
    with tempfile.TemporaryDirectory() as name:
        server = Etcd(Path(name), tls)
        try:
            server.start()
            yield server
        finally:
            server.kill()


class Network:
    """Passes connections on to a port. It can be cut silently, or slowed, and it listens in."""

    def __init__(self, port):
        self.heard = bytearray()  # Its first megabyte, both ways.
        self.carried = 0
        self.bytes_per_second = None
        self._port = port
        self._is_up = threading.Event()
        self._is_up.set()
        self._sockets = ExitStack()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._threads, self._open = [], []
        self._spawn(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.mend()
        _hang_up(self._listener)
        self._threads[0].join()
        self._listener.close()
        self._sockets.close()

    def cut(self):
        self._is_up.clear()

    def mend(self):
        self._is_up.set()

    def break_all(self):
        """End the connections that it has, as if their far end had died."""
        for sock in self._open:
            _hang_up(sock)

    def _spawn(self, function, *arguments):
        self._threads.append(threading.Thread(target=function, args=arguments, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._sockets.enter_context(self._listener.accept()[0])
                far = self._sockets.enter_context(socket.socket())
                far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
                far.connect(("127.0.0.1", self._port))
                for source, sink in ((near, far), (far, near)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.callback(_hang_up, source)
                    self._open.append(source)
                    self._spawn(self._carry, source, sink)

    def _carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self._is_up.wait()
                self.heard += data[: max(0, (1 << 20) - len(self.heard))]
                self.carried += len(data)
                if rate := self.bytes_per_second:
                    time.sleep(len(data) / rate)
                sink.sendall(data)
        self._is_up.wait()
        _hang_up(sink)


def _hang_up(sock):
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
