"""A server's CPU time and memory, by which tests judge it in place of the clock."""

import re
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from tests.support.server import wait_for

MIB = 1 << 20


def cpu(server):
    """The seconds that its own process has run, in all threads."""
    return time.clock_gettime(~server.process.pid << 3 | 2)  # See clock_getcpuclockid(3).


def wait_until_quiet(server, period=0.2):
    def is_quiet():
        before = cpu(server)
        time.sleep(period)
        return cpu(server) - before < 0.002

    wait_for(is_quiet, "the server to stop computing")


def resident(server, name="VmRSS"):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{name}:\s*(\d+)", status)[1]) >> 10


@contextmanager
def growth(server):
    """Afterwards, `.mib` is how far its resident memory rose above what it was at the first use."""
    at_first = vars(server).setdefault("resident_at_first", resident(server))
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # This resets the peak.
    before = resident(server)
    yield (result := SimpleNamespace())
    result.mib = resident(server, "VmHWM") - at_first
    result.more = result.mib - (before - at_first)
    print(f"grew by {result.mib} MiB, of which {before - at_first} were left from before")


@contextmanager
def probing(server, path="/v2/health/live"):
    """Afterwards, `.longest` is the most of the server's CPU time that a probe waited for."""
    waits, done = [], threading.Event()

    def probe():
        while not (waits and done.wait(0.002)):
            before = cpu(server)
            status = server.http.get(path).status
            waits.append((cpu(server) - before, status))

    (thread := threading.Thread(target=probe)).start()
    try:
        yield (result := SimpleNamespace())
    finally:
        done.set()
        thread.join()
    assert {status for _, status in waits} == {200}
    result.longest = max(waits)[0]
    print(f"a probe waited for at most {1000 * result.longest:.0f} ms of CPU")
