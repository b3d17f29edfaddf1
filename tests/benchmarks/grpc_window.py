"""Seconds that gRPC takes to carry requests over a long network, simulated on loopback.

python -m tests.benchmarks.grpc_window --server="tercet serve" --server=tritonserver
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton

from tests.benchmarks.delay import delayed
from tests.benchmarks.harness import running
from tests.support.grpc import probe, streaming
from tests.support.repos import X_TO_Y, write_model

MODEL = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        xs = [pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x[:1].copy())]) for x in xs]
"""


def stream(client, count, size):
    request = probe("head", x=np.zeros(size // 4))
    with streaming(client) as answers:
        for _ in range(count):
            client.async_stream_infer(**request)
        for _ in range(count):
            assert answers.next().as_numpy("y").size == 1


def unary(client, size):
    client.infer(**probe("head", x=np.zeros(size // 4)))


CASES = {
    "a stream of 300 requests of 16 KiB": (stream, 300, 16 << 10),
    "one request of 600 KiB": (unary, 600 << 10),
    "one request of 16 MiB": (unary, 16 << 20),
}


def measure(port, function, *arguments):
    options = [("grpc.use_local_subchannel_pool", 1)]  # Each run has a new connection.
    with triton.InferenceServerClient(f"127.0.0.1:{port}", channel_args=options) as client:
        client.is_server_live()
        start = time.monotonic()
        function(client, *arguments)
        return time.monotonic() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", action="append", required=True, metavar="COMMAND")
    parser.add_argument("--round-trip-ms", type=float, default=50)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), "head", 'backend: "python"\n' + X_TO_Y, MODEL)
        for command in options.server:
            with (
                running(command, folder) as server,
                delayed(server.grpc_port, options.round_trip_ms / 1000) as port,
            ):
                for title, case in CASES.items():
                    seconds = [measure(port, *case) for _ in range(options.rounds)]
                    print(f"{command}: {title}: {statistics.median(seconds):.2f} s", flush=True)


if __name__ == "__main__":
    main()
