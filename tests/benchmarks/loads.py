"""The models that servers are compared on, and the loads that are put on them."""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from itertools import pairwise

from tercet.model_repo.repository.manager import EXAMPLES
from tests.support.http import given
from tests.support.repos import tensor, write_model

VALUES = list(range(16))
BODY = {"inputs": [given(name, VALUES, "INT32") for name in ("INPUT0", "INPUT1")]}
BATCH_BODY = {"inputs": [entry | {"shape": [1, 16]} for entry in BODY["inputs"]]}
FLAT_BODY = {"INPUT0": VALUES, "INPUT1": VALUES}
LARGE = 600_000
IDENTITY = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        arrays = (request.inputs()[0].as_numpy() for request in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x)]) for x in arrays]
"""


def write_repository(root):
    tensors = "".join(
        tensor(kind, f"{kind.upper()}{n}", "INT32", "16")
        for kind in ("input", "output")
        for n in (0, 1)
    )
    code, steps = (EXAMPLES / "add_sub/1/model.py").read_text(), ""
    links = ["INPUT", "first", "second", "OUTPUT"]
    for index, name in enumerate(["add_sub", "second", "third"]):
        write_model(root, name, 'backend: "python"\n' + tensors, code)
        maps = (
            f'{kind}_map {{ key: "{kind.upper()}{n}" value: "{link}{n}" }}'
            for kind, link in zip(("input", "output"), links[index:], strict=False)
            for n in (0, 1)
        )
        steps += f'step {{ model_name: "{name}" model_version: -1 {" ".join(maps)} }}\n'
    write_model(root, "chain", f'platform: "ensemble"\n{tensors}ensemble_scheduling {{ {steps} }}')
    batching = 'backend: "python"\nmax_batch_size: 16\ndynamic_batching {}\n'
    write_model(root, "batched", batching + tensors, code)
    raw = tensor("input", "x", "UINT8") + tensor("output", "y", "UINT8")
    write_model(root, "identity", 'backend: "python"\n' + raw, IDENTITY)
    steps = "".join(
        f'step {{ model_name: "identity" model_version: -1 input_map {{ key: "x" value: "{a}" }} '
        f'output_map {{ key: "y" value: "{b}" }} }}\n'
        for a, b in pairwise(["x", "first", "second", "y"])
    )
    write_model(
        root, "large_chain", f'platform: "ensemble"\n{raw}ensemble_scheduling {{ {steps} }}'
    )


def json_script(body=BODY):
    kind = "wrk.headers['Content-Type'] = 'application/json'"
    return f"wrk.method = 'POST'\n{kind}\nwrk.body = '{json.dumps(body)}'"


def binary_script():
    x = {"name": "x", "datatype": "UINT8", "shape": [LARGE]}
    x["parameters"] = {"binary_data_size": LARGE}
    head = json.dumps({"inputs": [x], "parameters": {"binary_data_output": True}})
    length = f"wrk.headers['Inference-Header-Content-Length'] = '{len(head)}'"
    return f"wrk.method = 'POST'\n{length}\nwrk.body = '{head}' .. string.rep('x', {LARGE})"


def http_rate(port, path, script, connections, seconds, scheme="http"):
    with tempfile.NamedTemporaryFile("w") as file:
        print(script, file=file, flush=True)
        flags = ["-t1", f"-c{connections}", f"-d{seconds}", "-s", file.name]
        report = _output_of(["wrk", *flags, f"{scheme}://127.0.0.1:{port}{path}"])
    if "Non-2xx" in report or "Socket errors" in report:
        sys.exit(f"some requests failed:\n{report}")
    return float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1])


def grpc_rate(command, port, streams, seconds, *, deadline=False):
    flags = f"-i grpc -u 127.0.0.1:{port} --concurrency-range {streams}"
    if deadline:
        flags += " -H grpc-timeout:10S"
    return float(re.findall(r"throughput: ([\d.]+)", _analyze(command, flags, seconds))[-1])


def tail_latency(command, port, rate, seconds):
    """The 99th percentile in milliseconds, of HTTP requests with Poisson arrivals."""
    flags = f"-u 127.0.0.1:{port} --request-rate-range {rate:.0f} --request-distribution poisson"
    report = _analyze(command, f"{flags} --max-threads 16 --percentile 99", seconds)
    return float(re.findall(r"p99 latency: (\d+) usec", report)[-1]) / 1000


def _analyze(command, flags, seconds):
    flags += f" -m add_sub --measurement-interval {seconds * 1000 // 3} --stability-percentage 999"
    return _output_of([*shlex.split(command), *flags.split()])


def _output_of(command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
