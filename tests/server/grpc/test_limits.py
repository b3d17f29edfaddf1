"""Whatever gRPC clients send or leave unread, memory stays bounded and liveness is answered."""

import functools
import json
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import grpc_loads as loads
from tests.support import grpc_wire as h2
from tests.support.grpc import connect, probe
from tests.support.grpc_wire import Wire, call, frame, number, request
from tests.support.repos import write_probe
from tests.support.server import TERCET, serve, wait_for
from tests.support.usage import MIB, cpu, growth, wait_until_quiet

FLAGS = (
    f"--http-max-input-size={16 * MIB}",
    f"--max-request-bytes={64 * MIB}",
    "--model-control-mode=explicit",
    "--load-model=*",
)
PROBED = (sys.executable, "-W", "error", "-m", "tests.support.grpc_probed")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    loads.write_swell(root := tmp_path_factory.mktemp("models"))
    write_probe(root, "first")
    return root


@pytest.fixture(scope="module")
def server(root):
    env = {"PYTHONPATH": str(Path(__file__).parents[3])}
    with serve(root, *FLAGS, "--allow-model-upload", command=PROBED, env=env) as server:
        yield server


def bounded(test):
    """Fail a test in which the server grows by 200 MiB, or liveness waits for 100 ms of CPU.

    On a busy machine one wait can read several times too long, as when other threads compute while
    the event loop waits for a core. So a test gets three tries. An unpaced load fails them all.
    """

    def longest_wait(server, arguments):
        waits = server.folder / "waits"

        def checks():
            return waits.read_text().split("\n")[:-1]

        first = len(wait_for(lambda: waits.exists() and checks()))
        with growth(server) as grown:
            test(server, **arguments)
        server.wait_live(0)
        last = len(checks())
        wait_for(lambda: len(checks()) > last + 20, "checks after the load")
        assert grown.mib < 200
        return max(map(float, checks()[first:]))

    @functools.wraps(test)
    def run(server, **arguments):
        waits = []
        while min(waits, default=1) >= 0.1:
            assert len(waits) < 3, waits
            waits.append(longest_wait(server, arguments))

    return run


@pytest.mark.parametrize("load", loads.COSTLY)
@bounded
def test_a_costly_load(server, load):
    load(server)


@pytest.mark.parametrize(
    ("method", "extra"),
    [("ModelInfer", None), ("ModelInfer", {"grpc-encoding": "gzip"}), ("ModelStreamInfer", None)],
)
@bounded
def test_unread_responses_pause_their_model_and_no_other(server, method, extra):
    before = server.metric("nv_inference_count", model="swell")
    with loads.unread_responses(server, method, extra=extra), connect(server) as client:
        wait_for(lambda: "paused" in str(loads.ask(server, "ModelInfer", loads.swell(), 1, 0.3)))
        client.infer(**probe("first"))
        assert server.metric("nv_inference_count", model="swell") - before < 50
    wait_for(lambda: "OK: " in loads.ask(server, "ModelInfer", loads.swell()))


@bounded
def test_a_stream_that_reads_gets_every_large_response(server):
    with loads.channel(server) as channel:
        asked = [request("swell", size=8 * MIB)[5:]] * 40
        answers = channel.stream_stream(loads.SERVICE + "ModelStreamInfer")(iter(asked))
        assert [len(answer) // MIB for answer in answers] == [8] * 40


def test_responses_behind_a_slow_request_do_not_pause_their_model_for_ever(root):
    with serve(root, *FLAGS, "--slow-reader-timeout-secs=0.3") as server, Wire(server) as wire:
        body = request("first", "slow", first="hold") + request("swell", size=8 * MIB) * 20
        wire.send(call(1, "ModelStreamInfer", body))
        assert wire.status(1)[0] == 14
        assert "the answer to an earlier request" in wire.status(1)[1]
        assert server.metric("nv_inference_count", model="swell") < 12
        assert "OK: " in loads.ask(server, "ModelInfer", loads.swell())


def test_calls_that_wait_in_a_model_are_not_idle(server, name):
    held = request("first", name, first="hold")
    with Wire(server) as last, loads.flood(server, 5, b"") as wires:
        for wire in (*wires, last):
            wire.send(b"".join(call(2 * n + 1, "ModelInfer", held) for n in range(800)))
        server.wait_live(4800)
    server.wait_live(0)


def test_a_stream_of_requests_may_send_megabytes_in_each_round_trip(server):
    with Wire(server) as wire:
        wire.send(h2.headers(1, "ModelStreamInfer") + h2.headers(3, "ModelInfer"))
        wire.until(lambda: wire.granted[1])
        assert wire.first_window >= MIB
        assert wire.first_window + wire.granted[1] >= 4 * MIB
        wire.send(frame(h2.DATA, 0, 3, b"\0" + number(12 * MIB)))
        wire.until(lambda: wire.granted[3])
        assert wire.first_window + wire.granted[3] >= 12 * MIB + 5


def test_an_upload_may_be_larger_than_other_control_messages(server):
    code = (
        "import os\nimport numpy as np\n"
        "async def infer(x):\n"
        "    return {'y': np.float32([os.path.getsize(os.path.dirname(__file__) + '/weights')])}"
    )
    files = {"file:1/model.py": code.encode(), "file:1/weights": bytes(12 * MIB)}
    tensor = {"data_type": "TYPE_FP32", "dims": [-1]}
    config = json.dumps({"input": [{"name": "x"} | tensor], "output": [{"name": "y"} | tensor]})
    with connect(server) as client:
        client.load_model("uploaded", config=config, files=files)
        assert client.infer(**probe("uploaded")).as_numpy("y") == [12 * MIB]


def test_channels_that_are_unused_give_way_when_descriptors_run_short(root, name):
    command = ("prlimit", "--nofile=256", *TERCET)
    with serve(root, command=command) as server, Wire(server) as busy, ExitStack() as stack:
        busy.send(call(1, "ModelInfer", request("first", name, first="hold")))
        server.wait_event("start", name)
        for _ in range(300):
            (wire := stack.enter_context(Wire(server))).send(call(1, "ServerLive"))
            assert wire.status(1) == (0, "")
        server.let_go(name)
        assert busy.status(1) == (0, "")


def test_long_conversions_hold_up_no_small_one_and_stop_when_their_caller_leaves(root):
    long = loads.typed("BYTES", 7_000_000, loads.field(8, b"") * 7_000_000)
    short = loads.typed("FP32", 50_000, loads.field(6, bytes(200_000)))
    with serve(root) as server, loads.channel(server) as channel:
        infer, before = channel.unary_unary(loads.SERVICE + "ModelInfer"), cpu(server)
        futures = [infer.future(long) for _ in range(3)]
        wait_for(lambda: cpu(server) > before + 0.5, "the conversions to be under way")
        infer(short)
        assert [future.cancel() for future in futures] == [True] * 3
        channel.unary_unary(loads.SERVICE + "ServerLive")(b"")  # It follows the resets.
        before = cpu(server)
        wait_until_quiet(server)
        assert cpu(server) - before < 0.05
