"""What does sharing out the cores gain, and what does it cost a model that is busy alone?

python -m tests.benchmarks.cores [--seconds=N] [--rounds=N]

The baseline sets the variables to what the libraries choose by themselves: a thread for every core
in each instance, which spins long for more work.
"""

import argparse
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from tercet.model_repo.instances.cores import usable_cores
from tests.support.http import probe_body, read_answer
from tests.support.repos import X_TO_Y, write_model
from tests.support.server import serve

MODELS = {
    "PyTorch": """
        import torch

        layer = torch.nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True)
        encoder, tokens = torch.nn.TransformerEncoder(layer, 6).eval(), torch.rand(1, 64, 384)

        async def infer(x):
            with torch.inference_mode():
                encoder(tokens)
            return x
    """,
    "NumPy": """
        import numpy as np

        weights = np.random.rand(384, 384).astype(np.float32)

        async def infer(x):
            hidden = weights
            for _ in range(10):
                hidden = np.tanh(hidden @ weights)
            return x
    """,
}
CALLERS = {  # Each caller names its model.
    "One instance": ["one"] * 2,
    "Two instances": ["two"] * 4,
    "Two instances, one caller": ["two"],
    "Two models, both busy": ["one", "other"] * 2,
}
SETTINGS = {
    "Unshared": {
        "OMP_NUM_THREADS": str(usable_cores()),
        "GOMP_SPINCOUNT": "300000",
        "OPENBLAS_THREAD_TIMEOUT": "26",
    },
    "Default": {},
}


def rate(server, models, seconds):
    def call(model):
        count, body = 0, json.dumps(probe_body()).encode()
        with closing(server.http.connect()) as connection:
            while time.monotonic() < start + seconds:
                connection.request("POST", f"/v2/models/{model}/infer", body)
                assert read_answer(connection).status == 200
                count += 1
        return count

    start = time.monotonic()
    with ThreadPoolExecutor(len(models)) as pool:
        return sum(pool.map(call, models)) / (time.monotonic() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        for library, code in MODELS.items():
            for model, count in {"one": 1, "other": 1, "two": 2}.items():
                config = X_TO_Y + f"instance_group {{ count: {count} }}"
                write_model(Path(name), f"{library}_{model}", config, code)
        servers = [stack.enter_context(serve(name, env=e, quiet=True)) for e in SETTINGS.values()]
        print("| Requests a second |", " | ".join(SETTINGS), "|")
        for library in MODELS:
            for title, callers in CALLERS.items():
                models = [f"{library}_{model}" for model in callers]
                rounds = [
                    [rate(server, models, options.seconds) for server in servers]
                    for _ in range(options.rounds)
                ]
                medians = (f"{statistics.median(rates):.1f}" for rates in zip(*rounds, strict=True))
                print(f"| {library}: {title.lower()} |", " | ".join(medians), "|", flush=True)


if __name__ == "__main__":
    main()
