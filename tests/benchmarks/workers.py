"""What a remote worker costs, how workers add up, and how soon a cancel reaches one.

python -m tests.benchmarks.workers {cost,scale,cancel}

HTTP load comes from `wrk`.
"""

import argparse
import tempfile
from contextlib import ExitStack, redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import median

from tests.benchmarks.cancel import delay
from tests.benchmarks.loads import binary_script, http_rate, json_script, write_repository
from tests.server.workers.support import front_end, serve_remotely, wait_instances, worker
from tests.support import repos
from tests.support.http import probe_body
from tests.support.server import serve

SLEEPER = "import time\nasync def infer(x):\n    time.sleep(0.02)\n    return x\n"


def rate(server, model, script, connections, seconds):
    path = f"/v2/models/{model}/infer"
    measured = http_rate(server.ports["http"], path, script, connections, seconds)
    server.wait_live(0)
    return measured


def compared(title, pairs):
    ratios = [ours / theirs for ours, theirs in pairs]
    ours, theirs = (median(side) for side in zip(*pairs, strict=True))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return f"{title:32}{ours:10.0f}{theirs:10.0f}{median(ratios):8.2f}  {spread}"


def heading(ours, theirs):
    return f"{'Requests/s, medians':32}{ours:>10}{theirs:>10}{'Ratio':>8}  Range of ratios"


def cost(root, options):
    write_repository(root)
    repos.write_model(root, "brief", repos.X_TO_Y, SLEEPER.replace("0.02", "0.001"))
    cases = {
        "add_sub, 32 connections": ("add_sub", json_script(), 32),
        "add_sub, 1 connection": ("add_sub", json_script(), 1),
        "600 KB identity, 8 connections": ("identity", binary_script(), 8),
        "1 ms model, 8 connections": ("brief", json_script(probe_body()), 8),
    }
    yield heading("Remote", "Local")
    with serve_remotely(root) as remote, serve(root) as local:
        for title, case in cases.items():
            rounds = [
                [rate(server, *case, options.seconds) for server in (remote, local)]
                for _ in range(options.rounds)
            ]
            yield compared(title, rounds)


def scale(root, options):
    repos.write_model(root, "sleeper", repos.X_TO_Y, SLEEPER)
    with ExitStack() as stack:
        servers = {count: stack.enter_context(front_end()) for count in (8, 1)}
        for count, server in servers.items():
            for _ in range(count):
                stack.enter_context(worker(root, server))
            wait_instances(server, "sleeper", count)
        case = ("sleeper", json_script(probe_body()), 32, options.seconds)
        rounds = [[rate(s, *case) for s in servers.values()] for _ in range(options.rounds)]
    yield heading("8 workers", "1 worker")
    yield compared("20 ms model, 32 connections", rounds)


def cancel(root, options):
    repos.write_probe(root, "probe")
    repos.write_probe(root, "native", "native")
    yield f"{'Milliseconds, 100 trials':42}{'Median':>8}{'Worst':>8}"
    with serve_remotely(root) as server:
        for title, model in [("Triton-style, polling every 1 ms", "probe"), ("Native", "native")]:
            times = [delay(server, model, model, f"{model}{n}") for n in range(100)]
            yield f"{title:42}{median(times):8.2f}{max(times):8.2f}"


def main():
    measures = {each.__name__: each for each in (cost, scale, cancel)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):  # Servers' logs.
        lines = list(measures[options.measure](Path(folder), options))
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
