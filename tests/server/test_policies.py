"""A user's cancel policy and queue order on a real server, proved by what the models saw."""

import json
import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import trio

import tercet
from tests.support import grpc, repos
from tests.support.http import probe_body
from tests.support.server import serve, wait_for

PAGE = (Path(__file__).parents[2] / "docs/explanation/simulator.md").read_text()
[MANUALS] = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
# This policy lets work go on until the file `stop` exists, and fails for inputs of eight bytes.
OWN = """
from pathlib import Path

class UntilTold:
    def stops(self, moment, request, now):
        if request.size == 8:
            raise RuntimeError("this policy is broken")
        if moment is Moment.TIMER:
            with Path(__file__).with_name("asked").open("a") as file:
                file.write("x")
        return Path(__file__).with_name("stop").exists() or AskAgain(now + 0.01)
"""
DEAF = """
    import time
    from journal import note

    def infer(x):
        note("start")
        while True:
            time.sleep(0.001)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policies")
    (folder / "mine.py").write_text(MANUALS + OWN)
    root = folder / "models"
    repos.write_probe(root, "native", "native")
    repos.write_probe(root, "after", "native")
    repos.write_probe(root, "producer", "producer")
    repos.write_chain(root, "chain", "native", "after")
    return folder


@pytest.fixture(scope="module")
def shared(folder):
    mine, log = folder / "mine.py", folder / "events.jsonl"
    flags = [f"--cancel-policy={mine}:UntilTold", f"--queue-order={mine}:SmallestFirst"]
    with serve(folder / "models", *flags, f"--event-log={log}") as server:
        yield server
        # The drain ends deserted work, which would otherwise hold the exit.
        (folder / "stop").unlink(missing_ok=True)
        over_http(server, "native", "last", {"native": "hold"})
        wait_until_deserted(folder, "last")
        server.stop_and_trace(log)
        assert server.events("cancelled", "last")


@pytest.fixture
def server(shared, folder):
    (folder / "stop").unlink(missing_ok=True)
    (folder / "asked").write_text("")
    yield shared
    shared.wait_live(0)


def wait_until_deserted(folder, name):
    def is_deserted():
        lines = (folder / "events.jsonl").read_text().split("\n")[:-1]
        events = [json.loads(line) for line in lines]
        numbers = [event["request"] for event in events if event.get("id") == name]
        return any(e.get("event") == "deserted" and e["request"] in numbers for e in events)

    wait_for(is_deserted, "the desertion")


def over_http(server, model, name, parameters, route="infer", x=(1.0,)):
    pending = server.http.start(model, probe_body(name, x, **parameters), route=route)
    server.wait_event("start", name)
    pending.hang_up()


def over_events(server, model, name, parameters):
    over_http(server, model, name, parameters, "infer_stream")


def over_grpc(server, model, name, parameters, style=grpc.cancel_future):
    request = grpc.probe(model, name, **parameters)
    steps = style(grpc.address(server), request, lambda: server.wait_event("start", name))
    with closing(steps):
        next(steps)


def over_grpc_stream(server, model, name, parameters):
    over_grpc(server, model, name, parameters, grpc.stop_stream)


WAYS = [over_http, over_events, over_grpc, over_grpc_stream]


@pytest.mark.parametrize("leave", WAYS)
def test_work_goes_on_until_the_policys_timer_stops_it(server, folder, name, leave):
    leave(server, "native", name, {"native": "hold"})
    wait_for(lambda: len((folder / "asked").read_text()) >= 5, "the timer")
    assert not server.events("cancelled", name)
    (folder / "stop").touch()
    assert server.wait_event("cancelled", name)


@pytest.mark.parametrize("leave", WAYS)
def test_a_deserted_ensemble_goes_on_to_its_next_step(server, folder, name, leave):
    leave(server, "chain", name, {"native": "hold"})
    wait_until_deserted(folder, name)
    server.let_go(name)
    assert server.wait_event("end", name, "after")


@pytest.mark.parametrize("leave", [over_events, over_grpc_stream])
def test_a_deserted_stream_never_waits_for_its_reader(server, name, leave):
    leave(server, "producer", name, {"count": 300, "size": 1 << 16})
    assert server.wait_event("end", name)


def test_a_deadline_ends_deserted_work(server, folder, name):
    over_http(server, "native", name, {"native": "hold", "deadline_ms": 3000})
    assert server.wait_event("cancelled", name)


def test_a_policy_that_raises_harms_no_other_request(server, folder, name):
    over_http(server, "producer", f"{name}-other", {"hold": True}, "infer_stream")
    wait_until_deserted(folder, f"{name}-other")
    for each in (f"{name}-1", f"{name}-2"):
        over_http(server, "native", each, {"native": "hold"}, x=(1.0, 2.0))
        server.wait_event("cancelled", each)
    assert server.http.infer("native", probe_body()).status == 200
    server.let_go(f"{name}-other")
    assert server.wait_event("end", f"{name}-other")
    logged = r"mine\.py:\d+: UntilTold failed: RuntimeError: this policy is broken"
    assert len(wait_for(lambda: re.findall(logged, server.output))) == 1


def test_the_queue_order_decides_who_goes_next(server, name):
    pending = [server.http.start("native", probe_body(name, native="hold"))]
    server.wait_event("start", name)
    for size in (5, 3, 4):
        pending.append(server.http.start("native", probe_body(f"{name}-{size}", [1.0] * size)))
        server.wait_live(len(pending))
    server.let_go(name)
    assert {each.answer().status for each in pending} == {200}
    assert [event["id"][-1] for event in server.events("start")[-3:]] == list("345")


def test_enforced_interrupts_a_model_that_sets_no_grace(tmp_path):
    repos.write_model(tmp_path, "deaf", repos.X_TO_Y, DEAF)
    with serve(tmp_path, "--cancel-policy=enforced") as server:
        over_http(server, "deaf", "", {})
        server.wait_live(0)
        assert server.metric("nv_inference_request_failure", reason="CANCELED") == 1


async def test_open_server_takes_a_policy(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TERCET_TEST_JOURNAL", str(journal := tmp_path / "journal"))
    journal.touch()
    repos.write_probe(tmp_path / "models", "native", "native")

    async def noted(event):
        await trio.to_thread.run_sync(wait_for, lambda: f'"{event}"' in journal.read_text())

    async def call(client):
        await client.infer("native", {"x": np.ones(1, "float32")}, parameters={"native": "hold"})

    async with tercet.open_engine(tmp_path / "models", cancel_policy="none") as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(call, client)
            await noted("start")
            nursery.cancel_scope.cancel()
        (tmp_path / "go-all-").touch()
        await noted("end")
    assert "cancelled" not in journal.read_text()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"cancel_policy": "structure"}, "did you mean structured"),
        ({"cancel_policy": "gone.py:P"}, "No such file"),
        ({"cancel_policy": "mine.py:SmallestFirst"}, "with a method `stops`"),
        ({"cancel_policy": "late.py:P"}, "late.py:2: `P.stops` cannot be async"),
        ({"queue_order": "lifo"}, "unknown name 'lifo'"),
    ],
)
async def test_a_mistake_is_refused_before_anything_loads(folder, monkeypatch, settings, expected):
    monkeypatch.chdir(folder)
    (folder / "late.py").write_text("class P:\n    async def stops(self, *_): ...\n")
    with pytest.raises(ValueError, match=expected):
        async with tercet.open_engine(**settings):
            pass
