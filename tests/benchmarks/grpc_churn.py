"""One gRPC connection carries many calls, a third of them cancelled: is memory flat?

python -m tests.benchmarks.grpc_churn
"""

import argparse
import asyncio
import math
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from tritonclient.grpc.aio import InferenceServerClient

from tests.benchmarks.harness import pss_mib
from tests.support.grpc import address, probe
from tests.support.repos import X_TO_Y, write_model
from tests.support.server import serve

ECHO = "async def infer(x):\n    return x\n"
# It never answers, so every cancel finds its call unfinished, either running or queued.
STUCK = "import trio\n\nasync def infer(x):\n    await trio.sleep_forever()\n"


async def churn(server, calls, concurrency):
    pid, port, peers = server.process.pid, server.ports["grpc"], set()
    rounds = math.ceil(calls / 3)
    numbers, outcomes, start = iter(range(1, rounds + 1)), Counter(), time.monotonic()
    echo, stuck = probe("echo"), probe("stuck")

    def report(number):
        process = psutil.Process(pid)
        peers.update(c.raddr for c in process.net_connections() if c.laddr.port == port and c.raddr)
        rss, seconds = process.memory_info().rss / 2**20, time.monotonic() - start
        print(f"{number:8} {seconds:8.1f} {rss:15.1f} {pss_mib(pid):13.1f}", flush=True)

    async def work(client):
        for number in numbers:
            doomed = asyncio.create_task(client.infer(**stuck))
            await client.infer(**echo)
            await client.infer(**echo)
            outcomes.update(answered=2, cancelled=int(doomed.cancel()))
            if number % max(1, rounds // 10) == 0:
                report(3 * number)

    print("   calls  seconds  server RSS MiB  tree PSS MiB")
    async with InferenceServerClient(address(server)) as client:
        await asyncio.gather(*(work(client) for _ in range(concurrency)))
        await asyncio.to_thread(server.wait_live, 0)
    print(f"the client, on {len(peers)} connection: {dict(outcomes)}")
    causes = ("done", "client_left", "error")
    counts = {c: int(server.metric("tercet_request_outcomes_total", cause=c)) for c in causes}
    print(f"the server, with none left live: {counts}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--concurrency", type=int, default=32)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name, code in (("echo", ECHO), ("stuck", STUCK)):
            write_model(Path(folder), name, X_TO_Y, code)
        with serve(Path(folder)) as server:
            asyncio.run(churn(server, options.calls, options.concurrency))


if __name__ == "__main__":
    main()
