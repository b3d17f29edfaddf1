"""ResNet-50 for 16 callers of one image each, beside the same batches run directly in PyTorch.

python -m tests.benchmarks.resnet [--forms script exported eager]

`--stops` measures instead how long an instance stays busy after the caller of 8 images hangs up.
On a shared machine, set OMP_NUM_THREADS=1 and go by the figures for CPU time.
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch

from tests.benchmarks.harness import TERCET, running
from tests.model_repo.backends.pytorch.models import save_export, save_script
from tests.support.http import Client
from tests.support.repos import tensor, write_model

CODE = """
import torch, transformers

class ResNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")

    def forward(self, pixels):
        return self.net(pixels).logits
"""
CONFIG = (
    'backend: "pytorch" max_batch_size: 8 instance_group { kind: KIND_CPU }\n'
    + "dynamic_batching { max_queue_delay_microseconds: 20000 }\n"
    + tensor("input", "pixels", dims="3, 224, 224")
    + tensor("output", "logits", dims=1000)
)
IMAGES = torch.randn(8, 3, 224, 224, generator=torch.Generator().manual_seed(0))


def save(root, form):
    """Write the model in this form, and return it as a user would load it."""
    exec(CODE, names := {})
    model = names["ResNet"]().eval()
    if form == "script":
        return torch.jit.load(save_script(root, form, CONFIG, model, IMAGES[:1]) / "1/model.pt")
    if form == "exported":
        folder = save_export(root, form, CONFIG, model, (IMAGES[:2].clone(),))
        return torch.export.load(folder / "1/model.pt2").module()
    write_model(root, form, CONFIG, CODE)
    return model


def start(client, form, rows=1):
    data = IMAGES[:rows].numpy().tobytes()
    pixels = {"name": "pixels", "datatype": "FP32", "shape": [rows, 3, 224, 224]}
    head = json.dumps({"inputs": [pixels | {"parameters": {"binary_data_size": len(data)}}]})
    return client.start(form, head.encode() + data, {"Inference-Header-Content-Length": len(head)})


def batches_so_far(client, form):
    [stats] = client.get(f"/v2/models/{form}/stats").json["model_stats"]
    return Counter({b["batch_size"]: b["compute_infer"]["count"] for b in stats["batch_stats"]})


def served(client, form, images):
    """Return the seconds that the images took, and how many batches there were of each size."""
    before, began = batches_so_far(client, form), time.perf_counter()
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda _: start(client, form).answer(), range(images)))
    seconds = time.perf_counter() - began
    assert {answer.status for answer in answers} == {200}
    return seconds, batches_so_far(client, form) - before


def direct(model, batches):
    began = time.perf_counter()
    for size in batches.elements():
        model(IMAGES[:size])
    return time.perf_counter() - began


def cpu_seconds(pid):
    server = psutil.Process(pid)
    return sum(sum(p.cpu_times()[:2]) for p in [server, *server.children(recursive=True)])


def compare(server, form, model, options):
    client, expected = Client(server.http_port), model(IMAGES[:1])[0].numpy()
    np.testing.assert_allclose(start(client, form).answer().data(), expected, atol=1e-4)
    direct(model, served(client, form, 24)[1])  # TorchScript optimizes after its first runs.
    by_clock, by_cpu = [], []
    for _ in range(options.rounds):
        used = cpu_seconds(server.pid)
        seconds, batches = served(client, form, options.images)
        used, began = cpu_seconds(server.pid) - used, time.process_time()
        by_clock.append((seconds, direct(model, batches)))
        by_cpu.append((used, time.process_time() - began))
    for unit, rounds in (("second", by_clock), ("CPU second", by_cpu)):
        ours, theirs = (options.images / median(times) for times in zip(*rounds, strict=True))
        ratios = [b / a for a, b in rounds]
        print(
            f"{form}, images a {unit}: served {ours:.1f}, direct {theirs:.1f}, "
            f"ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def stops(client, form):
    for _ in range(3):
        began = time.perf_counter()
        start(client, form, 8).answer()
        whole = time.perf_counter() - began
    waits = []
    for _ in range(15):
        pending = start(client, form, 8)
        time.sleep(whole * random.uniform(0.1, 0.5))
        done, began = sum(batches_so_far(client, form).values()), time.perf_counter()
        pending.hang_up()
        while sum(batches_so_far(client, form).values()) == done:
            time.sleep(0.002)
        waits.append(1000 * (time.perf_counter() - began))
    stop = f"stops in {median(waits):.0f} ms (at most {max(waits):.0f})"
    print(f"{form}: a run takes {1000 * whole:.0f} ms, and {stop}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    forms = ["script", "exported", "eager"]
    parser.add_argument("--forms", nargs="+", choices=forms, default=forms)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--stops", action="store_true")
    options = parser.parse_args()
    for form in options.forms:
        with tempfile.TemporaryDirectory() as root:
            model = save(Path(root), form)
            with running(TERCET, root) as server, torch.inference_mode():
                if options.stops:
                    stops(Client(server.http_port), form)
                else:
                    compare(server, form, model, options)


if __name__ == "__main__":
    main()
