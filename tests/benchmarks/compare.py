"""Alternate Tercet with a peer on the same Python models, and print the ratios.

python -m tests.benchmarks.compare --peer tritonserver [--perf-analyzer perf_analyzer]

HTTP load comes from `wrk`. gRPC load and the latency come from `perf_analyzer`.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from tests.benchmarks import loads
from tests.benchmarks.harness import TERCET, pss_mib, running
from tests.support.http import Client

ALONE = ("--model-control-mode=explicit", "--load-model=add_sub")
LOADED = "HTTP x32, requests/s"


def measure(command, root, options, capacity=None):
    """`capacity` is the peer's. The peer goes first, and takes its own."""
    with running(command, root, *ALONE) as server:
        figures = {"Ready, s": server.seconds_to_ready, "Idle PSS, MiB": pss_mib(server.pid)}
    with running(command, root) as server:
        sums = Client(server.http_port).infer("chain", loads.BODY).data("OUTPUT0")
        assert sums == [4 * value for value in loads.VALUES]
        for name, model, script, connections in [
            ("Warm-up", "add_sub", loads.json_script(), 4),
            ("HTTP x1, requests/s", "add_sub", loads.json_script(), 1),
            (LOADED, "add_sub", loads.json_script(), 32),
            ("Ensemble x32, requests/s", "chain", loads.json_script(), 32),
            ("600 KB x8, requests/s", "identity", loads.binary_script(), 8),
        ]:
            path, seconds = f"/v2/models/{model}/infer", 1 if name == "Warm-up" else options.seconds
            figures[name] = loads.http_rate(server.http_port, path, script, connections, seconds)
        if analyzer := options.perf_analyzer:
            for streams in (1, 32):
                rate = loads.grpc_rate(analyzer, server.grpc_port, streams, options.seconds)
                figures[f"gRPC x{streams}, requests/s"] = rate
            half = (capacity or figures[LOADED]) / 2
            figures["p99 at half load, ms"] = loads.tail_latency(
                analyzer, server.http_port, half, options.seconds
            )
    del figures["Warm-up"]
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="a command that takes Triton's flags")
    parser.add_argument("--perf-analyzer", help="the command for it; without one, gRPC is left out")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3)
    options = parser.parse_args()
    if shutil.which("wrk") is None:
        sys.exit("this needs wrk: apt-get install wrk")

    with tempfile.TemporaryDirectory() as name:
        loads.write_repository(root := Path(name))
        rounds = []
        for number in range(options.rounds):
            print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
            theirs = measure(options.peer, root, options)
            rounds.append([measure(TERCET, root, options, theirs[LOADED]), theirs])

    print(f"{'Medians':26}{'Tercet':>10}{'Peer':>10}{'Ratio':>8}  Range of ratios")
    for work in rounds[0][0]:
        ours, theirs = ([figures[side][work] for figures in rounds] for side in (0, 1))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{work:26}{median(ours):10.1f}{median(theirs):10.1f}{median(ratios):8.2f}  {spread}")


if __name__ == "__main__":
    main()
