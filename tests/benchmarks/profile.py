"""Where a request's CPU time goes, beside a peer's.

python -m tests.benchmarks.profile --peer tritonserver --perf-analyzer perf_analyzer

It needs `wrk` and `py-spy`. The shares are of the samples in which the front end held the GIL, by
the innermost frame, so they leave out system calls.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

import psutil

from tests.benchmarks import loads
from tests.benchmarks.harness import TERCET, running
from tests.support.http import Client

WORKS = {
    "HTTP x1": ("add_sub", 1),
    "HTTP x32": ("add_sub", 32),
    "gRPC x1": ("add_sub", 1),
    "gRPC x32": ("add_sub", 32),
    "Ensemble x32": ("chain", 32),
}
LAYERS = {
    "Trio": r"\((trio|outcome|sniffio)/",
    "protocol": r"\((tercet/server|hpack)/",
    "scheduler": r"\(tercet/scheduler/",
    "link": r"\(tercet/model_repo/",
}


def apply_load(server, work, options):
    """Return how many requests were answered."""
    model, callers = WORKS[work]

    def answered():
        [stats] = Client(server.http_port).get(f"/v2/models/{model}/stats").json["model_stats"]
        return stats["inference_count"]

    before, path = answered(), f"/v2/models/{model}/infer"
    if work.startswith("gRPC"):
        loads.grpc_rate(options.perf_analyzer, server.grpc_port, callers, options.seconds)
    else:
        loads.http_rate(server.http_port, path, loads.json_script(), callers, options.seconds)
    return answered() - before


def microseconds(server, work, options):
    """For each request: the front end's, and its hosts'."""
    front = psutil.Process(server.pid)
    groups = [[front], front.children(recursive=True)]

    def used():
        return [sum(sum(process.cpu_times()[:2]) for process in group) for group in groups]

    before, count, after = used(), apply_load(server, work, options), used()
    return [1e6 * (end - start) / count for start, end in zip(before, after, strict=True)]


def shares(server, work, options):
    with tempfile.NamedTemporaryFile("r") as stacks:
        flags = f"--gil --nonblocking -r 500 -f raw -d {options.seconds} -p {server.pid}"
        command = ["py-spy", "record", *flags.split(), "-o", stacks.name]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL):
            apply_load(server, work, options)
        samples = Counter()
        for line in stacks:
            stack, count = line.rsplit(" ", 1)
            frames = reversed(stack.split(";"))
            layers = (name for f in frames for name in LAYERS if re.search(LAYERS[name], f))
            samples[next(layers, None)] += int(count)
    total = sum(samples[name] for name in LAYERS)
    return ", ".join(f"{name} {samples[name] / total:.0%}" for name in LAYERS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="a command that takes Triton's flags")
    parser.add_argument("--perf-analyzer", required=True, help="the command for it")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        loads.write_repository(root := Path(name))
        with running(TERCET, root) as ours, running(options.peer, root) as theirs:
            print("Microseconds a request: our front end and hosts, then the peer's")
            for work in WORKS:
                rounds = [
                    microseconds(ours, work, options) + microseconds(theirs, work, options)
                    for _ in range(options.rounds)
                ]
                figures = "".join(f"{median(column):6.0f}" for column in zip(*rounds, strict=True))
                print(f"{work:14}{figures}  {shares(ours, work, options)}", flush=True)


if __name__ == "__main__":
    main()
