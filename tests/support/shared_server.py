import pytest

from tercet.server.cli.init.command import main as init
from tests.support.repos import DECOUPLED, X_TO_Y, tensor, write_model, write_probe
from tests.support.server import serve

TYPES = {"0": ("STRING", "-1"), "1": ("INT8", "-1, 1"), "2": ("FP16", "-1, -1"), "3": ("BOOL", "1")}
COUNT = """
async def infer(x):
    for number in range(int(x[0])):
        yield x * 0 + number
"""
LENGTHS = """
import numpy as np, trio
from journal import note

async def infer(text):
    if text[0, 0] == b"wait":
        note("start", "wait")
        try:
            await trio.sleep_forever()
        finally:
            note("cancelled", "wait")
    return np.array([[len(row[0]), len(text)] for row in text])
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One server for the commands and the routes, with what `tercet init` writes."""
    root = tmp_path_factory.mktemp("models")
    init(["hello", f"--model-repository={root}"])
    init(["hi.there", "--triton", f"--model-repository={root}"])
    write_probe(root, "native", "native")
    write_model(root, "count", X_TO_Y + DECOUPLED, COUNT)
    same = [
        tensor("input", f"INPUT{n}", *kind, "optional: true")
        + tensor("output", f"OUTPUT{n}", *kind)
        for n, kind in TYPES.items()
    ]
    write_model(root, "same", 'backend: "identity"\n' + "".join(same))
    tensors = tensor("input", "text", "STRING", "1") + tensor("output", "embedding", "FP16", "-1")
    write_model(root, "lengths", tensors + "max_batch_size: 2", LENGTHS)
    explicit = ("--model-control-mode=explicit", "--load-model=*")
    with serve(root, "--with-embeddings", "--allow-client-shm", *explicit) as server:
        server.url = f"http://127.0.0.1:{server.ports['http']}"
        yield server
