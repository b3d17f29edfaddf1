"""Other Python servers, each running add_sub in its own style, from a virtualenv of its own.

mosec and LitServe speak no KServe, so they get the same JSON and check nothing. MLServer runs its
model in the server's own process, which is its fastest way, and needs uvloop 0.21.
"""

import json
import os

from tests.benchmarks.harness import started
from tests.support.ports import free_ports

MOSEC = """
import numpy as np
from mosec import Server, Worker

class AddSub(Worker):
    def forward(self, body):
        a, b = (np.array(tensor["data"], np.int32) for tensor in body["inputs"])
        return {"outputs": [{"data": (a + b).tolist()}, {"data": (a - b).tolist()}]}

if __name__ == "__main__":
    server = Server()
    server.append_worker(AddSub)
    server.run()
"""
MLSERVER = """
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

class AddSub(MLModel):
    async def predict(self, request):
        a, b = map(NumpyCodec.decode_input, request.inputs)
        outputs = [NumpyCodec.encode_output(f"OUTPUT{n}", y) for n, y in enumerate((a + b, a - b))]
        return InferenceResponse(model_name=self.name, outputs=outputs)
"""
LITSERVE = """
import sys
import litserve
import numpy as np

class AddSub(litserve.LitAPI):
    def predict(self, body):
        a, b = (np.array(tensor["data"], np.int32) for tensor in body["inputs"])
        return {"outputs": [{"data": (a + b).tolist()}, {"data": (a - b).tolist()}]}

if __name__ == "__main__":
    server = litserve.LitServer(AddSub(), accelerator="cpu")
    server.run("127.0.0.1", int(sys.argv[1]), log_level="error", generate_client_file=False)
"""


def mosec(folder, environment):
    (folder / "main.py").write_text(MOSEC)
    ports = free_ports(3)
    flags = ["--address=127.0.0.1", f"--port={ports[0]}", "--log-level=error"]
    return started([environment / "bin/python", folder / "main.py", *flags], ports, "/")


def mlserver(folder, environment):
    ports = free_ports(3)
    settings = dict(zip(("http_port", "grpc_port", "metrics_port"), ports, strict=True))
    settings |= {"host": "127.0.0.1", "parallel_workers": 0, "debug": False}
    settings |= {"metrics_dir": os.fspath(folder)}
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "model-settings.json").write_text('{"name": "add_sub", "implementation": "m.AddSub"}')
    (folder / "m.py").write_text(MLSERVER)
    command = [environment / "bin/mlserver", "start", folder]
    return started(command, ports, "/v2/models/add_sub/ready", cwd=folder)


def litserve(folder, environment):
    (folder / "main.py").write_text(LITSERVE)
    ports = free_ports(3)
    command = [environment / "bin/python", folder / "main.py", str(ports[0])]
    return started(command, ports, "/health", cwd=folder)


# Each has the function that starts it, and the path of its model.
PEERS = {
    "mosec": (mosec, "/inference"),
    "MLServer": (mlserver, "/v2/models/add_sub/infer"),
    "LitServe": (litserve, "/predict"),
}
