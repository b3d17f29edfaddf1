"""Goodput of a 20 ms model under more load than it can serve, from callers who wait 200 ms.

python -m tests.benchmarks.overload [--peer tritonserver] [--plot docs/overload.svg]

Arrivals are Poisson, each on a connection of its own, which closes when its caller gives up.
Capacity is what the same server does for four patient callers.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import trio

from tests.benchmarks.harness import TERCET, running
from tests.support.http import probe_body
from tests.support.repos import X_TO_Y, write_model

PATIENCE = 0.2
CODE = """
    import time
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            time.sleep(0.02)
            y = pb_utils.Tensor("y", requests[0].inputs()[0].as_numpy())
            return [pb_utils.InferenceResponse([y])]
"""
SIZE = "dynamic_batching { default_queue_policy { max_queue_size: 4 } }"
TIMEOUT = "dynamic_batching { default_queue_policy { default_timeout_microseconds: 50000 } }"
# The config's addition, the server's flags, and the requests' parameters.
OURS = {
    "Tercet, deadline_ms": ("", [], {"deadline_ms": PATIENCE * 1000}),
    "Tercet, --queue-order=adaptive": ("", ["--queue-order=adaptive"], {}),
    "Tercet, max_queue_size 4": (SIZE, [], {}),
    "Tercet, 50 ms queue timeout": (TIMEOUT, [], {}),
    "Tercet, default": ("", [], {}),
}
THEIRS = {"Triton, 50 ms queue timeout": (TIMEOUT, [], {}), "Triton, default": ("", [], {})}


async def call(port, parameters):
    body = json.dumps(probe_body(shape=[1, 1], **parameters)).encode()
    head = b"POST /v2/models/m/infer HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
    with trio.socket.socket() as sock:
        await sock.connect(("127.0.0.1", port))
        await sock.send(head + body)
        return (await sock.recv(4096)).startswith(b"HTTP/1.1 200")


async def capacity(port, seconds=2):
    answered = []

    async def keep_calling():
        while True:
            if await call(port, {}):
                answered.append(trio.current_time())

    with trio.move_on_after(seconds):
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(keep_calling)
    return (len(answered) - 1) / (answered[-1] - answered[0])


async def goodput(port, parameters, rate, seconds):
    """Timely answers a second, from the first arrival to the last one's deadline."""
    draw, answers = random.Random(0), []

    async def impatient_call():
        with trio.move_on_after(PATIENCE):
            answers.append(await call(port, parameters))

    start = arrival = trio.current_time()
    async with trio.open_nursery() as nursery:
        while (arrival := arrival + draw.expovariate(rate)) < start + seconds:
            await trio.sleep_until(arrival)
            nursery.start_soon(impatient_call)
    return sum(answers) / (seconds + PATIENCE)


def measure(command, config, flags, parameters, loads, seconds):
    with tempfile.TemporaryDirectory() as folder:
        write_model(
            Path(folder), "m", f'backend: "python" max_batch_size: 1\n{X_TO_Y}{config}', CODE
        )
        most = None
        for (
            load
        ) in loads:  # A new server each time, since a peer may still be working off the last.
            with running(command, folder, *flags, stop_timeout=0) as server:
                most = most or trio.run(capacity, server.http_port)
                time.sleep(0.2)  # For what that left in the queue.
                yield (
                    100
                    * trio.run(goodput, server.http_port, parameters, load * most, seconds)
                    / most
                )


def plot(loads, curves, path):
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axis = pyplot.subplots(figsize=(9, 3.6), layout="constrained")
    for title, shares in curves.items():
        axis.plot(loads, shares, "o--" if title in THEIRS else "o-", label=title, markersize=3)
    axis.set(xscale="log", xlabel="Load offered, as a multiple of capacity", ylim=(0, 102))
    axis.set_ylabel("Answered in time, % of capacity")
    axis.set_xticks(loads, [f"{load:g}" for load in loads])
    axis.minorticks_off()
    figure.legend(loc="outside right center")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="a command that takes Triton's flags")
    parser.add_argument("--loads", type=float, nargs="+", default=[0.5, 1, 2, 5, 10])
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    print(f"{'% of capacity, at a load of':32}", *(f"{load:5g}" for load in options.loads))
    curves = {}
    for command, cases in [(TERCET, OURS), (options.peer, THEIRS if options.peer else {})]:
        for title, case in cases.items():
            curves[title] = list(measure(command, *case, options.loads, options.seconds))
            print(f"{title:32}", *(f"{share:5.0f}" for share in curves[title]), flush=True)
    if options.plot:
        plot(options.loads, curves, options.plot)


if __name__ == "__main__":
    main()
