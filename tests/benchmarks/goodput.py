"""Answers delivered each minute when half the callers leave, with one model's code in each server.

python -m tests.benchmarks.goodput --triton=COMMAND --litserve=PYTHON

Each peer's Python needs torch and transformers. Every client alternates: it hangs up on one
request after a quarter of the time that a request takes alone, and waits for the next one's answer.
"""

import argparse
import os
import shlex
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.benchmarks.harness import TERCET, running, started
from tests.support.http import Client, given
from tests.support.ports import free_ports
from tests.support.repos import tensor, write_model

TRITON_MODEL = """
import triton_python_backend_utils as pb_utils
from stopping_models import distilgpt2

class TritonPythonModel:
    def initialize(self, args):
        _, self.run = distilgpt2()

    def execute(self, requests):
        responses = []
        for request in requests:
            tokens = pb_utils.get_input_tensor_by_name(request, "tokens").as_numpy().item()
            ids = pb_utils.Tensor("ids", self.run(tokens)[0].numpy())
            responses.append(pb_utils.InferenceResponse([ids]))
        return responses
"""
LITSERVE_PROGRAM = """
import sys
import litserve

class Api(litserve.LitAPI):
    def setup(self, device):
        from stopping_models import distilgpt2
        _, self.run = distilgpt2()

    def predict(self, request):
        return {"ids": self.run(request["inputs"][0]["data"][0])[0].tolist()}

if __name__ == "__main__":
    server = litserve.LitServer(Api(api_path="/v2/models/gpt/infer"), accelerator="cpu")
    server.run(host="127.0.0.1", port=int(sys.argv[1]), generate_client_file=False)
"""


def goodput(port, options, clients, patience=None):
    client, body = Client(port), {"inputs": [given("tokens", [options.tokens], "INT64")]}

    def ask(_):
        if patience is not None:
            leaving = client.start("gpt", body)
            time.sleep(patience)
            leaving.hang_up()
        answer = client.infer("gpt", body)
        assert answer.status == 200, answer.body

    start = time.monotonic()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(ask, range(options.answers)))
    return 60 * options.answers / (time.monotonic() - start)


def measure(name, server, options):
    with server as (_, port, *_):
        Client(port).infer("gpt", {"inputs": [given("tokens", [2], "INT64")]})
        alone = goodput(port, options, 1)
        one, four = (goodput(port, options, clients, 60 / alone / 4) for clients in (1, 4))
    print(
        f"{name}: {alone:.0f} answers a minute when no one leaves; when half leave, "
        f"{one:.0f} ({one / alone:.0%}) with 1 client and {four:.0f} ({four / alone:.0%}) with 4",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triton", metavar="COMMAND", help="a command that takes Triton's flags")
    parser.add_argument("--litserve", metavar="PYTHON", help="a Python that has LitServe")
    parser.add_argument("--tokens", type=int, default=12, help="to generate for each request")
    parser.add_argument("--answers", type=int, default=16, help="to wait for in each measurement")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    config = 'backend: "python"\ninstance_group { kind: KIND_CPU }\n'
    config += tensor("input", "tokens", "INT64", "1") + tensor("output", "ids", "INT64")
    with tempfile.TemporaryDirectory() as root:
        folder = write_model(Path(root), "gpt", config, TRITON_MODEL)
        shutil.copy(Path(__file__).with_name("stopping_models.py"), folder)
        measure("Tercet", running(TERCET, root), options)
        if options.triton:
            measure("Triton", running(options.triton, root), options)
        if options.litserve:
            (folder / "program.py").write_text(LITSERVE_PROGRAM)
            ports = free_ports(2)
            command = [*shlex.split(options.litserve), "program.py", str(ports[0])]
            measure("LitServe", started(command, ports, "/health", cwd=folder), options)


if __name__ == "__main__":
    main()
