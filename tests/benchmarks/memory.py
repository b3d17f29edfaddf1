"""How much the whole process tree grows while a stream of 1 MiB responses is held up.

python -m tests.benchmarks.memory [--peer tritonserver] [--plot docs/memory.svg]

It uses the bundled producer, and its consumer for the slow step. A plot needs matplotlib.
"""

import argparse
import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tercet.model_repo.repository.manager import EXAMPLES
from tests.benchmarks.harness import TERCET, pss_mib, running
from tests.support.http import Client

SECONDS = 6
# The model, and whether its client reads.
CASES = {
    "slow step": ("pipeline", True),
    "slow step, limit 4": ("pipeline_limited", True),
    "stalled client": ("producer", False),
    "stalled client, ensemble": ("relay", False),
    "stalled client, ensemble, limit 4": ("relay_limited", False),
}


def write_repository(root, *, limits):
    """The examples, and copies of their pipelines whose second step is quick and passes all on."""
    for name in ("producer", "consumer", "pipeline", *["pipeline_limited"] * limits):
        shutil.copytree(EXAMPLES / name, root / name)
    for source in [root / "consumer", *root.glob("pipeline*")]:
        name = source.name.replace("pipeline", "relay").replace("consumer", "copy")
        config = shutil.copytree(source, root / name) / "config.pbtxt"
        text = config.read_text().replace('"consumer"', '"copy"')
        config.write_text(text.replace("TYPE_FP32 dims: [1]", "TYPE_FP32 dims: [-1]"))
    code = root / "copy/1/model.py"
    code.write_text(code.read_text().replace("0.2", "0").replace(".mean(keepdims=True)", ""))
    for model in root.iterdir():
        (model / "1").mkdir(exist_ok=True)


@contextmanager
def over_sse(server, model, count):
    pending = Client(server.http_port).start(model, {"count": count}, route="generate_stream")
    with pending.connection.getresponse() as response:
        assert response.status == 200
        yield (line for line in response if line.strip())
    pending.hang_up()


@contextmanager
def over_grpc(server, model, count):
    request = service_pb2.ModelInferRequest(model_name=model)
    request.inputs.add(name="count", datatype="INT32", shape=[1])
    request.raw_input_contents.append(count.to_bytes(4, "little"))
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]))


def growth(command, root, stream, model, reads, count):
    """Pairs of seconds and MiB above idle."""
    with running(command, root) as server:
        idle, start, samples = pss_mib(server.pid), time.monotonic(), [(0, 0)]
        with stream(server, model, count) as responses:
            next(responses)
            while samples[-1][0] < SECONDS:
                next(responses) if reads else time.sleep(0.2)
                samples.append((time.monotonic() - start, pss_mib(server.pid) - idle))
    return samples


def plot(curves, path):
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(1, 2, sharey=True, figsize=(9, 3.2), layout="constrained")
    for axis, case in zip(axes, ("slow step", "stalled client"), strict=True):
        for who in ("Peer", "Tercet"):
            if samples := curves.get((who, case, "gRPC", 500)):
                axis.plot(*zip(*samples, strict=True), label=who.replace("Peer", "Triton"))
        axis.set(title=f"500 responses of 1 MiB over gRPC: {case}", xlabel="Seconds")
    axes[0].set_ylabel("MiB above idle")
    axes[0].legend()
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="a command that takes Triton's flags; it runs with no limit")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    runs = [("Tercet", TERCET, (500, 5000))] + [("Peer", options.peer, (500,))] * bool(options.peer)
    curves = {}
    for who, command, counts in runs:
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            write_repository(root, limits=who == "Tercet")
            for case, (model, reads) in CASES.items():
                for protocol, stream in [("gRPC", over_grpc), ("SSE", over_sse)]:
                    for count in counts if (root / model).exists() else ():
                        samples = growth(command, root, stream, model, reads, count)
                        curves[who, case, protocol, count] = samples
                        peak = max(mib for _, mib in samples)
                        print(f"{who:8}{case:36}{protocol:6}{count:6}{peak:8.0f} MiB", flush=True)
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
