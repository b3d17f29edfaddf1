"""`tercet worker` as a process, with hosts of its own, shared by two front ends."""

import os
import signal

import pytest

from tests.server.test_sequences import CONTROLS, ONE, SUMS, add, sequencing, start
from tests.server.workers.support import (
    Network,
    is_ready,
    wait_instances,
    worker,
    worker_port,
)
from tests.support import repos
from tests.support.http import probe_body
from tests.support.scripts import run_script, start_script, write_script_model
from tests.support.server import wait_for

TWO = "instance_group { count: 2 }\n"
MODELS = ("probe", "twice", "caller", "labelled", "sums")  # A worker offers them one by one.


@pytest.fixture(scope="module")
def shared(front, hasty, tmp_path_factory):
    """Its link to `hasty` can be broken, and starts so."""
    root = tmp_path_factory.mktemp("shared")
    probe = repos.write_probe(root, "probe", extra=repos.parameter("cancel_grace_ms", 20))
    with (probe / "model.py").open("a") as file:
        file.write(f"import os\nif os.path.exists('{root}.down'): raise RuntimeError('not now')")
    repos.write_chain(root, "twice", "probe", "probe")
    with (write_script_model(root, "caller") / "model.py").open("a") as file:
        file.write("note('loading', got=seen(call('twice', x=[5]).exec()))")
    labelled = repos.tensor("input", "x") + repos.tensor("output", "y", extra='label_filename: "l"')
    folder = repos.write_model(root, "labelled", labelled, "async def infer(x): return x")
    (folder.parent / "l").write_text("cat\r\ndog\r\n")
    repos.write_model(root, "sums", ONE + TWO + sequencing(CONTROLS % "UINT64"), SUMS)
    with Network(hasty.ports["workers"]) as network:
        network.cut()
        with worker(root, front, f"--connect={network.address}") as started:
            started.network, started.root = network, root
            wait_for(lambda: all(is_ready(front, model) for model in MODELS))
            yield started
            started.process.terminate()
            assert started.wait_exit() == 0
            assert front.events("finalize", model="probe")


@pytest.fixture
def both(shared, hasty):
    shared.network.mend()
    wait_for(lambda: all(is_ready(hasty, model) for model in MODELS))
    return shared


def test_instances_of_a_sequence_model_are_reassigned_when_their_sequences_end(
    front, hasty, shared
):
    wait_instances(front, "sums", 2)
    for sequence in (1, 2):  # One on each instance.
        add(front, "sums", sequence, 10, "S")
    shared.network.mend()
    wait_for(lambda: is_ready(hasty, "probe"))
    theirs = start(hasty, "sums", 1, 5, "S")
    hasty.wait_live(1, model="sums")
    assert [add(front, "sums", sequence, 1, "E") for sequence in (1, 2)] == [11, 11]
    assert theirs.answer().data() == [5]
    wait_instances(front, "sums", 1)
    assert add(front, "sums", 1, 100, "S") == 100  # The same id is another sequence here.
    assert (add(hasty, "sums", 1, 1, "E"), add(front, "sums", 1, 1, "E")) == (6, 101)


def test_a_workers_ensemble_runs_on_each_front_end(front, hasty, both):
    for server in (front, hasty):
        assert server.http.infer("twice", probe_body(x=[3])).data() == [3]


def test_a_model_that_is_loading_can_call_one_of_the_same_worker(front, shared):
    assert front.events("loading")[0]["got"] == [5]


def test_labels_come_with_the_model(front, shared):
    outputs = [{"name": "y", "parameters": {"classification": 1}}]
    [best] = front.http.infer("labelled", probe_body(x=[1, 2]) | {"outputs": outputs}).data()
    assert best.endswith(":1:dog")


def test_a_call_goes_through_the_front_end_whose_request_it_is_for(front, hasty, both):
    for server in (front, hasty):
        before = server.metric("nv_inference_count", model="probe")
        assert run_script(server, "caller", "return seen(call('probe').exec())") == [1]
        assert server.metric("nv_inference_count", model="probe") == before + 1


def test_a_front_end_that_goes_takes_its_work_calls_and_sequences_with_it(front, hasty, both, name):
    add(hasty, "sums", 77, 1, "S")
    script = f"""
        made = call('probe', {name!r}, parameters={{'probe': 'ignore'}})
        note('told', {name!r}, **seen(made.exec()))
    """
    pending = start_script(hasty, "caller", script)
    front.wait_event("start", name)
    both.network.break_all()
    assert pending.answer().status == 503
    assert front.wait_event("told", name)["code"] == "UNAVAILABLE"
    assert front.wait_event("ended", "77")["why"] == "cancelled"
    assert front.wait_event("interrupted", name)  # The worker enforces `cancel_grace_ms` itself.
    assert front.http.infer("probe", probe_body()).status == 200
    both.wait_output("cancelled its work")


def test_a_stubborn_model_is_replaced_and_other_front_ends_lose_nothing(front, hasty, both, name):
    stuck = front.http.start("probe", probe_body(name, probe="stubborn"))
    pid = front.wait_event("start", name)["pid"]
    other = hasty.http.start("probe", probe_body(f"{name} other"))
    hasty.wait_live(1, model="probe")
    stuck.hang_up()
    assert other.answer().status == 200
    assert front.wait_event("start", f"{name} other")["pid"] != pid
    assert front.metric("tercet_instance_restarts", model="probe") == 1


def test_a_model_whose_process_cannot_come_back_refuses_work_until_it_can(front, shared, name):
    front.http.infer("probe", probe_body(name))
    (down := shared.root.with_suffix(".down")).touch()
    os.kill(front.wait_event("start", name)["pid"], signal.SIGKILL)
    wait_for(lambda: b"not now" in front.http.infer("probe", probe_body()).body)
    down.unlink()
    wait_for(lambda: front.http.infer("probe", probe_body()).status == 200)


def test_a_new_version_takes_over_and_the_old_comes_back_when_it_leaves(front, both, tmp_path):
    repos.write_model(tmp_path, "probe", None, "async def infer(x): return x * 2", version=2)
    (tmp_path / "probe/config.pbtxt").write_text(repos.X_TO_Y)
    with worker(tmp_path, f"--connect={worker_port(front)}") as newer:
        wait_for(lambda: front.http.infer("probe", probe_body()).data() == [2])
        newer.process.terminate()
        wait_for(lambda: front.http.infer("probe", probe_body()).data() == [1])
        assert newer.wait_exit() == 0


def test_a_model_that_fails_to_load_stops_the_worker_before_it_offers_any(front, tmp_path):
    repos.write_model(tmp_path, "broken", "max_batch_size: many")
    repos.write_chain(tmp_path, "unoffered", "broken")
    with worker(tmp_path, front) as started:
        assert started.wait_exit() == 1
        assert "config.pbtxt:1" in started.output
    assert "unoffered" not in front.output


def test_a_second_signal_cancels_what_is_left_and_models_still_finalize(front, tmp_path, name):
    repos.write_probe(tmp_path, "signalled")
    with worker(tmp_path, front, "--exit-timeout-secs=3600") as started:
        wait_instances(front, "signalled", 1)
        held = front.http.start("signalled", probe_body(name, signalled="hold"))
        front.wait_event("start", name)
        started.process.terminate()
        wait_for(lambda: not is_ready(front, "signalled"))
        started.process.send_signal(signal.SIGINT)
        assert (held.answer().status, started.wait_exit()) == (503, 0)
    assert front.events("finalize", model="signalled")


def test_a_signal_ends_a_load(front, tmp_path):
    code = "import time\nprint('still loading')\ntime.sleep(3600)"
    repos.write_model(tmp_path, "endless", repos.X_TO_Y, code)
    with worker(tmp_path, front) as started:
        started.wait_output("still loading")
        started.process.terminate()
        assert started.wait_exit() == 0


def test_a_wrong_token_ends_a_load(front, tmp_path):
    repos.write_model(tmp_path, "endless", repos.X_TO_Y, "import time\ntime.sleep(3600)")
    with worker(tmp_path, front, env={"TERCET_WORKER_TOKEN": "not the front end's"}) as started:
        assert started.wait_exit() == 1
        assert "different tokens" in started.output
