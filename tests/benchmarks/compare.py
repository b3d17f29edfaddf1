"""Alternate Tercet with a peer on the same Python model, and print the ratios.

python -m tests.benchmarks.compare --peer tritonserver [--perf-analyzer perf_analyzer]

HTTP load comes from `wrk`, and gRPC load from `perf_analyzer`.
"""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from tercet.model_repo.repository import EXAMPLES
from tests.benchmarks.harness import TERCET, pss_mib, running
from tests.support.http import Client, given
from tests.support.repos import tensor, write_model

VALUES = list(range(16))
BODY = {"inputs": [given(name, VALUES, "INT32") for name in ("INPUT0", "INPUT1")]}


def write_repository(root):
    config = 'backend: "python"\n'
    for kind, name in [
        (kind, f"{kind.upper()}{n}") for kind in ("input", "output") for n in (0, 1)
    ]:
        config += tensor(kind, name, "INT32", "16")
    write_model(root, "add_sub", config, (EXAMPLES / "add_sub/1/model.py").read_text())


def http_rate(server, script, connections, seconds):
    url = f"http://127.0.0.1:{server.http_port}/v2/models/add_sub/infer"
    report = output_of(["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "-s", script, url])
    if "Non-2xx" in report or "Socket errors" in report:
        sys.exit(f"some requests failed:\n{report}")
    return float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1])


def grpc_rate(server, command, streams, seconds):
    flags = f"-m add_sub -i grpc -u 127.0.0.1:{server.grpc_port} --concurrency-range {streams}"
    flags += f" --measurement-interval {seconds * 1000 // 3} --stability-percentage 999"
    report = output_of([*shlex.split(command), *flags.split()])
    return float(re.findall(r"throughput: ([\d.]+)", report)[-1])


def output_of(command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout


def measure(command, folder, options):
    with running(command, folder / "models") as server:
        figures = {"Ready, s": server.seconds_to_ready, "Idle PSS, MiB": pss_mib(server.pid)}
        sums = Client(server.http_port).infer("add_sub", BODY).data("OUTPUT0")
        assert sums == [2 * value for value in VALUES]
        script = folder / "request.lua"
        http_rate(server, script, 4, 1)
        for count in (1, 32):
            figures[f"HTTP x{count}, requests/s"] = http_rate(
                server, script, count, options.seconds
            )
        for count in (1, 32) if options.perf_analyzer else ():
            rate = grpc_rate(server, options.perf_analyzer, count, options.seconds)
            figures[f"gRPC x{count}, requests/s"] = rate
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
        folder = Path(name)
        write_repository(folder / "models")
        (folder / "request.lua").write_text(f"wrk.method = 'POST'\nwrk.body = '{json.dumps(BODY)}'")
        rounds = []
        for number in range(options.rounds):
            print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
            rounds.append([measure(command, folder, options) for command in (TERCET, options.peer)])

    print(f"{'Medians':24}{'Tercet':>10}{'Peer':>10}{'Ratio':>8}  Range of ratios")
    for work in rounds[0][0]:
        ours, theirs = ([figures[side][work] for figures in rounds] for side in (0, 1))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{work:24}{median(ours):10.1f}{median(theirs):10.1f}{median(ratios):8.2f}  {spread}")


if __name__ == "__main__":
    main()
