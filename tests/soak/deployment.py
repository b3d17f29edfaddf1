"""A front end and two workers, and the faults that are injected into them.

The first worker and its hosts get no faults, so whatever they leak has the whole run to show.
"""

import signal
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from tests.server.workers.support import ENV, is_ready, running, wait_instances, worker_port
from tests.soak import catalog
from tests.soak.ledger import Wrong
from tests.support import grpc_loads
from tests.support.hosts import hosts_of
from tests.support.server import PATIENCE, serve, wait_for

_WATCHED = (sys.executable, "-P", "-W", "error", str(Path(__file__).with_name("watched.py")))
_FLAGS = (
    "--worker-port=0",
    "--worker-timeout-secs=60",  # A busy machine is not one of the faults.
    "--model-control-mode=explicit",
    "--load-model=*",
    "--cache-config=local,size=262144",
    "--slow-reader-timeout-secs=3",
    f"--http-max-input-size={16 << 20}",
    f"--max-request-bytes={64 << 20}",
)
_SHARED = [name for name in catalog.REMOTE if name != catalog.UNREPLICATED]


@dataclass
class Editions:
    """Of the model `cached`."""

    written: int = 0
    served: int = 0


class Deployment:
    def __init__(self, folder, server, ledger, stack):
        self.server = server
        self.editions = Editions()
        self._folder = folder
        self._ledger = ledger
        self._loads = []
        self.steady = stack.enter_context(self._worker(*(f"--load-model={n}" for n in _SHARED)))
        self._victims = stack.enter_context(ExitStack())
        self._start_victim()
        wait_for(lambda: is_ready(server, "chain"), "the ensemble with a remote step")

    def kill_host(self, random):
        # `deaf` is left out, since its host may be killed for ignoring a cancel.
        local = [name for name in catalog.LOCAL if name != "deaf"]
        name = random.choice([*local, *catalog.REMOTE])
        parent = self.server if name in local else self.victim
        before = _hosts(parent, name)
        with self._ledger.fault("killed host", [name]):
            (host := random.choice(before)).kill()
            wait_for(lambda: not host.is_running(), f"the host of {name} to be reaped")
            wait_for(lambda: len(_hosts(parent, name)) == len(before), f"a new host of {name}")
            self._wait_for_workers()

    def kill_worker(self, random):
        with self._ledger.fault("killed worker", catalog.REMOTE):
            self._replace_victim(signal.SIGKILL, -signal.SIGKILL)

    def stop_worker(self, random):
        with self._ledger.fault("stopped worker", [catalog.UNREPLICATED]):
            self._replace_victim(signal.SIGTERM, 0)

    def reload(self, random):
        name = random.choice([*catalog.LOCAL, "cached"])
        with self._ledger.fault("reload", [name]):
            self._load(name)

    def unload(self, random):
        with self._ledger.fault("unload", ["cached"]):
            self._manage("cached", "unload")
            self._load("cached")

    def overload(self, random):
        """Each load comes once, before any comes again."""
        self._loads = self._loads or random.sample(_LOADS, len(_LOADS))
        with self._ledger.fault("overload", catalog.ALL):
            self._loads.pop()(self.server)
            self.server.wait_live(0, model="swell")
            wait_for(
                lambda: "OK: " in grpc_loads.ask(self.server, "ModelInfer", grpc_loads.swell())
            )

    def _load(self, name):
        old = _hosts(self.server, name)
        self.editions.written += 1
        catalog.write_edition(self._folder / "local", name, self.editions.written)
        self._manage(name, "load")
        if name == "cached":
            self.editions.served = self.editions.written
        wait_for(lambda: not any(host.is_running() for host in old), f"the old {name} to exit")

    def _manage(self, name, verb):
        answer = self.server.http.send("POST", f"/v2/repository/models/{name}/{verb}", {}).answer()
        if answer.status != 200:
            raise Wrong(f"cannot {verb} {name}: {answer.error}")

    def _replace_victim(self, number, status):
        hosts = hosts_of(self.victim.process)
        self.victim.process.send_signal(number)
        if self.victim.process.wait(PATIENCE) != status:
            raise Wrong(f"the worker exited with {self.victim.process.returncode}")
        wait_for(lambda: all(map(_is_dead, hosts)), "a worker's hosts to die with it")
        wait_instances(self.server, catalog.UNREPLICATED, 0)
        self._victims.close()
        self._start_victim()

    def _start_victim(self):
        self.victim = self._victims.enter_context(self._worker())
        self._wait_for_workers()

    def _wait_for_workers(self):
        for name in catalog.REMOTE:
            wait_instances(self.server, name, 1 if name == catalog.UNREPLICATED else 2)

    def _worker(self, *flags):
        root = f"--model-repository={self._folder / 'remote'}"
        return running(*_WATCHED, "worker", root, f"--connect={worker_port(self.server)}", *flags)


# In the order of a run's first faults. Later ones are shuffled.
FAULTS = [
    *("kill_host", "kill_worker", "reload", "unload", "stop_worker", "overload"),
    *("kill_host", "reload", "overload"),
]


def _leave_unread(method, server):
    with grpc_loads.unread_responses(server, method):
        time.sleep(2)


_LOADS = [
    *grpc_loads.COSTLY,
    partial(_leave_unread, "ModelInfer"),
    partial(_leave_unread, "ModelStreamInfer"),
]


def _hosts(parent, model):
    return hosts_of(parent.process, model)


def _is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def deploy(folder, ledger):
    catalog.write_repositories(folder / "local", folder / "remote")
    flags = (*_FLAGS, f"--event-log={folder / 'events.jsonl'}")
    with serve(folder / "local", *flags, command=_WATCHED, env=ENV) as server, ExitStack() as stack:
        yield Deployment(folder, server, ledger, stack)
