"""Does cost grow no faster than the work, and do health checks answer meanwhile?

python -m tests.benchmarks.scale [CASE ...]

Each case runs at a tenth of its size and then in full, on a fresh server. Another process asks for
`/v2/health/live` every 5 ms.
"""

import argparse
import json
import multiprocessing
import resource
import socket
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
import tritonclient.http as triton_http

from tests.benchmarks.harness import pss_mib
from tests.support import grpc
from tests.support.http import Client, probe_body, read_answer
from tests.support.repos import write_chain, write_probe
from tests.support.server import serve


def ask_health(port, stop, worst):
    connection = Client(port).connect()
    while not stop.wait(0.005):
        start = time.monotonic()
        connection.request("GET", "/v2/health/live")
        assert read_answer(connection).status == 200
        worst.value = max(worst.value, time.monotonic() - start)


@contextmanager
def watched(server, figures):
    context = multiprocessing.get_context("fork")
    stop, worst = context.Event(), context.Value("d")
    prober = context.Process(target=ask_health, args=(server.ports["http"], stop, worst))
    prober.start()
    time.sleep(0.2)
    process = psutil.Process(server.process.pid)

    @contextmanager
    def timed():
        start, used = time.monotonic(), sum(process.cpu_times()[:2])
        before, worst.value = worst.value, 0
        yield
        figures.update(before=1000 * before, health=1000 * worst.value)
        figures.update(seconds=time.monotonic() - start, cpu=sum(process.cpu_times()[:2]) - used)
        figures.update(memory=pss_mib(process.pid))

    try:
        yield timed
    finally:
        stop.set()
        prober.join()


def connections(server, count, stack):
    address = ("127.0.0.1", server.ports["http"])
    return (stack.enter_context(socket.create_connection(address)) for _ in range(count))


def cancels(server, count, timed):
    """Waiting requests, all cancelled at once"""
    body = json.dumps(probe_body(m="hold")).encode()
    head = b"POST /v2/models/m/infer HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
    with ExitStack() as stack:
        for connection in connections(server, count, stack):
            connection.sendall(head + body)
        server.wait_live(count)
        with timed():
            stack.close()
            while server.metric("tercet_requests_live"):
                time.sleep(0.02)


def idle(server, count, timed):
    """Idle connections, beside 2,000 requests"""
    with ExitStack() as stack:
        for connection in connections(server, count, stack):
            connection.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n")
            connection.recv(1000)
        with timed():
            infer_all(server, ["m"] * 2000)


def models(server, count, timed, prefix="m"):
    """Models, loaded and each called"""
    with timed():
        names = [f"{prefix}{number}" for number in range(count)]
        loads = [server.http.send("POST", f"/v2/repository/models/{n}/load") for n in names]
        assert all(load.answer().status == 200 for load in loads)
        infer_all(server, names)


def native_models(server, count, timed):
    """The same with native models"""
    models(server, count, timed, "native")


def steps(server, count, timed):
    """Steps of an ensemble, for 200 requests"""
    assert server.http.send("POST", f"/v2/repository/models/e{count}/load").answer().status == 200
    with timed():
        infer_all(server, [f"e{count}"] * 200)


def http_tensor(server, megabytes, timed):
    """MB of one tensor, there and back over HTTP"""
    x = np.ones(megabytes * 250_000, np.float32)
    inputs = [triton_http.InferInput("x", [x.size], "FP32").set_data_from_numpy(x)]
    with triton_http.InferenceServerClient(f"127.0.0.1:{server.ports['http']}") as client, timed():
        assert client.infer("m", inputs).as_numpy("y").size == x.size


def grpc_tensor(server, megabytes, timed):
    """The same over gRPC"""
    request = grpc.probe("m", x=np.ones(megabytes * 250_000, np.float32))
    with grpc.connect(server) as client, timed():
        assert client.infer(**request).as_numpy("y").size == megabytes * 250_000


def large_json(server, megabytes, timed):
    """MB of JSON, there and back"""
    body = json.dumps(probe_body(x=[0.015625] * (megabytes * 100_000))).encode()
    with timed():
        assert server.http.infer("m", body).status == 200


def infer_all(server, names):
    connection, body = server.http.connect(), json.dumps(probe_body()).encode()
    for name in names:
        connection.request("POST", f"/v2/models/{name}/infer", body)
        assert read_answer(connection).data() == [1]
    connection.close()


SIZES = {cancels: 10_000, idle: 5000, models: 100, native_models: 100, steps: 50}
SIZES |= {http_tensor: 256, grpc_tensor: 256, large_json: 100}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(case.__name__ for case in SIZES))
    wanted = parser.parse_args().cases
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    rows = [
        "| Work | Size | Seconds | Front end's CPU | PSS, MiB | Slowest probe, ms | In set-up |"
    ]
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for model in ["m", *(f"m{number}" for number in range(SIZES[models]))]:
            write_probe(root, model)
        for number in range(SIZES[native_models]):
            write_probe(root, f"native{number}", "native")
        for count in (SIZES[steps] // 10, SIZES[steps]):
            write_chain(root, f"e{count}", *["m"] * count)
        for case in (case for case in SIZES if case.__name__ in wanted or not wanted):
            for size in (SIZES[case] // 10, SIZES[case]):
                with serve(
                    root, "--model-control-mode=explicit", "--load-model=m", quiet=True
                ) as server:
                    with watched(server, got := {}) as timed:
                        case(server, size, timed)
                    text = "{seconds:.2f} | {cpu:.2f} | {memory:.0f} | {health:.0f} | {before:.0f}"
                    rows.append(f"| {case.__doc__} | {size} | {text.format(**got)} |")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
