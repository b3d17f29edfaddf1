"""Milliseconds from each of tritonclient's ways to cancel until it takes effect.

python -m tests.benchmarks.grpc_cancel

A running model, alone or in an ensemble, polls `is_cancelled()` each millisecond and notes the
time. A queued request never reaches its model, so there the time is until the server's statistics
show it cancelled, which includes asking for them. A timeout counts from the client's deadline.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.grpc import CANCEL_STYLES, address, connect, probe
from tests.support.repos import write_chain, write_probe
from tests.support.server import serve

TIMEOUT = 0.2
POSITIONS = {"alone": "first", "in an ensemble": "chain", "in a queue": "first"}


class Stamped(dict):
    """A request that notes when it is unpacked into the client's call."""

    def __iter__(self):
        return super().__iter__()  # Without this, `**` would not ask for `keys`.

    def keys(self):
        self.sent_at = time.monotonic()
        return super().keys()


def failures(client):
    return client.get_inference_statistics("first").model_stats[0].inference_stats.fail.count


def measure(server, client, pool, style, position, name):
    request, queued = (
        Stamped(probe(POSITIONS[position], name, first="hold")),
        position == "in a queue",
    )
    cancelled_at = noticed = None
    if queued:
        blocker = pool.submit(client.infer, **probe("first", f"{name}b", first="hold"))
        server.wait_event("start", f"{name}b")
    before = failures(client)

    def notice():
        time.sleep(max(0, cancelled_at - time.monotonic()))
        while failures(client) == before:
            pass
        return time.monotonic()

    def ready():
        nonlocal cancelled_at, noticed
        if queued:
            server.wait_live(2)
        else:
            server.wait_event("start", name)
        cancelled_at = request.sent_at + TIMEOUT if style == "time_out" else time.monotonic()
        noticed = pool.submit(notice) if queued else None

    options = {"timeout": TIMEOUT} if style == "time_out" else {}
    with CANCEL_STYLES[style](address(server), request, ready, **options):
        seen_at = noticed.result() if queued else server.wait_event("cancelled", name)["time"]
    if queued:
        server.let_go(f"{name}b")
        blocker.result()
        assert not server.events("start", name)
    server.wait_live(0)
    return 1000 * (seen_at - cancelled_at)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds, names = parser.parse_args().rounds, map(str, itertools.count())
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        root = Path(folder)
        write_probe(root, "first")
        write_probe(root, "second")
        write_chain(root, "chain", "second", "first")
        with serve(root) as server, connect(server) as client:
            print(f"{'style':16} {'position':15} median ms  worst ms")
            for style, position in itertools.product(CANCEL_STYLES, POSITIONS):
                ms = [
                    measure(server, client, pool, style, position, next(names))
                    for _ in range(rounds)
                ]
                print(
                    f"{style:16} {position:15} {statistics.median(ms):9.1f} {max(ms):9.1f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
