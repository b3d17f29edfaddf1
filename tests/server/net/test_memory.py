"""The server's own process stays within its budgets. `-rP` shows by how much it grows."""

import gzip
import json
import select
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import repos
from tests.support.http import given, probe_body
from tests.support.server import serve, wait_for
from tests.support.usage import MIB, cpu, growth, wait_until_quiet

LIMITS = (f"--http-max-input-size={16 * MIB}", f"--max-request-bytes={64 * MIB}")
MOST_GROWTH = 200
PATHS = {"fast path": "infer", "hypercorn": "infer?path=slow"}
LARGE = """
import numpy as np
import trio
import journal

Y = np.random.default_rng(0).random(2 << 20, np.float32)

async def infer(x):
    if x[0] < 0:
        journal.note("start", "gate")
        while not journal.is_open("gate"):
            await trio.sleep(0.01)
    return Y if x[0] > 0 else x
"""
MANY = """
import numpy as np
import trio
import journal

async def infer(x):
    while not journal.is_open("many"):
        await trio.sleep(0.01)
    return np.broadcast_to(x[:, :1] if x.ndim == 2 else x, (*x.shape[:-1], 2 << 20))
"""


def ask_large(x=1, *, binary=True):
    return {"inputs": [given("x", [x])], "parameters": {"binary_data_output": binary}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("memory")
    repos.write_probe(root, "probe")
    repos.write_model(root, "large", repos.X_TO_Y, LARGE)
    repos.write_model(root, "first", repos.X_TO_Y, "async def infer(x):\n    return x[:1]\n")
    repos.write_chain(root, "chain", "large")
    rows = "max_batch_size: 64 dynamic_batching { max_queue_delay_microseconds: 1000000 }"
    repos.write_model(root, "batched", repos.X_TO_Y + rows, MANY)
    repos.write_model(
        root, "parallel", repos.X_TO_Y + repos.parameter("max_concurrency", 128), MANY
    )
    return root


@pytest.fixture(scope="module")
def shared(root):
    with serve(root, *LIMITS) as server:
        yield server


@pytest.fixture
def server(shared):
    yield shared
    shared.wait_live(0)
    wait_until_quiet(shared)


def queue_behind_a_gate(server, count, model, body, headers=None, route="infer"):
    (server.folder / "go-all-gate").unlink(missing_ok=True)
    gate = server.http.start("large", ask_large(-1))
    server.wait_live(1)
    pending = [server.http.start(model, body, headers, route) for _ in range(count)]
    server.wait_live(count + (model == "large"), model=model)
    server.let_go("gate")
    assert gate.answer().status == 200
    return pending


def answered(pending):
    return select.select([each.connection.sock for each in pending], [], [], 0)[0]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_sixty_large_bodies(server, path, encoding):
    body = json.dumps(probe_body(x=[0.1234] * (15 * MIB // 8))).encode()
    body = gzip.compress(body) if encoding == "gzip" else body

    def send(_):
        return server.http.infer("first", body, {"Content-Encoding": encoding}, PATHS[path])

    with growth(server) as grown, ThreadPoolExecutor(60) as pool:
        answers = list(pool.map(send, range(60)))
    assert grown.mib < MOST_GROWTH
    assert {answer.status for answer in answers} == {200, 503}
    assert all("try again" in a.error or "queue" in a.error for a in answers if a.status == 503)


@pytest.mark.parametrize("path", PATHS)
def test_a_queued_request_does_not_keep_its_body(server, path, name):
    held = server.http.start("probe", probe_body(name, probe="hold"))
    server.wait_event("start", name)
    body = gzip.compress(json.dumps(probe_body()).encode() + b" " * (15 * MIB))
    pending = []
    with growth(server) as grown:
        for count in range(2, 8):
            pending += [server.http.start("probe", body, {"Content-Encoding": "gzip"}, PATHS[path])]
            server.wait_live(count)
    assert grown.more < 64
    server.let_go(name)
    assert {each.answer().status for each in [held, *pending]} == {200}


@pytest.mark.parametrize(
    ("model", "binary", "route", "headers"),
    [
        ("large", True, "infer", {}),
        ("large", True, "infer?path=slow", {}),
        ("chain", True, "infer", {}),
        ("large", False, "infer", {}),
        ("large", False, "infer", {"Accept-Encoding": "gzip"}),
        ("large", False, "infer_stream", {}),
    ],
)
def test_a_hundred_answers_that_nobody_reads(server, model, binary, route, headers):
    with growth(server) as grown:
        pending = queue_behind_a_gate(server, 100, model, ask_large(binary=binary), headers, route)
        wait_for(lambda: answered(pending))
        wait_until_quiet(server, 0.5)
    assert grown.mib < MOST_GROWTH
    assert server.http.infer("probe", probe_body()).status == 200  # Other models go on.
    for each in pending:
        each.hang_up()


@pytest.mark.parametrize("model", ["batched", "parallel"])
def test_answers_that_are_ready_together_wait_in_the_models_process(server, model):
    (server.folder / "go-all-many").unlink(missing_ok=True)
    shape = [1, 1] if model == "batched" else [1]
    bodies = [ask_large(number) for number in range(64)]
    with growth(server) as grown:
        for body in bodies:
            body["inputs"][0]["shape"] = shape
        pending = [server.http.start(model, body) for body in bodies]
        server.wait_live(64)
        server.let_go("many")
        wait_for(lambda: answered(pending))
        wait_until_quiet(server, 0.5)
        with ThreadPoolExecutor(64) as pool:  # Callers that read in the end lose nothing.
            ends = list(pool.map(lambda each: each.answer().body[-4:], pending))
    assert grown.mib < MOST_GROWTH
    assert ends == [struct.pack("<f", number) for number in range(64)]


@pytest.mark.parametrize("route", [*PATHS.values(), "infer_stream"])
def test_callers_that_leave_while_their_answers_are_encoded_leave_nothing(server, route):
    with growth(server) as grown:
        for _ in range(15):
            began = cpu(server)
            pending = server.http.start("large", ask_large(binary=False), route=route)
            wait_for(lambda: cpu(server) > began + 0.03)  # noqa: B023
            pending.hang_up()
    assert grown.more < 80


def test_no_answer_is_lost_to_callers_that_read_late(server):
    pending = queue_behind_a_gate(server, 30, "large", ask_large())
    wait_for(lambda: len(answered(pending)) >= 8)
    wait_until_quiet(server)
    time.sleep(1.1)  # Only then do the readers count as stalled.
    refused = server.http.infer("large", ask_large(0))
    assert (refused.status, "waiting to be read" in refused.error) == (503, True)
    with ThreadPoolExecutor(30) as pool:
        answers = list(pool.map(lambda each: each.answer(), pending))
    assert {(answer.status, len(answer.body) // MIB) for answer in answers} == {(200, 8)}


def test_stalled_readers_are_closed_and_the_queue_goes_on(root):
    with serve(root, *LIMITS, "--slow-reader-timeout-secs=0.5") as server:
        *stalled, last = queue_behind_a_gate(server, 20, "large", ask_large())
        assert last.answer().status == 200
        for each in stalled:
            each.hang_up()


@pytest.mark.parametrize("path", PATHS)
def test_only_the_first_stalled_readers_get_a_whole_timeout(root, path):
    with serve(root, *LIMITS, "--slow-reader-timeout-secs=2") as server:
        stalled = queue_behind_a_gate(server, 40, "large", ask_large(), route=PATHS[path])
        wait_for(lambda: len(answered(stalled)) > 12)  # The first have been closed.
        time.sleep(1.1)  # The next have stalled, and would have this one refused.
        assert server.http.infer("large", ask_large(0)).status == 200
        for each in stalled:
            each.hang_up()


@pytest.mark.parametrize("where", ["id", "value", "names"])
def test_ids_and_parameters_count_in_the_queue(server, where, name):
    held = server.http.start("probe", probe_body(name, probe="hold"))
    server.wait_event("start", name)
    body = {
        "id": probe_body("i" * 15 * MIB),
        "value": probe_body(note="v" * 15 * MIB),
        "names": probe_body(**{f"{number:01000}": 1 for number in range(14_000)}),
    }[where]
    queued = []
    with growth(server) as grown:
        for _ in range(1 if where == "id" else 2):  # An id counts again for its response.
            queued.append(server.http.start("probe", body))
            server.wait_live(1 + len(queued))
        refused = server.http.infer("probe", body)
    assert (refused.status, "--max-request-bytes" in refused.error) == (503, True)
    assert grown.mib < MOST_GROWTH
    for each in queued:
        each.hang_up()
    server.wait_live(1)
    server.let_go(name)
    assert held.answer().status == 200
