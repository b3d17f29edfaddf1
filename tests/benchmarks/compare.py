"""Alternate Tercet with Triton on the same Python models, and print tables of the ratios.

python -m tests.benchmarks.compare --peer tritonserver [--perf-analyzer perf_analyzer]
    [--mosec VIRTUALENV] [--mlserver VIRTUALENV] [--litserve VIRTUALENV]

HTTP load comes from `wrk`. gRPC load and the latency come from `perf_analyzer`.
"""

import argparse
import shutil
import ssl
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

import trustme

from tests.benchmarks import loads
from tests.benchmarks.harness import TERCET, pss_mib, running
from tests.benchmarks.peers import PEERS
from tests.support.http import Client

ALONE = ("--model-control-mode=explicit", "--load-model=add_sub")
INFER = "/v2/models/add_sub/infer"
SINGLE, LOADED = "Small JSON tensor, HTTP, 1 connection", "The same, 32 connections"
TAIL = "99th percentile at half of Triton's capacity, ms"
READY, MEMORY = "Seconds until ready", "Idle memory with one model (PSS), MiB"
GENERATE, TLS = "`/generate`", "`/infer` over TLS"
SMALL, BATCH, LARGE = (
    loads.json_script(),
    loads.json_script(loads.BATCH_BODY),
    loads.binary_script(),
)


def http(path, script, connections, scheme="http"):
    def rate(server, seconds):
        return loads.http_rate(server.http_port, path, script, connections, seconds, scheme)

    return rate


def grpc(analyzer, streams, *, deadline=False):
    def rate(server, seconds):
        return loads.grpc_rate(analyzer, server.grpc_port, streams, seconds, deadline=deadline)

    return rate if analyzer else None


def workloads(analyzer):
    every = {
        SINGLE: http(INFER, SMALL, 1),
        LOADED: http(INFER, SMALL, 32),
        "The same, with dynamic batching": http("/v2/models/batched/infer", BATCH, 32),
        "gRPC, 1 stream": grpc(analyzer, 1),
        "gRPC, 32 streams": grpc(analyzer, 32),
        "The same, each call with a deadline": grpc(analyzer, 32, deadline=True),
        "Ensemble of three steps, 32 connections": http("/v2/models/chain/infer", SMALL, 32),
        "600 KB binary tensor, 8 connections": http("/v2/models/identity/infer", LARGE, 8),
    }
    return {work: rate for work, rate in every.items() if rate is not None}


def running_with_tls(root, folder):
    authority, context, pem = trustme.CA(), ssl.create_default_context(), folder / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(context)
    return running(TERCET, root, *ALONE, f"--tls-cert={pem}", f"--tls-key={pem}", tls=context)


def measure_loads(options, root, folder):
    """Return each round's figure, by server and by workload."""
    figures = defaultdict(lambda: defaultdict(list))
    works, seconds = workloads(options.perf_analyzer), options.seconds
    generate = http("/v2/models/add_sub/generate", loads.json_script(loads.FLAT_BODY), 32)
    with (
        running(options.peer, root) as triton,
        running(TERCET, root) as tercet,
        running_with_tls(root, folder) as secure,
    ):
        servers = {"Triton": triton, "Tercet": tercet}
        for server in servers.values():
            sums = Client(server.http_port).infer("chain", loads.BODY).data("OUTPUT0")
            assert sums == [4 * value for value in loads.VALUES]
            works[LOADED](server, 1)
        for number in range(options.rounds):
            print(f"loads: round {number + 1} of {options.rounds}", file=sys.stderr)
            for work, rate in works.items():
                for name, server in servers.items():
                    figures[name][work].append(rate(server, seconds))
                if work == LOADED:
                    figures["Tercet"][GENERATE].append(generate(tercet, seconds))
                    figures["Tercet"][TLS].append(http(INFER, SMALL, 32, "https")(secure, seconds))
            for name, server in servers.items() if options.perf_analyzer else ():
                half = figures["Triton"][LOADED][-1] / 2
                tail = loads.tail_latency(options.perf_analyzer, server.http_port, half, seconds)
                figures[name][TAIL].append(tail)
    return figures


def measure_alone(options, root, folder):
    """Start each server afresh and by itself, since servers share their libraries' memory."""
    figures = defaultdict(lambda: defaultdict(list))
    peers = {}
    for name, (start, path) in PEERS.items():
        if (environment := getattr(options, name.lower())) is not None:
            (folder / name).mkdir()
            peers[name] = partial(start, folder / name, environment), path
    starts = {
        "Triton": (partial(running, options.peer, root, *ALONE, stop_timeout=0.5), None),
        "Tercet": (partial(running, TERCET, root, *ALONE), INFER if peers else None),
    }
    for number in range(options.rounds):
        print(f"starts: round {number + 1} of {options.rounds}", file=sys.stderr)
        for name, (start, path) in (starts | peers).items():
            with start() as server:
                figures[name][READY].append(server.seconds_to_ready)
                figures[name][MEMORY].append(pss_mib(server.pid))
                for work, connections in ((SINGLE, 1), (LOADED, 32)) if path else ():
                    rate = http(path, SMALL, connections)(server, options.seconds)
                    figures[name][work].append(rate)
    return figures


def print_table(title, ours, theirs, rows):
    """Each row has its name, and the figures of each round for both sides."""
    print(f"| {title} | {ours} | {theirs} | Ratio | Range of the ratio |\n|---|--:|--:|--:|--:|")
    for name, *sides in rows:
        ratios = [a / b for a, b in zip(*sides, strict=True)]
        cells = [f"{x:,.0f}" if x >= 20 else f"{x:.1f}" for x in map(median, sides)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print("|", " | ".join([name, *cells, f"{median(ratios):.2f}", spread]), "|")
    print()


def report(loaded, alone):
    fresh = alone.pop("Tercet")
    ours, triton = fresh | loaded["Tercet"], alone.pop("Triton") | loaded["Triton"]
    costs = [work for work in (TAIL, READY, MEMORY) if work in triton]
    rates = [work for work in triton if work not in costs]
    for title, works in ("Requests a second", rates), ("Lower is better", costs):
        print_table(title, "Tercet", "Triton", [(w, ours[w], triton[w]) for w in works])
    rows = [(work, ours[work], ours[LOADED]) for work in (GENERATE, TLS)]
    print_table("Requests a second, 32 connections", "Tercet", "Clear-text `/infer`", rows)
    for name, theirs in alone.items():
        rows = [(work, fresh[work], theirs[work]) for work in (SINGLE, LOADED, READY, MEMORY)]
        print_table(f"Beside {name}", "Tercet", name, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="the command that runs Triton")
    parser.add_argument("--perf-analyzer", help="the command for it; without one, gRPC is left out")
    for name in PEERS:
        parser.add_argument(f"--{name.lower()}", type=Path, help=f"a virtualenv that has {name}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2)
    options = parser.parse_args()
    if shutil.which("wrk") is None:
        sys.exit("this needs wrk: apt-get install wrk")
    with tempfile.TemporaryDirectory() as name:
        (root := (folder := Path(name)) / "models").mkdir()
        loads.write_repository(root)
        report(measure_loads(options, root, folder), measure_alone(options, root, folder))


if __name__ == "__main__":
    main()
