"""Two front ends and three workers that find each other in a real etcd, and what goes wrong."""

import base64
import itertools
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager

import pytest
import trio
import trustme

from tercet.server.net.addresses import Address
from tercet.server.net.etcd_url import Cluster
from tercet.server.workers.protocol import discovery
from tests.server.workers.support import (
    etcd,
    front_end,
    probing,
    wait_instances,
    worker,
    worker_port,
)
from tests.support import repos
from tests.support.http import probe_body
from tests.support.ports import free_port
from tests.support.server import wait_for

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
        addresses = (worker_port(servers[0]), f"localhost:{servers[1].ports['workers']}")
        listed = [f"/run/front-ends/{address}" for address in addresses]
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
        store.put(f"/other/front-ends/{worker_port(hasty)}")
        with probing(name, discovery=store.url):
            wait_for(lambda: store.watchers() == 1)
            store.put(f"/tercet/front-ends/{worker_port(front)}")
            wait_instances(front, name, 1)
            assert name not in hasty.output


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """An authority and what it has signed, and the same from a stranger."""
    folder = tmp_path_factory.mktemp("tls+files")
    for prefix in ("", "strange_"):
        (authority := trustme.CA()).cert_pem.write_to_path(folder / f"{prefix}ca")
        for name, identity in (("server", "127.0.0.1"), ("client", "client.invalid")):
            issued = authority.issue_cert(identity)
            issued.cert_chain_pems[0].write_to_path(folder / f"{prefix}{name}")
            issued.private_key_pem.write_to_path(folder / f"{prefix}{name}_key")
    return folder


@pytest.fixture(scope="module")
def store(pem):
    files = {"cert-file": "server", "key-file": "server_key", "trusted-ca-file": "ca"}
    tls = {flag: pem / name for flag, name in files.items()} | {"client-cert-auth": "true"}
    with etcd(tls) as store:
        yield store


def secure_url(store, pem, group, host="127.0.0.1", **changes):
    files = {"cacert": "ca", "cert": "client", "key": "client_key"} | changes
    query = "&".join(f"{name}={pem / file}" for name, file in files.items() if file)
    return f"etcds://{host}:{store.tls_port}/{group}?{query}"


def encoded(key):
    return {"key": base64.b64encode(key.encode()).decode()}


def lease_of(store, key):
    [pair] = store.call("kv/range", encoded(key)).get("kvs", [{}])
    return pair.get("lease")


async def until(condition):
    await trio.to_thread.run_sync(wait_for, condition)


@asynccontextmanager
async def in_background(*call):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(*call)
        yield
        nursery.cancel_scope.cancel()


@pytest.fixture
def brisk(monkeypatch):
    monkeypatch.setattr(discovery, "_RENEWAL", 0.02)
    monkeypatch.setattr(discovery, "_RETRY", 0.02)
    monkeypatch.setattr(discovery, "_WATCH_RENEWAL", 3600)  # Its renewal would hide a stuck watch.


LOSSES = {
    "deleted": lambda store, key: store.call("kv/deleterange", encoded(key)),
    "overwritten": lambda store, key: store.put(key),
    "revoked": lambda store, key: store.call("lease/revoke", {"ID": lease_of(store, key)}),
    "emptied": lambda store, key: (store.kill(lose_data=True), store.start()),
}


@pytest.mark.parametrize("loss", LOSSES)
async def test_a_front_end_that_loses_its_key_lists_itself_again(store, brisk, loss):
    cluster, key = Cluster.parse(f"{store.url}/{loss}"), f"/{loss}/front-ends/127.0.0.1:1"
    async with in_background(discovery.advertise, cluster, None, 1):
        await until(lambda: lease_of(store, key))
        LOSSES[loss](store, key)
        await until(lambda: lease_of(store, key))
    assert key not in store.keys()  # noqa: SIM118


async def test_an_address_stays_listed_when_one_of_its_two_front_ends_stops(store, brisk):
    cluster, key = Cluster.parse(f"{store.url}/twins"), "/twins/front-ends/127.0.0.1:1"
    async with in_background(discovery.advertise, cluster, None, 1):
        await until(lambda: lease_of(store, key))
        first = lease_of(store, key)
        async with in_background(discovery.advertise, cluster, None, 1):
            await until(lambda: lease_of(store, key) != first)
        await until(lambda: lease_of(store, key) == first)


async def test_a_watch_whose_start_is_compacted_away_lists_again(store, brisk):
    seen = []

    def on_change(addresses):
        if not seen:  # This is between the listing and the watch.
            for port in (1, 2, 3):
                answer = store.call("kv/put", encoded(f"/compact/front-ends/127.0.0.1:{port}"))
            store.call("kv/compaction", {"revision": answer["header"]["revision"]})
        seen.append({address.port for address in addresses})

    async with in_background(discovery.follow, Cluster.parse(f"{store.url}/compact"), on_change):
        await until(lambda: seen and seen[-1])
    assert (seen[0], seen[-1]) == (set(), {1, 2, 3})


def test_a_front_end_and_a_worker_meet_through_tls(store, pem, name):
    url = secure_url(store, pem, "secure")
    with front_end(f"--discovery={url}") as server, probing(name, discovery=url):
        wait_instances(server, name, 1)
        assert lease_of(store, f"/secure/front-ends/{worker_port(server)}")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"cacert": "strange_ca"}, "certificate verify failed"),
        ({"cacert": None}, "certificate verify failed"),
        ({"host": "localhost"}, "Hostname mismatch"),
        ({"cert": None, "key": None}, "refuses the client certificate"),
        ({"cert": "strange_client", "key": "strange_client_key"}, "refuses the client certificate"),
    ],
)
async def test_nothing_is_listed_without_trust(store, pem, brisk, caplog, changes, reason):
    cluster = Cluster.parse(secure_url(store, pem, "untrusted", **changes))
    async with in_background(discovery.advertise, cluster, "127.0.0.1", 1):
        await until(lambda: "links stay up" in caplog.text)
        assert reason in caplog.text
        assert lease_of(store, "/untrusted/front-ends/127.0.0.1:1") is None


async def test_a_renewed_certificate_is_used_without_a_restart(store, pem, brisk, caplog):
    def write(name):
        (pem / "renewed").write_text((pem / name).read_text() + (pem / f"{name}_key").read_text())

    write("strange_client")
    cluster = Cluster.parse(secure_url(store, pem, "renewed", cert="renewed", key=None))
    async with in_background(discovery.advertise, cluster, None, 1):
        await until(lambda: "links stay up" in caplog.text)
        write("client")
        await until(lambda: lease_of(store, "/renewed/front-ends/127.0.0.1:1"))


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("cacert={}/absent", "absent as a PEM certificate: .*No such file"),
        ("cacert={}/client_key", "client_key as a PEM certificate"),
        ("cert={}/client", "client with the key in it"),
        ("cert={0}/client&key={0}/server_key", "client with the key .*server_key"),
        ("key={}/client_key", "needs cert=FILE"),
        ("ca={}/ca", "expected cacert=, cert= and key=FILE"),
        ("cacert=", "expected cacert="),
    ],
)
def test_a_bad_tls_file_is_named_at_the_start(pem, query, message):
    with pytest.raises(ValueError, match=message):
        Cluster.parse(f"etcds://a?{query.format(pem)}")


@pytest.mark.parametrize(
    ("url", "members", "prefix"),
    [
        ("etcd://a", [("a", 2379)], "/tercet/front-ends/"),
        ("etcd://a:1,[::1]:2/x/y/\r\n", [("a", 1), ("::1", 2)], "/x/y/front-ends/"),
    ],
)
def test_urls(url, members, prefix):
    assert Cluster.parse(url) == Cluster(tuple(itertools.starmap(Address, members)), prefix)


@pytest.mark.parametrize(
    "url", ["", "a:1", "http://a:1", "etcd://", "etcd://u:p@a", "etcd://a:0", "etcd://a?cacert=ca"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(ValueError, match="expected etcd://"):
        Cluster.parse(url)
