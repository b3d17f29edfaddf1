"""Count the server's work for each request, which the machine's load does not change.

python -m tests.benchmarks.counts [--perf-analyzer perf_analyzer] [--functions 20]

The server runs under a tracer that counts Python's instructions, the turns of Trio's loop, and the
system calls on sockets and epolls. The tracer slows it, so a busy server's turns are fuller.
"""

import argparse
import json
import os
import select
import shlex
import signal
import socket
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.benchmarks import loads
from tests.benchmarks.compare import workloads
from tests.benchmarks.harness import running
from tests.support.http import Client
from tests.support.server import wait_for

TURN, SYSTEM_CALL = "EpollIOManager.get_events", "system calls"
SYSTEM_CALLS = ("send", "recv", "recv_into", "poll", "register", "modify", "unregister")


def serve_counted(result):
    """Run `tercet serve`. It counts from SIGUSR1 until SIGUSR2, and then writes the result."""
    from tercet.server.cli.main import main
    from tercet.server.net import pacing

    pacing._SLICE *= 100  # Otherwise the tracer's own time would make connections wait.
    instructions, calls = Counter(), Counter()

    def on_instruction(frame, event, argument):
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        instructions[frame.f_code.co_qualname] += event == "opcode"
        return on_instruction

    def on_call(frame, event, function):
        if event == "call":
            calls[frame.f_code.co_qualname] += 1
        elif event == "c_call" and function.__name__ in SYSTEM_CALLS:
            calls[SYSTEM_CALL] += isinstance(function.__self__, socket.socket | select.epoll)

    def start(number, frame):
        instructions.clear()
        calls.clear()
        sys.settrace(on_instruction)
        sys.setprofile(on_call)

    def stop(number, frame):
        sys.settrace(None)
        sys.setprofile(None)
        result.with_suffix(".new").write_text(json.dumps([instructions, calls]))
        result.with_suffix(".new").rename(result)

    signal.signal(signal.SIGUSR1, start)
    signal.signal(signal.SIGUSR2, stop)
    sys.argv[1:3] = ["serve"]
    main()


def answered(server):
    """The count of requests that clients have had answered, which leaves out ensembles' steps."""
    stats = Client(server.http_port).get("/v2/models/stats").json["model_stats"]
    counts = {each["name"]: each["inference_stats"]["success"]["count"] for each in stats}
    return sum(counts.values()) - 3 * counts["chain"]


def count(server, load, result):
    load(server, 1)
    before = answered(server)
    os.kill(server.pid, signal.SIGUSR1)
    load(server, 4)
    os.kill(server.pid, signal.SIGUSR2)
    wait_for(result.exists, "the counts")
    requests, tables = answered(server) - before, json.loads(result.read_text())
    result.unlink()
    return [Counter({name: n / requests for name, n in table.items()}) for table in tables]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--perf-analyzer", help="the command for it; without one, gRPC is left out")
    parser.add_argument("--functions", type=int, default=0, help="list this many of the costliest")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (root := Path(name, "models")).mkdir()
        loads.write_repository(root)
        result = Path(name, "counts.json")
        command = shlex.join([sys.executable, "-m", __spec__.name, "--serve", str(result)])
        print("| For each request | Instructions | Turns | System calls |\n|---|--:|--:|--:|")
        with running(command, root) as server:
            for work, load in workloads(options.perf_analyzer).items():
                instructions, calls = count(server, load, result)
                total = round(instructions.total(), -2)
                print(f"| {work} | {total:,.0f} | {calls[TURN]:.1f} | {calls[SYSTEM_CALL]:.1f} |")
                for function, number in instructions.most_common(options.functions):
                    print(f"{number:8.0f} {function}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve_counted(Path(sys.argv[2]))
    else:
        main()
