"""A forked host behaves as a fresh process does."""

import json
import os
import signal

import psutil
import pytest

import tercet
from tests.support.hosts import hosts_of
from tests.support.http import probe_body
from tests.support.repos import X_TO_Y, write_model
from tests.support.server import serve, wait_for

MODEL = """
import json, os, random, signal, sys
from pathlib import Path
import numpy as np
from outcome import OWN

def threads():
    np.ones((256, 256)) @ np.ones((256, 256))
    return len(os.listdir("/proc/self/task"))

def kinds():
    links = [link for link in Path("/proc/self/fd").iterdir() if link.is_symlink()]
    return sorted(str(link.readlink()).partition(":")[0] for link in links)

Path(os.environ["FACTS"], f"{os.getpid()}.json").write_text(json.dumps({
    "model": Path(__file__).parents[1].name,
    "random": [random.random(), np.random.random()],
    "cwd": os.getcwd(),
    "argv": sys.argv[1:],
    "mark": os.environ.get("MARK"),
    "threads": threads(),
    "sockets": kinds().count("socket"),
    "leads": os.getsid(0) == os.getpgid(0) == os.getpid(),
    "signals": [signal.set_wakeup_fd(-1), signal.getsignal(signal.SIGCHLD)],
}))

class TritonPythonModel:
    def execute(self, requests):
        os._exit(7)
"""


def write(root, name, count=1):
    folder = write_model(root, name, X_TO_Y + f"instance_group {{ count: {count} }}", MODEL)
    (folder / "outcome.py").write_text("OWN = True")  # Trio imports a package of this name.


def facts(folder):
    return {int(file.stem): json.loads(file.read_text()) for file in folder.glob("*.json")}


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def server(tmp_path):
    write(tmp_path / "models", "many", 3)
    with serve(tmp_path / "models", env={"FACTS": str(tmp_path)}) as server:
        yield server


def test_each_host_is_a_process_of_its_own(server, tmp_path):
    hosts, seen = hosts_of(server.process), facts(tmp_path)
    assert sorted(" ".join(host.cmdline()) for host in hosts) == [
        f"tercet host many_0_{number}" for number in range(3)
    ]
    assert len({number for host in seen.values() for number in host.pop("random")}) == 6
    first, *others = seen.values()
    assert others == [first, first]  # A later host holds no sockets of the earlier ones.
    assert (first["cwd"], first["argv"]) == (str(server.folder), [])
    assert (first["leads"], first["signals"]) == (True, [-1, signal.SIG_DFL])

    hosts[0].kill()
    wait_for(lambda: "died of signal 9" in server.output)
    assert server.http.infer("many", probe_body()).status != 200
    wait_for(lambda: "exited with status 7" in server.output)


def test_the_model_does_not_preempt_the_server_but_its_reader_of_cancels_does(server):
    for host in hosts_of(server.process):
        policies = {thread.id: os.sched_getscheduler(thread.id) for thread in host.threads()}
        assert policies[host.pid] == os.SCHED_BATCH
        assert os.SCHED_OTHER in policies.values()


def test_hosts_outlive_the_fork_server_but_not_the_server(server):
    victim, *others = hosts_of(server.process)
    (first := victim.parent()).kill()
    wait_for(lambda: has_ended(first))
    victim.kill()
    [new] = wait_for(lambda: hosts_of(server.process))
    assert server.output.count("replacing instance") == 1
    assert "its process ended" in server.output
    assert not any(map(has_ended, others))
    second = new.parent()
    server.process.kill()
    wait_for(lambda: all(map(has_ended, [*others, new, second])))


async def test_a_host_has_the_variables_and_folder_of_its_own_load(tmp_path, monkeypatch):
    for name in ("a", "b", "c"):
        write(tmp_path / name, name)
    monkeypatch.setenv("FACTS", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    before = psutil.Process().children()
    async with tercet.open_engine(tmp_path / "a"):
        monkeypatch.chdir("b")
        async with tercet.open_engine(tmp_path / "b"):
            monkeypatch.setenv("MARK", "new")
            monkeypatch.setenv("OMP_NUM_THREADS", "2")
            async with tercet.open_engine(tmp_path / "c"):
                pass
    assert set(psutil.Process().children()) <= set(before)
    a, b, c = sorted(facts(tmp_path).values(), key=lambda host: host["model"])
    assert (a["cwd"], b["cwd"]) == (str(tmp_path), str(tmp_path / "b"))
    assert (b["mark"], c["mark"]) == (None, "new")
    assert c["threads"] - b["threads"] == min(2, len(os.sched_getaffinity(0))) - 1  # OpenBLAS's.
