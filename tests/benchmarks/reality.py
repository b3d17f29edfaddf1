"""Whether the simulator's goodput is what a real server gives.

python -m tests.benchmarks.reality [--seconds 20] [--load 1 1.5 2] [--seed 0]

reality.toml is simulated, and then served by real processes to HTTP callers who hang up. Both get
the same arrivals, patience and service times: a request's input tells each model how long to take.
What differs is all that the simulator leaves out, such as sockets, pipes and the server's own time.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec
import trio

from tercet.server.lab.simulate.run import Variant, simulate
from tercet.server.lab.simulate.setup import load_setup
from tercet.server.lab.simulate.workload import Workload
from tests.benchmarks.harness import TERCET, running
from tests.support import repos
from tests.support.http import probe_body

SCENARIO = Path(__file__).with_suffix(".toml")
TOLERANCE = 0.1
MODEL = """
import trio

async def infer(x):
    await trio.sleep(float(x[:, {column}].max()) + (len(x) - 1) * {per_item})
    return x
"""


def write_repository(root, scenario):
    for column, model in enumerate(scenario.models):
        config = f"{repos.X_TO_Y}max_batch_size: {model.max_batch_size or 1}\n"
        config += f"instance_group {{ count: {model.instances or 1} }}\n"
        config += "dynamic_batching {}\n" if model.max_batch_size else ""
        code = MODEL.format(column=column, per_item=model.per_item_ms / 1000)
        repos.write_model(root, model.name, config, code)
    [ensemble] = scenario.ensembles
    repos.write_chain(root, ensemble.name, *ensemble.steps)


def planned_requests(setup, seed, load):
    workload = Workload(setup, seed, load)
    for arrival in workload.arrivals():
        seconds = [workload.service(m, arrival.id).next(0).seconds for m in setup.scenario.models]
        body = json.dumps(probe_body(arrival.id, seconds))
        head = f"POST /v2/models/{arrival.callers.model}/infer HTTP/1.1\r\nHost: localhost\r\n"
        yield arrival, f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


async def count_in_time(port, requests):
    statuses = []

    async def call(message, limit):
        with trio.move_on_at(limit):
            async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
                await stream.send_all(message)
                answer = await stream.receive_some()
                assert answer.startswith(b"HTTP/1.1 200"), answer
                statuses.append(200)

    async with trio.open_nursery() as nursery:
        start = trio.current_time()
        for arrival, message in requests:
            await trio.sleep_until(start + arrival.time)
            nursery.start_soon(call, message, start + arrival.time + arrival.timeout)
    return len(statuses)


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0], allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--load", type=float, nargs="+", default=[1, 1.5, 2])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    setup = load_setup(SCENARIO)
    scenario = msgspec.structs.replace(setup.scenario, duration_s=options.seconds)
    setup = replace(setup, scenario=scenario)

    differences = []
    with tempfile.TemporaryDirectory() as folder:
        write_repository(Path(folder), scenario)
        with running(TERCET, folder) as server:
            print(f"Requests/s, over {options.seconds:g} s")
            print(f"{'Offered':>8}{'Simulated':>11}{'Served':>8}{'Difference':>12}")
            for load in options.load:
                simulated = simulate(setup, options.seed, Variant(load=load)).goodput
                requests = list(planned_requests(setup, options.seed, load))
                served = trio.run(count_in_time, server.http_port, requests) / options.seconds
                differences.append(simulated / served - 1 if served else float("inf"))
                offered = len(requests) / options.seconds
                print(f"{offered:8.1f}{simulated:11.1f}{served:8.1f}{differences[-1]:+12.1%}")
    if max(map(abs, differences)) > TOLERANCE:
        sys.exit(f"The simulator is off by more than {TOLERANCE:.0%}. Is the machine busy?")


if __name__ == "__main__":
    main()
