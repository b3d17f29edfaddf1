"""How soon real models stop after a hang-up, and what being stoppable costs with no cancel.

python -m tests.benchmarks.stopping
"""

import argparse
import json
import os
import random
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

from tests.benchmarks.harness import TERCET, running
from tests.support.http import Client
from tests.support.repos import parameter, write_model
from tests.support.server import wait_for

# Each model has a size for the request that is abandoned, and one for measuring the overhead.
SIZES = {"distilgpt2": (40, 2), "whisper": (40, 1), "resnet": (8, 1), "minilm": (32, 2)}
MODEL = """
import functools, json, time
from pathlib import Path
import stopping_models

load = functools.cache(lambda name: getattr(stopping_models, name)())

def longest_module(model, run, size):
    '''The longest time from the start of one module to the start of the next.'''
    starts = []
    hooks = [m.register_forward_pre_hook(lambda *_: starts.append(time.monotonic()))
             for m in model.modules()]
    run(size)
    for hook in hooks:
        hook.remove()
    return max(b - a for a, b in zip(starts, starts[1:]))

def infer(name: str, size: int, ended: str = "", profile: bool = False) -> float:
    model, run = load(name)
    if profile:
        return longest_module(model, run, size) if hasattr(model, "modules") else 0.0
    start = time.process_time()
    try:
        run(size)
    finally:
        if ended:
            Path(ended).write_text(repr(time.monotonic()))
    return time.process_time() - start
"""


def ask(client, model, **body):
    answer = client.infer(model, body, route="generate")
    assert answer.status == 200, answer.body
    return json.loads(answer.body)


def hang_up(client, model, name, after, folder):
    """Return the milliseconds from a hang-up to the end of the model's work."""
    ended = folder / "ended"
    ended.write_text("")
    body = {"name": name, "size": SIZES[name][0], "ended": str(ended)}
    pending = client.start(model, body, route="generate")
    time.sleep(after)
    left = time.monotonic()
    pending.hang_up()
    return 1000 * (float(wait_for(ended.read_text)) - left)


def measure(client, name, folder, options):
    long, short = SIZES[name]
    for model in ("on", "off"):
        ask(client, model, name=name, size=short)
    whole = ask(client, "on", name=name, size=long)
    module = 1000 * ask(client, "on", name=name, size=long, profile=True)
    moments = random.Random(0)
    stops = [
        hang_up(client, "on", name, whole * moments.uniform(0.1, 0.7), folder)
        for _ in range(options.hang_ups)
    ]
    unstopped = hang_up(client, "off", name, whole * 0.4, folder)
    changes, end = [], time.monotonic() + options.seconds
    while time.monotonic() < end or len(changes) < 4:
        order = ("on", "off") if len(changes) % 2 else ("off", "on")
        took = {model: ask(client, model, name=name, size=short) for model in order}
        changes.append(100 * (took["on"] / took["off"] - 1))
    low, middle, high = quantiles(changes)
    print(
        f"{name}: hang-up to idle {median(stops):.1f} ms (worst {max(stops):.1f}), "
        f"opted out {unstopped:.0f} ms, "
        + (f"longest module {module:.1f} ms, " if module else "")
        + f"CPU time with no cancel {middle:+.1f}% "
        f"(quartiles {low:+.1f} to {high:+.1f}, {len(changes)} pairs)",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--hang-ups", type=int, default=20, help="for each model")
    parser.add_argument("--seconds", type=float, default=12, help="to measure each overhead for")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as name:
        root = Path(name, "models")
        for model, value in {"on": "true", "off": "false"}.items():
            folder = write_model(root, model, parameter("interruptible", value), MODEL)
            shutil.copy(Path(__file__).with_name("stopping_models.py"), folder)
        with running(TERCET, root) as server:
            for model in options.models:
                measure(Client(server.http_port), model, Path(name), options)


if __name__ == "__main__":
    main()
