"""The echo worker behind Tercet, against one behind NVIDIA Dynamo, over unary gRPC.

tests/server/workers/isolated python -m tests.benchmarks.workers_dynamo

Load comes from `h2load` (nghttp2-client). tests/server/dynamo/check_dynamo.py lists the rest.
"""

import argparse
import re
import struct
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO

import numpy as np
from tritonclient.grpc.service_pb2 import ModelInferRequest

from tests.benchmarks.loads import LARGE
from tests.benchmarks.workers import compared, heading
from tests.server.dynamo.support import dynamo_front_end, wait_model
from tests.server.workers.support import ECHO, front_end, running, wait_instances, worker_port
from tests.support.grpc import address, connect, given

# What Dynamo's own echo worker does, less its line of output for each request.
THEIRS = f"""
import runpy, uvloop
from dynamo.llm import ModelInput, ModelType, WorkerType, register_model
from dynamo.runtime import dynamo_worker

async def echo(request, context):
    parameters = request.get("parameters", {{}}) | {{"processed": {{"bool": True}}}}
    yield {{"model": "echo", "tensors": request["tensors"], "parameters": parameters}}

@dynamo_worker()
async def main(runtime):
    config = runpy.run_path({str(ECHO)!r})["config"].SerializeToString()
    card = dict(name="echo", inputs=[], outputs=[], triton_model_config=config)
    endpoint = runtime.endpoint("tensor.echo.generate")
    await register_model(
        ModelInput.Tensor, ModelType.TensorBased, endpoint, "echo",
        worker_type=WorkerType.Aggregated, tensor_model_config=card,
    )
    await endpoint.serve_endpoint(echo)

uvloop.run(main())
"""
CASES = {
    "64 B, 1 stream": (64, 1),
    "64 B, 32 streams": (64, 32),
    "600 KB, 1 stream": (LARGE, 1),
    "600 KB, 8 streams": (LARGE, 8),
}


def rate(server, size, streams, seconds):
    x = np.random.default_rng(0).random(size // 4, np.float32)
    with connect(server) as client:
        np.testing.assert_array_equal(client.infer("echo", [given("x", x)]).as_numpy("x"), x)
    inputs = [{"name": "x", "datatype": "FP32", "shape": x.shape}]
    request = ModelInferRequest(model_name="echo", inputs=inputs, raw_input_contents=[x.tobytes()])
    message = request.SerializeToString()
    (body := server.folder / "request").write_bytes(struct.pack(">BI", 0, len(message)) + message)
    url = f"http://{address(server)}/inference.GRPCInferenceService/ModelInfer"
    headers = ("-H", "content-type: application/grpc", "-H", "te: trailers")
    command = ["h2load", f"-D{seconds}", f"-m{streams}", "-d", body, *headers, url]
    report = subprocess.check_output(command, text=True, timeout=seconds + 60)
    done, data = (int(re.search(p, report)[1]) for p in (r"(\d+) succeeded", r"\((\d+)\) data"))
    if data < done * size:  # A gRPC error has no body, and h2load counts it as a success.
        sys.exit(f"some requests failed:\n{report}")
    return done / seconds


def measure(options):
    yield heading("Tercet", "Dynamo")
    with (
        front_end() as ours,
        running(sys.executable, ECHO, worker_port(ours)),
        dynamo_front_end() as theirs,
        running(sys.executable, "-c", THEIRS, env=theirs.env),
    ):
        wait_instances(ours, "echo", 1)
        wait_model(theirs, "echo")
        for title, case in CASES.items():
            rounds = [
                [rate(server, *case, options.seconds) for server in (ours, theirs)]
                for _ in range(options.rounds)
            ]
            yield compared(title, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2)
    options = parser.parse_args()
    with redirect_stdout(StringIO()):  # The servers' logs.
        lines = list(measure(options))
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
