"""What the processes hold when they are at rest, and whether it grows."""

import json
import re
import signal
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from tests.support.server import wait_for

# How much a gauge may rise: a share of its level, and an amount. Trio keeps idle threads for 10 s,
# and malloc keeps some of what the last large bodies took. A gRPC connection keeps a few tasks for
# its next calls. A host's rings have a fixed size, and fill as they are used, so they are counted.
SLACK = {
    "all MiB": (0.1, 0),
    "server MiB": (0.1, 0),
    "server heap MiB": (0.05, 0),
    "server blocks": (0.05, 0),
    "server tasks": (0, 2),
    "server rings": (0, 0),
    "server threads": (0, 2),
    "server files": (0, 0),
    "worker MiB": (0.1, 0),
    "worker heap MiB": (0.05, 0),
    "worker blocks": (0.05, 0),
    "worker tasks": (0, 0),
    "processes": (0, 0),
    "all files": (0, 0),
}
FEWEST_SAMPLES = 10


def sample(deployment):
    """Wait until nothing is live, and then until the counts stand still."""
    server = deployment.server
    server.wait_live(0)
    wait_for(lambda: server.metric("tercet_sequences_open") == 0, "sequences to end")
    last = {}
    while True:
        with suppress(psutil.Error, FileNotFoundError, ProcessLookupError):  # A process went.
            now = _read(deployment)
            if all(now[name] == last.get(name) for name in SLACK if SLACK[name] == (0, 0)):
                return now
            last = now
        time.sleep(0.1)


def _read(deployment):
    servers = (deployment.server, deployment.steady, deployment.victim)
    server, worker, _ = roots = [psutil.Process(server.process.pid) for server in servers]
    everyone = [*roots, *(child for root in roots for child in root.children(recursive=True))]
    counts = _read_counts("server", deployment.server) | _read_counts("worker", deployment.steady)
    return {
        "all MiB": sum(_mib(process, "smaps_rollup", "Pss_Anon") for process in everyone),
        "server MiB": _mib(server, "status", "RssAnon"),
        "server rings": sum("tercet tensors" in each.path for each in server.memory_maps(False)),
        "server threads": server.num_threads(),
        "server files": server.num_fds(),
        "worker MiB": _mib(worker, "status", "RssAnon"),
        "processes": len(everyone),
        "all files": sum(process.num_fds() for process in everyone),
        **counts,
    }


def _mib(process, file, field):
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{process.pid}/{file}").read_text())
    return int(found[1]) / 1024 if found else 0


def _read_counts(title, server):
    (file := server.folder / "counts").unlink(missing_ok=True)
    server.process.send_signal(signal.SIGUSR1)
    wait_for(file.exists, f"the {title}'s counts")
    return {f"{title} {name}": count for name, count in json.loads(file.read_text()).items()}


def trends(samples):
    """For each gauge: its medians in the second and in the last fifth, and whether it is flat."""
    fifth = len(samples) // 5
    for name, (share, amount) in SLACK.items():
        early = median(each[name] for each in samples[fifth : 2 * fifth])
        late = median(each[name] for each in samples[-fifth:])
        yield name, early, late, late <= early * (1 + share) + amount
