"""`tercet stress` judges the values of answers, and saves faults that fail on a fresh server."""

import json
import shlex
import socket
from contextlib import ExitStack

import pytest

from tercet.server.cli.stress import main
from tercet.server.lab.stress.scenario import Behavior, Caller, hang_ups
from tests.server.lab.test_stress import target_flags
from tests.support.repos import DECOUPLED, X_TO_Y, tensor, write_model
from tests.support.server import TERCET, serve

PRELUDE = """
import collections, itertools, random, time
from collections.abc import Iterator
import numpy as np, trio, tercet
"""
BATCHED = "max_batch_size: 8\ndynamic_batching { max_queue_delay_microseconds: 2000 }\n"
OVERLAPPING = 'parameters { key: "max_concurrency" value { string_value: "8" } }\n'
STALE = """
replies = collections.deque()

async def infer(x):
    replies.append(2 * x)
    await trio.sleep(0.01)
    return replies.popleft()
"""
LOSES_CONNECTIONS = """
free = ["a", "b"]

async def infer(x):
    connection = free.pop()
    await trio.sleep(0.01)
    free.append(connection)
    return x
"""
# It loses its connection only to a cancel that comes after some of its work.
LATE = """
free = ["a"]

async def infer(x):
    await trio.sleep(0.02)
    connection = free.pop()
    await trio.sleep(0.4)
    free.append(connection)
    return x
"""
FAULTY = {
    "stale": (X_TO_Y, STALE),
    "stale_once": (
        X_TO_Y,
        """
left_over = []

async def infer(x):
    left_over.append(x)
    await trio.sleep(0.01)
    total = np.float32([sum(each.sum() + 1 for each in left_over)])
    left_over.clear()
    return total
""",
    ),
    "shared_buffer": (
        X_TO_Y + OVERLAPPING,
        """
async def infer(x):
    global buffer
    buffer = x
    await trio.sleep(0.01)
    return buffer
""",
    ),
    "stale_stream": (
        X_TO_Y + DECOUPLED,
        """
pending = collections.deque()

async def infer(x):
    pending.extend(x)
    for _ in x:
        await trio.sleep(0.003)
        yield np.float32([pending.popleft()])
""",
    ),
    "stale_text": (None, STALE.replace("infer(x)", "infer(x: str) -> str")),
    "refuses_for_good": (
        X_TO_Y,
        LOSES_CONNECTIONS.replace(
            "    connection =",
            "    if not free: raise tercet.InferenceError('none')\n    connection =",
        ),
    ),
}
JUDGED = {
    "deterministic": (X_TO_Y, "async def infer(x):\n    await trio.sleep(0.002)\n    return x / 3"),
    "batched_floats": (
        X_TO_Y + BATCHED,
        "async def infer(x):\n    return x * np.float32(1 + 1e-4 * len(x))",
    ),
    "padded": (
        tensor("input", "x", dims="1") + tensor("output", "y") + BATCHED,
        """
async def infer(x):
    lengths = 1 + np.abs(x).astype(int) % 5
    return np.where(np.arange(lengths.max()) < lengths, x, -1).astype(np.float32)
""",
    ),
    "sequence": (
        X_TO_Y + "sequence_batching {}",
        """
totals = {}

async def infer(x, context: tercet.Context):
    sequence = context.parameters["sequence_id"]
    totals[sequence] = totals.get(sequence, 0) + x
    await trio.sleep(0.002)
    return totals.pop(sequence)
""",
    ),
    "stream": (
        X_TO_Y + DECOUPLED,
        """
async def infer(x):
    for part in np.array_split(x, random.randint(1, len(x))):
        yield part
""",
    ),
    "plain": (
        None,
        """
@tercet.batch(8)
def infer(text: list[str]) -> list[dict[str, float]]:
    return [{each: 1 + len(each) + 1e-6 * len(text)} for each in text]
""",
    ),
}
NOT_JUDGED = {
    "random": (X_TO_Y, "async def infer(x):\n    return np.random.rand(3).astype(np.float32)"),
    "running_total": (
        X_TO_Y,
        "calls = itertools.count()\nasync def infer(x):\n    return np.float32([next(calls) % 7])",
    ),
}
# It is the same for longer than the probes take to learn, and then differs now and then.
RARELY_RANDOM = """
calls = itertools.count(1)

async def infer(x):
    number = next(calls)
    return x + np.float32(1000 * (number > 40 and number % 11 == 0))
"""


def write(root, models):
    for name, (config, code) in models.items():
        write_model(root, name, config, PRELUDE + code)
    return root


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    others = {"rarely": (X_TO_Y + "max_batch_size: 1", RARELY_RANDOM), "late": (X_TO_Y, LATE)}
    models = FAULTY | JUDGED | NOT_JUDGED | others
    with serve(write(tmp_path_factory.mktemp("models"), models)) as server:
        yield server


@pytest.fixture
def stress(capsys, tmp_path):
    def stress(*flags):
        usual = ["--seed=1", "--range=-99:99", "--timeout=60", f"--save-dir={tmp_path}"]
        return main([*usual, *flags]), "".join(capsys.readouterr())

    return stress


def replaying(tmp_path, rounds, *manners):
    def caller(number, manner):
        inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [number]}]
        return {"inputs": inputs, "manner": manner, "ms": 5}

    callers = [caller(number, manner) for number, manner in enumerate(manners, 1)]
    content = {"format": 2, "rounds": rounds, "callers": callers}
    (tmp_path / "own.json").write_text(json.dumps(content))
    return f"--replay={tmp_path / 'own.json'}"


@pytest.mark.parametrize("model", FAULTY)
def test_a_wrong_answer_is_a_fault(server, stress, model):
    protocol = "grpc" if model == "stale_stream" else "http"
    status, output = stress(
        *target_flags(server, model, protocol), "--duration=120", "--shrink-time=0"
    )
    assert status == 1, output
    assert "FAULT: wrong answer: output " in output


@pytest.mark.parametrize("model", JUDGED | NOT_JUDGED)
def test_a_correct_model_passes_and_says_whether_it_was_judged(server, stress, model):
    status, output = stress(*target_flags(server, model), "--duration=1")
    assert status == 0, output
    assert ("lone requests differ" in output) == (model in NOT_JUDGED), output


def test_callers_hang_up_all_through_a_slow_models_work():
    played = [caller for [caller] in hang_ups({Caller(()): 1.6})]
    assert {caller.behavior for caller in played} == {Behavior.HANG_UP}
    assert sorted(caller.ms for caller in played) == list(range(100, 1600, 100))
    assert {caller.ms for [caller] in hang_ups({Caller(()): 0.0001})} == {1}


def test_the_shortest_run_cancels_and_a_run_with_no_cancel_says_so(server, stress, tmp_path):
    flags = target_flags(server, "deterministic")
    output = stress(*flags, replaying(tmp_path, 1, "wait", "wait"))[1]
    assert "NOT CHECKED what a cancel does" in output
    status, output = stress(*target_flags(server, "late"), "--duration=0.1")
    assert (status, "(a lone hang-up)" in output) == (1, True), output


def test_floats_are_held_to_the_tolerance(server, stress, tmp_path):
    flags = *target_flags(server, "batched_floats"), "--duration=120"
    status, output = stress(*flags, replaying(tmp_path, 5, "wait", "wait", "wait"))
    assert (status, "answers matched" in output) == (0, True), output
    status, output = stress(
        *flags, replaying(tmp_path, 999, "wait", "wait", "wait"), "--tolerance=0"
    )
    assert (status, "wrong answer" in output) == (1, True), output


def test_a_model_that_is_seldom_random_is_not_blamed(server, stress, tmp_path):
    flags = *target_flags(server, "rarely"), "--duration=120"
    status, output = stress(*flags, replaying(tmp_path, 30, "wait", "wait"))
    assert (status, "lone requests differ" in output) == (0, True), output


def test_harm_that_builds_up_is_saved_with_its_history(stress, tmp_path):
    root = write(tmp_path / "models", {"pool": (X_TO_Y, LOSES_CONNECTIONS)})
    for flags in (["--shrink-time=0"], [f"--replay={tmp_path / 'stress-1.json'}"]):
        with serve(root, quiet=True) as server:
            status, output = stress(*target_flags(server, "pool"), "--duration=120", *flags)
        assert (status, "pop from empty list" in output) == (1, True), output


@pytest.fixture
def own_server(tmp_path):
    """The flags with which `tercet stress` starts a server, on ports that stay reserved for it."""
    with ExitStack() as sockets:
        ports = []
        for _ in range(2):
            reserved = sockets.enter_context(socket.socket())
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            ports.append(reserved.getsockname()[1])
        command = [*TERCET, "serve", f"--model-repository={tmp_path / 'models'}", "--grpc-port=0"]
        command += [f"--http-port={ports[0]}", f"--metrics-port={ports[1]}"]
        urls = [f"--url=127.0.0.1:{ports[0]}", f"--metrics-url=127.0.0.1:{ports[1]}"]
        yield [*urls, "--model=pool", f"--server-command={shlex.join(command)}"]


def test_a_history_is_shrunk_across_restarts(stress, own_server, tmp_path):
    write(tmp_path / "models", {"pool": (X_TO_Y, LOSES_CONNECTIONS.replace("0.01", "0.05"))})
    status, output = stress(*own_server, "--duration=120", "--shrink-time=240")
    assert (status, "shrunk across restarts" in output) == (1, True), output
    saved = json.loads((tmp_path / "stress-1.json").read_text())
    scenarios = [*saved["history"], saved["callers"]]
    assert sum(caller["manner"] != "wait" for each in scenarios for caller in each) >= 2, output
    replay = shlex.split(output.partition("replay: tercet stress ")[2].splitlines()[0])
    assert stress(*replay, "--duration=120")[0] == 1
    status, output = stress(*own_server[:-1])  # No server has been left running.
    assert (status, "refused" in output) == (2, True), output


def test_a_server_command_that_cannot_work_says_why(server, stress, own_server):
    for flags, message in [
        ([*own_server, "--server-command=./absent"], "./absent: No such file"),
        ([*own_server, "--server-command=sh -c 'echo oops; exit 3'"], "status 3: oops"),
        ([*target_flags(server, "plain"), "--server-command=true"], "another server already"),
    ]:
        status, output = stress(*flags)
        assert (status, message in output) == (2, True), output
