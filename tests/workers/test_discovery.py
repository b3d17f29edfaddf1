"""Two front ends and three workers that find each other in a real etcd, and what goes wrong."""

import itertools
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tercet.server.workers.settings import Address, Cluster
from tests.support import repos
from tests.support.http import probe_body
from tests.support.ports import free_port
from tests.support.server import wait_for
from tests.workers.support import (
    door,
    etcd,
    front_end,
    probing,
    wait_instances,
    worker,
)

MODEL = """
import trio
import tercet
from journal import note

async def infer(x, context: tercet.Context):
    note("start", context.request_ids[0])
    await trio.sleep(0.01)
    return x + 1
"""


class Load:
    """Callers that send one request after another, each with a value of its own."""

    def __init__(self, servers, stack):
        self.answers = {}
        self._numbers = itertools.count()
        self._stopping = threading.Event()
        pool = stack.enter_context(ThreadPoolExecutor(8))
        stack.callback(self._stopping.set)
        self._callers = [pool.submit(self._call, server) for server in servers * 3]

    def _call(self, server):
        while not self._stopping.is_set():
            number = next(self._numbers)
            answer = server.http.infer("model", probe_body(str(number), [number]))
            assert answer.status == 503 or answer.data() == [number + 1]
            self.answers[str(number)] = answer.status

    def go_on(self):
        target = len(self.answers) + 30
        wait_for(lambda: len(self.answers) > target or any(c.done() for c in self._callers))

    def failures(self):
        return [name for name, status in self.answers.copy().items() if status != 200]

    def stop(self):
        self._stopping.set()
        for caller in self._callers:
            caller.result()
        assert len(self.answers) == next(self._numbers)


def test_a_fault_run(tmp_path):
    repos.write_model(root := tmp_path / "models", "model", repos.X_TO_Y, MODEL)
    with ExitStack() as stack:
        store = stack.enter_context(etcd())
        # The cluster's first member is down throughout.
        flag = f"--discovery=etcd://127.0.0.1:{free_port()},127.0.0.1:{store.port}/run"
        flags = (flag, "--worker-timeout-secs=2")
        logs = [tmp_path / f"events{number}" for number in range(2)]
        advertised = [(), ("--worker-advertise=localhost",)]
        servers = [
            stack.enter_context(front_end(*flags, *more, f"--event-log={log}", ready=False))
            for log, more in zip(logs, advertised, strict=True)
        ]

        def add_worker():
            return stack.enter_context(worker(root, flag, journal=servers[0]))

        def wait_workers(count):
            for server in servers:
                wait_instances(server, "model", count)

        stopped, killed, frozen = add_worker(), add_worker(), add_worker()
        for server in servers:
            server.wait_until_ready()
        wait_workers(3)
        places = (door(servers[0]), f"localhost:{servers[1].ports['workers']}")
        listed = [f"/run/front-ends/{place}" for place in places]
        assert store.keys() == listed
        (load := Load(servers, stack)).go_on()

        store.kill(lose_data=True)
        load.go_on()
        add_worker()  # It can find no one yet.
        stopped.process.terminate()
        assert stopped.wait_exit() == 0
        wait_workers(2)
        store.start()
        wait_workers(3)
        assert store.keys() == listed
        load.go_on()
        assert load.failures() == []

        frozen.signal_all(signal.SIGSTOP)
        killed.process.kill()
        wait_workers(1)
        load.go_on()
        frozen.signal_all(signal.SIGCONT)
        wait_workers(2)
        load.go_on()
        load.stop()

        # Each of the two had one slot, whose answer may have been on its way as the next began.
        assert len(load.failures()) <= 4
        starts = Counter(event["id"] for event in servers[0].events("start"))
        assert {name for name, status in load.answers.items() if status == 200} <= starts.keys()
        assert starts.total() - len(starts) <= 4  # Only a start whose report was lost is repeated.
        for server, log in zip(servers, logs, strict=True):
            server.wait_live(0)
            server.stop_and_trace(log)
        assert store.keys() == []


def test_a_worker_watches_for_front_ends_of_its_group(front, hasty, name):
    with etcd() as store:
        store.put("/tercet/front-ends/no address")
        store.put(f"/other/front-ends/{door(hasty)}")
        with probing(name, discovery=store.url):
            wait_for(lambda: store.watchers() == 1)
            store.put(f"/tercet/front-ends/{door(front)}")
            wait_instances(front, name, 1)
            assert name not in hasty.output


@pytest.mark.parametrize(
    ("url", "members", "prefix"),
    [
        ("etcd://a", [("a", 2379)], "/tercet/front-ends/"),
        ("etcd://a:1,[::1]:2/x/y/\r\n", [("a", 1), ("::1", 2)], "/x/y/front-ends/"),
    ],
)
def test_urls(url, members, prefix):
    assert Cluster.parse(url) == (tuple(itertools.starmap(Address, members)), prefix)


@pytest.mark.parametrize("url", ["", "a:1", "http://a:1", "etcd://", "etcd://u:p@a", "etcd://a:0"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(ValueError, match="expected etcd://"):
        Cluster.parse(url)
