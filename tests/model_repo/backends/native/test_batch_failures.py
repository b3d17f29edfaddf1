"""Requests that share a call of a native model do not share its failure, nor each other's rows."""

import pytest

from tests.support.http import probe_body
from tests.support.repos import X_TO_Y, tensor, write_model
from tests.support.scripts import start_bytes
from tests.support.server import serve, wait_for

PICKY = """
import trio
import tercet
from journal import is_open, note

async def infer(x, context: tercet.Context):
    note("call", context.parameters["test"], rows=x.ravel().tolist())
    rows = x.ravel().tolist()
    x *= 10
    while context.parameters.get("hold") and not is_open(context.parameters["test"]):
        await trio.sleep(0.002)
    if -1 in rows:
        raise tercet.InferenceError("corrupt")
    if -2 in rows:
        async with trio.open_nursery():
            raise KeyError("unexpected")
    return x
"""
SHOUT = """
import numpy as np
from numpy.typing import NDArray
from journal import note

async def infer(x: NDArray[np.str_]):
    note("call", rows=x.ravel().tolist())
    return x + "!"
"""
SUMS = """
import numpy as np
import tercet
from journal import note

totals = np.zeros((4, 1), np.float32)

async def infer(x, start, ready, context: tercet.Context):
    rows, real = totals[: len(x)], ready == 1
    assert set(ready.flat) <= {1, 7} and real.sum() == len(context.request_ids) == 1
    note("call", sequence=context.parameters["sequence_id"])
    rows[start == 1] = 0
    rows[real] += x[real]
    return rows
"""
BY_ID = """
import numpy as np
import tercet

totals = {}

async def infer(x, context: tercet.Context):
    if x.max() > 1000:
        raise tercet.InferenceError("too large")
    key = %s
    totals[key] = totals.get(key, 0) + x[0, 0]
    return np.full_like(x, totals[key])
"""
BY_ROW = """
import numpy as np
import tercet

totals = np.zeros((4, 1), np.float32)

async def infer(x, context: tercet.Context):
    if context.parameters.get("sequence_end"):
        print("finished", context.parameters["sequence_id"])
    totals[: len(x)] += x
    return totals[: len(x)]
"""
LENGTHS = """
import numpy as np
from numpy.typing import NDArray
from journal import note

totals = np.zeros((4, 1), np.float32)

async def infer(x: NDArray[np.str_]):
    note("call", rows=x.ravel().tolist())
    if "raise" in x:
        raise ValueError("refused")
    totals[: len(x)] += np.vectorize(len)(x)
    return totals[: len(x)]
"""
LONG = "max_queue_delay_microseconds: 60000000"


def batching(size):
    return f"max_batch_size: {size} dynamic_batching {{ {LONG} }}"


def in_rows(size, controls=""):
    return f"""max_batch_size: {size} sequence_batching {{
        max_sequence_idle_microseconds: 60000000 {controls}
        direct {{ {LONG} minimum_slot_utilization: 1 }} }}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("batches")
    text = tensor("input", "x", "STRING")
    write_model(root, "picky", X_TO_Y + batching(8), PICKY)
    write_model(root, "shout", text + tensor("output", "y", "STRING") + batching(4), SHOUT)
    controls = """control_input [
        { name: "start" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } },
        { name: "ready" control { kind: CONTROL_SEQUENCE_READY int32_false_true: [7, 1] } } ]"""
    write_model(root, "sums", X_TO_Y + in_rows(2, controls), SUMS)
    write_model(root, "by_row", X_TO_Y + in_rows(2), BY_ROW)
    write_model(root, "by_id", X_TO_Y + in_rows(2), BY_ID % 'context.parameters.get("sequence_id")')
    write_model(
        root, "by_copy", X_TO_Y + in_rows(2), BY_ID % '{**context.parameters}["sequence_id"]'
    )
    write_model(root, "lengths", text + tensor("output", "y") + in_rows(3), LENGTHS)
    with serve(root, f"--event-log={root / 'events'}") as server:
        yield server
        server.stop_and_trace(root / "events")


def start_rows(server, values, **parameters):
    bodies = [probe_body(x=[value], shape=[1, 1], **parameters) for value in values]
    return [server.http.start("picky", body) for body in bodies]


def outcomes(pending):
    answers = [request.answer() for request in pending]
    return [answer.data()[0] if answer.status == 200 else answer.status for answer in answers]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2, 3, -1, 5, 6, 7, 8], [10, 20, 30, 400, 50, 60, 70, 80]),
        ([-2, 2, 3, 4, 5, -1, 7, 8], [500, 20, 30, 40, 50, 400, 70, 80]),
        ([-1] * 8, [400] * 8),
    ],
)
def test_only_the_guilty_requests_fail(server, values, expected):
    before = server.metric("nv_inference_request_success", model="picky")
    assert outcomes(start_rows(server, values, test="guilty")) == expected
    succeeded = server.metric("nv_inference_request_success", model="picky") - before
    assert succeeded == sum(value > 0 for value in values)


def test_one_bad_row_costs_two_calls_for_each_halving(server):
    outcomes(start_rows(server, [1, 2, 3, -1, 5, 6, 7, 8], test="cost"))
    sizes = sorted(len(call["rows"]) for call in server.events("call", "cost"))
    assert sizes == [1, 1, 2, 2, 4, 4, 8]


def test_a_request_that_has_left_is_not_run_again(server):
    *staying, leaving = start_rows(server, [-1, 2, 3, 4, 5, 6, 7, 8], test="left", hold=True)
    server.wait_event("call", "left")
    leaving.hang_up()
    wait_for(
        lambda: server.metric("nv_inference_request_failure", model="picky", reason="CANCELED")
    )
    server.let_go("left")
    assert outcomes(staying) == [400, 20, 30, 40, 50, 60, 70]
    assert sum(8 in call["rows"] for call in server.events("call", "left")) == 1
    server.wait_live(0, model="picky")


def test_text_is_checked_before_it_is_joined(server):
    pending = [start_bytes(server, "shout", text) for text in (b"a", b"\xff", b"b", b"\xfe")]
    assert outcomes(pending) == ["a!", 400, "b!", 400]
    assert [sorted(call["rows"]) for call in server.events("call", model="shout")] == [["a", "b"]]


def add_to_sums(server, model, values, **flags):
    """The first value's sequence gets the first row."""
    pending = []
    for number, value in enumerate(values, 1):
        if pending:
            server.wait_live(len(pending), model=model)
        body = probe_body(x=[value], shape=[1, 1], sequence_id=number, **flags)
        pending.append(server.http.start(model, body))
    answers = outcomes(pending)
    server.wait_live(0, model=model)
    return answers


@pytest.mark.parametrize("model", ["sums", "by_row", "by_id"])
def test_a_model_with_a_context_keeps_sequences_apart(server, model):
    assert add_to_sums(server, model, [100, 200], sequence_start=True) == [100, 200]
    assert add_to_sums(server, model, [1, 2], sequence_end=True) == [101, 202]
    if model == "sums":
        calls = server.events("call", model=model)
        assert sorted(call["sequence"] for call in calls) == [1, 1, 2, 2]


def test_a_model_that_keeps_state_by_id_never_answers_from_a_row_of_zeros(server):
    assert add_to_sums(server, "by_copy", [9999, 200], sequence_start=True) == [400, 503]
    assert add_to_sums(server, "by_copy", [100, 200], sequence_end=True) == [100, 200]


def test_sequences_keep_their_rows_past_bad_text_and_never_run_twice(server):
    def add(texts, **flags):
        numbered = enumerate(texts, 1)
        return outcomes(
            [start_bytes(server, "lengths", text, sequence_id=n, **flags) for n, text in numbered]
        )

    assert add([b"a", b"bb", b"ccc"], sequence_start=True) == [1, 2, 3]
    assert add([b"\xff", b"b", b"c"]) == [400, 3, 4]
    assert add([b"a", b"\xff", b"c"]) == [2, 400, 5]
    assert add([b"a", b"raise", b"c"], sequence_end=True) == [500] * 3
    assert len(server.events("call", model="lengths")) == 4
