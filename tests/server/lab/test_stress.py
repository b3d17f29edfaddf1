"""`tercet stress` against a real Tercet, with healthy models and with deliberately faulty ones."""

import json
import os
import shlex
import signal
import socket
import subprocess

import pytest

from tercet.model_repo.repository.manager import EXAMPLES
from tercet.scheduler.tensors import DATATYPES, to_config_type
from tercet.server.cli.stress import main
from tests.support.repos import DECOUPLED, tensor, write_identity, write_model
from tests.support.server import TERCET, serve

INTS = tensor("input", "x", "INT32") + tensor("output", "y", "INT32")
TRITON = """
import os, numpy as np, triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse(self.outputs(request)) for request in requests]

    def outputs(self, request):
        {}
"""
ECHO = 'return [pb.Tensor(f"o{t.name()}", t.as_numpy()) for t in request.inputs()]'
SHORT = 'x = request.inputs()[0].as_numpy(); return [pb.Tensor("y", x[: 1 if x[1] < -6 else 2])]'
NATIVE = """
import os, time, trio
from tercet import InferenceError

async def infer(x):
    {}
    return x
"""
FAULTS = {
    "raises": "assert len(x) < 3 or x.max() <= 100, 'too \\x1b[2J big'",
    "dies": "if x.max() > 0: os._exit(1)",
    "hangs": "if x.max() > 0: await trio.sleep_forever()",
    "refuses": "raise InferenceError('never')",
    "picky": "if x.max() > 0: raise InferenceError('not positive, please')",
    "brittle": "try: await trio.sleep(600 * x.max())\n    except trio.Cancelled: os._exit(1)",
    "deaf": "time.sleep(600 * x.max())",
}
BREAKS_OFF = "async def infer(x):\n    yield x\n    assert x.max() < 5\n"
both = pytest.mark.parametrize("protocol", ["http", "grpc"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, line in FAULTS.items():
        write_model(root, name, INTS, NATIVE.format(line))
    write_model(root, "breaks_off", INTS + DECOUPLED, BREAKS_OFF)
    pairs = tensor("input", "x", "INT32", "2") + tensor("output", "y", "INT32", "2")
    write_model(root, "short", pairs, TRITON.format(SHORT))
    types = [to_config_type(name)[5:] for name in DATATYPES if name != "BF16"]
    every = "".join(tensor("input", t, t) + tensor("output", f"o{t}", t) for t in types)
    write_model(root, "every", "max_batch_size: 3\n" + every, TRITON.format(ECHO))
    write_identity(root, "halves", "BF16")
    with serve(root, EXAMPLES) as server:
        yield server


def target_flags(server, model, protocol="http"):
    return [
        f"--url={protocol}://127.0.0.1:{server.ports[protocol]}",
        f"--metrics-url=http://127.0.0.1:{server.ports['metrics']}",
        f"--model={model}",
    ]


@pytest.fixture
def stress(server, capsys, tmp_path):
    def stress(model, *flags, protocol="http"):
        usual = ["--seed=1", "--duration=60", "--timeout=60", "--shrink-time=60"]
        status = main(
            [*target_flags(server, model, protocol), *usual, f"--save-dir={tmp_path}", *flags]
        )
        return status, "".join(capsys.readouterr())

    return stress


def saved_inputs(tmp_path):
    [caller] = json.loads((tmp_path / "stress-1.json").read_text())["callers"]
    return caller["inputs"][0]["data"]


@both
@pytest.mark.parametrize("model", ["every", "halves", "picky", "slow", "producer"])
def test_a_healthy_model_passes(stress, model, protocol):
    ranges = {"producer": ["--range=1:2"], "slow": ["--range=0:0.05"]}.get(model, [])
    status, output = stress(model, "--duration=0.25", *ranges, protocol=protocol)
    assert status == 0, output
    assert "nothing was left alive" in output


@both
def test_an_exception_is_found_shrunk_and_replayed(stress, protocol, tmp_path, capsys):
    status, output = stress("raises", "--range=-1000:1000", protocol=protocol)
    assert status == 1, output
    assert sorted(saved_inputs(tmp_path))[-1] == 101
    assert len(saved_inputs(tmp_path)) == 3
    assert "FAULT: server error" in output
    assert "\x1b" not in output
    assert "--seed=1" in output
    replay = shlex.split(output.partition("replay: tercet stress ")[2].splitlines()[0])
    assert main(replay) == 1
    assert "too \\x1b[2J big" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model", "protocol", "flags", "fault", "smallest"),
    [
        ("short", "http", ["--range=-9:0"], "has shape [1]; expected [2]", -7),
        ("breaks_off", "http", ["--range=0:9"], "an error in the stream", 5),
        ("breaks_off", "grpc", ["--range=0:9"], "gRPC INTERNAL", 5),
    ],
)
def test_a_fault_is_shrunk(stress, tmp_path, model, protocol, flags, fault, smallest):
    status, output = stress(model, *flags, protocol=protocol)
    assert status == 1, output
    assert fault in output
    assert saved_inputs(tmp_path)[-1] == smallest


def test_a_crash_is_no_overload_though_both_are_503(stress, tmp_path):
    status, output = stress("dies", "--shrink-time=0", "--callers=1")
    assert status == 1
    assert "died while running" in output
    assert max(saved_inputs(tmp_path)) > 0


def scenario(tmp_path, **caller):
    inputs = [{"name": "x", "datatype": "INT32", "shape": [1], "data": [1]}]
    content = json.dumps({"format": 1, "callers": [{"inputs": inputs, **caller}]}, indent=1)
    (tmp_path / "own.json").write_text(content, "utf-8-sig", newline="\r\n")
    return f"--replay={tmp_path / 'own.json'}"


def test_a_hang_is_waited_for_past_the_duration(stress):
    status, output = stress("hangs", "--range=1:1", "--duration=0.1", "--timeout=0.5")
    assert status == 1
    assert "FAULT: hang" in output


def test_a_hang_is_shrunk_and_then_given_the_whole_timeout(stress, tmp_path):
    status, output = stress("hangs", "--sizes=1:1", "--timeout=1", "--range=0:1", "--callers=1")
    assert status == 1
    assert "no response for 1 s" in output
    assert saved_inputs(tmp_path) == [1]


@both
def test_a_deadline_that_we_set_is_no_fault(stress, tmp_path, protocol):
    status, output = stress(
        "hangs", scenario(tmp_path, manner="deadline", ms=20), protocol=protocol
    )
    assert status == 0, output
    assert "1 expired" in output


def test_work_that_outlives_its_caller_is_a_fault(stress, tmp_path):
    status, output = stress("deaf", scenario(tmp_path, manner="hang_up", ms=700), "--timeout=1.5")
    assert status == 1
    assert "FAULT: left alive: request stress-" in output


def test_a_crash_that_no_caller_stays_to_see_is_a_fault(stress, tmp_path):
    status, output = stress("brittle", scenario(tmp_path, manner="hang_up", ms=700))
    assert status == 1
    assert "FAULT: crash" in output


def test_a_run_that_verified_nothing_does_not_pass(stress):
    status, output = stress("refuses", "--duration=0.2")
    assert status == 2
    assert "NO VERDICT" in output
    assert "HTTP 400: never" in output


@both
def test_what_cannot_be_reached_is_an_error(stress, server, protocol):
    status, output = stress("absent", protocol=protocol)
    assert status == 2
    assert "'absent' is not found" in output
    with socket.socket() as closed:  # Bound, so that nothing else can be listening there.
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        status, output = stress("slow", f"--url={protocol}://{address}")
        assert (status, "refused" in output) == (2, True)
        status, output = stress("slow", f"--metrics-url={address}", protocol=protocol)
        assert (status, "error: --metrics-url" in output) == (2, True)


def test_a_range_must_fit_the_model(stress):
    assert "no numeric input 'y'" in stress("raises", "--range=y=0:1")[1]
    assert "INT32, which has no value" in stress("raises", "--range=0.2:0.8")[1]


def test_ctrl_c_gives_the_counts_so_far_and_leaves_no_files(server, tmp_path):
    command = [*TERCET, "stress", *target_flags(server, "add_sub", "grpc"), "--duration=60"]
    env = {key: value for key, value in os.environ.items() if not key.startswith("HYPOTHESIS")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=env, **pipes) as process:
        assert "requests:" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=50)
    assert process.returncode == 130, errors
    assert "interrupted after" in output
    assert "Traceback" not in errors
    assert not list(tmp_path.iterdir())
