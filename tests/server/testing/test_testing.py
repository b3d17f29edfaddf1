"""`tercet.testing`, with real host processes, used as a user's tests would use it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet import Code, InferenceError
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.testing import inputs, serve
from tests.support.repos import X_TO_Y, write_model

DOCS = Path(__file__).parents[3] / "docs/guides/testing.md"
ONE = {"x": np.ones(1, np.float32)}
NAP = """
import os, time
from pathlib import Path
import numpy as np, trio
from tercet import Context, InferenceError

async def infer(x, context: Context):
    if "refuse" in context.parameters:
        raise InferenceError("no thanks")
    if "note" in context.parameters:
        note = Path(context.parameters["note"])
        note.write_text("started")
        if "deaf" in context.parameters:
            time.sleep(600)
        try:
            await trio.sleep_forever()
        except trio.Cancelled:
            note.write_text("cancelled")
            raise
    return np.array([os.getpid()], np.float32)
"""
COUNT = """
import itertools
import numpy as np

async def infer(x):
    for number in itertools.count() if x[0] < 0 else range(int(x[0])):
        yield np.array([number], np.float32)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_model(root, "nap", X_TO_Y, NAP)
    write_model(root, "count", X_TO_Y + "model_transaction_policy { decoupled: true }", COUNT)
    with serve(root) as server:
        yield server


async def cancel_once_started(server, note, **parameters):
    async def call():
        await server.infer("nap", ONE, parameters={"note": str(note), **parameters})

    async with trio.open_nursery() as nursery:
        nursery.start_soon(call)
        while not note.exists() or not note.read_text():  # noqa: ASYNC110
            await trio.sleep(0.005)
        nursery.cancel_scope.cancel()


def test_models_are_loaded_once_for_all_examples(server):
    pids = set()

    @settings(max_examples=20)
    @given(inputs(server.config("nap")))
    def example(arrays):
        pids.add(trio.run(server.infer, "nap", arrays)["y"].item())
        trio.run(server.check)

    example()
    assert len(pids) == 1
    assert os.getpid() not in pids


async def test_a_cancel_scope_reaches_the_model(server, tmp_path):
    await cancel_once_started(server, tmp_path / "note")
    await server.check(within=60)
    assert (tmp_path / "note").read_text() == "cancelled"


async def test_work_left_alive_is_named_and_spoils_no_later_test(server, tmp_path):
    await cancel_once_started(server, tmp_path / "note", deaf=True)
    with pytest.raises(AssertionError, match=r"still alive after 0.1 s: .*'nap'.*client_left"):
        await server.check(within=0.1)
    assert (await server.infer("nap", ONE))["y"].shape == (1,)
    await server.check(within=60)


async def test_a_broken_invariant_is_reported_once(server, tmp_path, monkeypatch):
    # A scheduler that tells nobody of a cancel.
    monkeypatch.setattr(DynamicBatcher, "withdraw", lambda self, call: None)
    await cancel_once_started(server, tmp_path / "note")
    monkeypatch.undo()
    async with server.stream("count", ONE) as responses:
        assert [r["y"].item() async for r in responses] == [0]
    with pytest.raises(AssertionError, match="reach: request"):
        await server.check(within=0.1)
    await server.check(within=60)


@settings(max_examples=25)
@given(delays=st.lists(st.floats(0, 0.001), min_size=1, max_size=10))
async def test_a_cancelled_read_loses_no_response(server, delays):
    seen = []
    async with server.stream("count", {"x": np.float32([-1])}) as responses:
        for delay in delays:
            with trio.move_on_after(delay):
                seen.append((await anext(responses))["y"].item())
            with trio.testing.assert_checkpoints():
                seen.append((await anext(responses))["y"].item())
    assert seen == list(range(len(seen)))
    await server.check(within=60)


async def test_errors_say_whose_they_are(server):
    with pytest.raises(InferenceError, match="no thanks") as refused:
        await server.infer("nap", ONE, parameters={"refuse": True})
    assert refused.value.code is Code.INVALID_ARG
    with pytest.raises(InferenceError, match="'FP64', but model 'nap' expects 'FP32'"):
        await server.infer("nap", {"x": [1.0]})
    with pytest.raises(InferenceError, match="'absent' is not found"):
        await server.infer("absent", ONE)
    with pytest.raises(InferenceError, match="read it with `stream`"):
        await server.infer("count", ONE)
    with pytest.raises(TypeError, match="parameter 'p'"):
        await server.infer("nap", ONE, parameters={"p": [1]})


def test_leaving_ends_the_processes_and_the_server(tmp_path):
    write_model(tmp_path, "nap", X_TO_Y, NAP)
    with serve(tmp_path) as server:
        pid = int(trio.run(server.infer, "nap", ONE)["y"].item())
    assert not psutil.pid_exists(pid)
    with pytest.raises(trio.ClosedResourceError):
        trio.run(server.infer, "nap", ONE)


def test_a_repository_that_does_not_load_says_why(tmp_path):
    with pytest.raises(RuntimeError, match="cannot read"), serve(tmp_path / "absent"):
        pass
    with pytest.raises(RuntimeError, match="no models in"), serve(tmp_path):
        pass
    write_model(tmp_path, "bad", "\nmax_batch: 1", NAP)
    with pytest.raises(RuntimeError, match=r"config\.pbtxt:2"), serve(tmp_path):
        pass


def test_the_manuals_example_runs_in_a_users_own_folder(tmp_path):
    text = (DOCS.parents[2] / "README.md").read_text() + DOCS.read_text()
    for name, code in re.findall(r"```\w+\n# (\S+)\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    (tmp_path / "pytest.ini").write_text("[pytest]\ntrio_mode = true\n")
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error", "--hypothesis-profile=ci"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "3 passed" in result.stdout, result.stdout + result.stderr
    assert result.returncode == 0
