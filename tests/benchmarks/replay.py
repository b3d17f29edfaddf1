"""How well the replay of a served log gives that log's goodput, and another policy's.

python -m tests.benchmarks.replay

The models sleep, so that the machine's load matters little. Each workload is served once under each
policy, with the same callers, and each log is then replayed under every policy.
"""

import argparse
import tempfile
from contextlib import suppress
from pathlib import Path
from random import Random

import numpy as np
import trio

import tercet
from tercet.server.lab.simulate.replay import Replay
from tercet.server.lab.simulate.run import Variant, served, simulate
from tercet.server.settings.policies import POLICIES
from tests.support import repos
from tests.support.server import serve

SLEEPS = """
    import trio

    async def infer(x):
        await trio.sleep(float(x.max()))
        return x
"""
DEAF = """
    import time

    def infer(x):
        time.sleep(float(x.max()))
        return x
"""
BATCHES = """
    import trio

    async def infer(x):
        await trio.sleep(0.06 + 0.01 * len(x))
        return x
"""
STREAMS = """
    import trio

    async def infer(x):
        for _ in range(1 + int(x.max() / 0.02)):
            await trio.sleep(0.02)
            yield x
"""
# Each model has its callers a second, which is more than it can serve.
WORKLOADS = {"two_instances": 20, "ignores_cancels": 9, "batch_then_stream": 19}
COMPARED = ("structured", "none")


def write_models(root):
    def config(concurrency=1, extra=""):
        return repos.X_TO_Y + repos.parameter("max_concurrency", concurrency) + extra

    two = "instance_group { count: 2 kind: KIND_CPU }"
    batching = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 30000 }"
    repos.write_model(root, "two_instances", config(extra=two), SLEEPS)
    repos.write_model(root, "ignores_cancels", repos.X_TO_Y, DEAF)
    repos.write_model(root, "batch", config(extra=batching), BATCHES)
    repos.write_model(root, "stream", config(2, repos.DECOUPLED), STREAMS)
    repos.write_chain(root, "batch_then_stream", "batch", "stream")


async def offer(url, model, rate, seconds, seed):
    """Return how many callers got their whole answer."""
    random, answered = Random(seed), []

    async def call(x, patience):
        with trio.move_on_after(patience), suppress(tercet.InferenceError):
            async with client.stream(model, {"x": np.array([x], np.float32)}) as responses:
                async for _ in responses:
                    pass
            answered.append(x)

    async with tercet.connect(url) as client, trio.open_nursery() as nursery:
        start, time = trio.current_time(), 0
        while (time := time + random.expovariate(rate)) < seconds:
            await trio.sleep_until(start + time)
            nursery.start_soon(call, 0.1 * random.lognormvariate(0, 0.5), random.uniform(0.3, 1.5))
    return len(answered)


def record(root, model, policy, log, options):
    with serve(root, f"--cancel-policy={policy}", f"--event-log={log}", quiet=True) as server:
        url = f"http://127.0.0.1:{server.ports['http']}"
        answered = trio.run(offer, url, model, WORKLOADS[model], options.seconds, options.seed)
        server.wait_live(0)
        server.stop_and_trace(log)
    return answered


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_models(root := Path(name) / "models")
        print("| Workload | Served under | Clients saw | Served |", " | ".join(COMPARED), "|")
        for model in WORKLOADS:
            for policy in COMPARED:
                log = (options.keep or Path(name)).absolute() / f"{model}-{policy}.jsonl"
                answered = record(root, model, policy, log, options)
                replay = Replay(log)
                runs = [simulate(replay, 0, Variant(POLICIES[each])) for each in COMPARED]
                figures = [
                    answered / runs[0].duration,
                    *(r.goodput for r in [served(replay), *runs]),
                ]
                cells = " | ".join(f"{figure:.2f}" for figure in figures)
                print(f"| {model} | {policy} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
