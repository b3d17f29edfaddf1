"""Alternate Tercet with mosec and MLServer, each running add_sub in its own style.

python -m tests.benchmarks.others --mosec VIRTUALENV --mlserver VIRTUALENV

mosec speaks no KServe, so it gets the same JSON and checks nothing. MLServer runs its model in the
server's own process, which is its fastest way, and needs uvloop 0.21.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from statistics import median

from tests.benchmarks import loads
from tests.benchmarks.harness import TERCET, pss_mib, running, started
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
INFER = "/v2/models/add_sub/infer"


def tercet(folder, _):
    loads.write_repository(folder)
    return running(TERCET, folder, "--model-control-mode=explicit", "--load-model=add_sub"), INFER


def mosec(folder, environment):
    (folder / "main.py").write_text(MOSEC)
    ports = free_ports(3)
    flags = ["--address=127.0.0.1", f"--port={ports[0]}", "--log-level=error"]
    return started(
        [environment / "bin/python", folder / "main.py", *flags], ports, "/"
    ), "/inference"


def mlserver(folder, environment):
    ports = free_ports(3)
    settings = dict(zip(("http_port", "grpc_port", "metrics_port"), ports, strict=True))
    settings |= {"host": "127.0.0.1", "parallel_workers": 0, "debug": False}
    settings |= {"metrics_dir": os.fspath(folder)}
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "model-settings.json").write_text('{"name": "add_sub", "implementation": "m.AddSub"}')
    (folder / "m.py").write_text(MLSERVER)
    command = [environment / "bin/mlserver", "start", folder]
    return started(command, ports, "/v2/models/add_sub/ready", cwd=folder), INFER


def measure(kind, environment, seconds):
    with tempfile.TemporaryDirectory() as folder:
        starting, path = kind(Path(folder), environment)
        with starting as server:
            figures = [server.seconds_to_ready, pss_mib(server.pid)]
            for connections, length in ((4, 1), (1, seconds), (32, seconds)):
                script = loads.json_script()
                figures.append(loads.http_rate(server.http_port, path, script, connections, length))
    return figures[:2] + figures[3:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mosec", type=Path, required=True)
    parser.add_argument("--mlserver", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3)
    options = parser.parse_args()
    servers = {tercet: None, mosec: options.mosec, mlserver: options.mlserver}
    rounds = [
        {kind: measure(kind, environment, options.seconds) for kind, environment in servers.items()}
        for _ in range(options.rounds)
    ]
    print("| Medians | Ready, s | Idle PSS, MiB | 1 connection | 32 connections |")
    for kind in servers:
        figures = map(median, zip(*(each[kind] for each in rounds), strict=True))
        print("| {} | {:.1f} | {:.0f} | {:.0f} | {:.0f} |".format(kind.__name__, *figures))


if __name__ == "__main__":
    main()
