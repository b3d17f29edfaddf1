"""Loading, reloading and unloading while the server runs."""

import json
import shutil
import threading
from contextlib import contextmanager

import psutil
import pytest
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException

from tests.support import grpc
from tests.support.http import probe_body
from tests.support.repos import (
    X_TO_Y,
    step,
    write_chain,
    write_ensemble,
    write_identity,
    write_model,
    write_probe,
)
from tests.support.scripts import run_script, start_script, value_of, write_script_model
from tests.support.server import serve, wait_for

EXPLICIT = "--model-control-mode=explicit"
ADDS = """
import time
import triton_python_backend_utils as pb_utils
from journal import MODEL, is_open, note

class TritonPythonModel:
    def initialize(self, args):
        note("loading")
        while MODEL.startswith("slow") and not is_open("load"):
            time.sleep(0.002)

    def execute(self, requests):
        sums = (request.inputs()[0].as_numpy() + %s for request in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", y)]) for y in sums]
"""


def write_adder(root, name, amount, version=1):
    return write_model(root, name, 'backend: "python"\n' + X_TO_Y, ADDS % amount, version)


def amount_of(server, model):
    return server.http.infer(model, probe_body(x=[0])).data()[0]


def order(server, action, model, **parameters):
    path = f"/v2/repository/models/{model}/{action}"
    return server.http.send("POST", path, {"parameters": parameters})


def load(server, model, **parameters):
    answer = order(server, "load", model, **parameters).answer()
    assert answer.status == 200, answer.body


def rows(server, model):
    index = server.http.send("POST", "/v2/repository/index").answer().json
    return [row for row in index if row["name"] == model]


def state(server, model):
    return rows(server, model)[0].get("state")


@contextmanager
def steady_load(server, model):
    """Every request that four callers make meanwhile must succeed. Yields the amounts seen."""
    stop, amounts, failures = threading.Event(), set(), []

    def ask():
        while not stop.is_set():
            answer = server.http.infer(model, probe_body(x=[0]))
            amounts.add(answer.data()[0]) if answer.status == 200 else failures.append(answer.body)
            stop.wait(0.002)

    threads = [threading.Thread(target=ask) for _ in range(4)]
    for thread in threads:
        thread.start()
    try:
        yield amounts
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert failures == []


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("managed") / "models"
    write_script_model(root, "manager")
    write_adder(root.parent, "outside", 1)
    return root


@pytest.fixture(scope="module")
def server(root):
    log = root.parent / "events"
    flags = (EXPLICIT, "--load-model=manager", "--allow-model-upload", f"--event-log={log}")
    with serve(root, *flags) as server:
        yield server
        server.stop_and_trace(log)


@pytest.fixture(params=["http", "grpc"])
def client(request, server):
    over_http = triton_http.InferenceServerClient(f"127.0.0.1:{server.ports['http']}")
    with over_http, grpc.connect(server) as over_grpc:
        yield over_http if request.param == "http" else over_grpc


def test_tritons_clients_load_and_unload(server, root, client, name):
    write_adder(root, name, 1)
    assert rows(server, name) == [{"name": name}]
    client.load_model(name)
    assert amount_of(server, name) == 1
    assert rows(server, name) == [{"name": name, "version": "1", "state": "READY"}]
    assert name in str(client.get_model_repository_index())
    client.unload_model(name)
    assert not client.is_model_ready(name)
    wait_for(lambda: rows(server, name)[0].get("reason") == "unloaded")
    assert not psutil.pid_exists(server.events("loading", model=name)[0]["pid"])
    assert client.is_server_ready()
    with pytest.raises(InferenceServerException, match="failed to load 'nobody'"):
        client.load_model("nobody")


def test_files_can_be_uploaded(server, client, name):
    code = b"async def infer(x):\n    return x + 3\n"
    tensors = {
        kind: [{"name": tensor, "data_type": "TYPE_FP32", "dims": [-1]}]
        for kind, tensor in (("input", "x"), ("output", "y"))
    }
    config = json.dumps({"backend": "python"} | tensors)
    with pytest.raises(InferenceServerException, match="inside the model's folder"):
        client.load_model(name, config=config, files={"file:../1/model.py": code})
    client.load_model(name, config=config, files={"file:1/model.py": code})
    assert amount_of(server, name) == 3
    client.unload_model(name)


def test_a_config_override_lasts_until_the_next_load(server, root, name):
    write_identity(root, name)
    path = f"/v2/models/{name}/config"
    load(server, name)
    config = server.http.get(path).json | {"max_batch_size": 5}
    load(server, name, config=json.dumps(config))
    assert server.http.get(path).json["max_batch_size"] == 5
    assert order(server, "load", name, config='{"bogus": 1}').answer().status == 400
    assert server.http.get(path).json["max_batch_size"] == 5
    load(server, name)
    assert server.http.get(path).json["max_batch_size"] == 0


@pytest.mark.parametrize("name", ["..", "../outside", "..%2Foutside", "%2Ftmp", "a%00b"])
def test_a_name_cannot_leave_the_repository(server, name):
    assert order(server, "load", name).answer().status in (400, 404)
    upload = {"config": "{}", "file:1/model.py": ""}
    assert order(server, "load", name, **upload).answer().status in (400, 404)
    assert not server.events("loading", model="outside")


def test_a_reload_under_load_fails_no_request(server, root, name):
    write_adder(root, name, 1)
    write_chain(root, f"{name}_twice", name, name)
    load(server, f"{name}_twice")
    with steady_load(server, name) as alone, steady_load(server, f"{name}_twice") as twice:
        wait_for(lambda: alone and twice)
        write_adder(root, name, "(")
        answer = order(server, "load", name).answer()
        assert (answer.status, "SyntaxError" in answer.error) == (400, True)
        [row] = rows(server, name)
        assert (row["state"], "SyntaxError" in row["reason"]) == ("READY", True)
        assert "kept what was served" in server.output
        write_adder(root, name, 10)
        load(server, name)
        assert amount_of(server, name) == 10
        write_adder(root, name, 100, version=2)
        load(server, name)
        wait_for(lambda: 100 in alone and 200 in twice)
    assert twice <= {2, 20, 200}  # No request met two versions.
    assert "reason" not in rows(server, name)[-1]


def test_an_ensemble_brings_its_steps_and_can_take_them_away(server, root, name):
    write_adder(root, f"{name}_step", 1)
    write_chain(root, name, f"{name}_step")
    load(server, name)
    assert amount_of(server, name) == 1
    assert order(server, "unload", name, unload_dependents=True).answer().status == 200
    wait_for(lambda: state(server, f"{name}_step") == "UNAVAILABLE")


def test_an_ensembles_load_reports_a_step_that_failed(server, root, name):
    write_adder(root, inner := f"{name}_step", 1)
    write_chain(root, name, inner)
    load(server, name)
    (root / inner / "config.pbtxt").write_text("bogus: 1")
    answer = order(server, "load", name).answer()
    assert answer.status == 400
    assert f"load failed for model '{inner}'" in answer.error
    assert "bogus" in answer.error
    assert amount_of(server, name) == 1


def test_an_ensemble_takes_all_of_its_new_steps_at_once(server, root, name):
    first, slow = f"{name}_first", f"slow_{name}"
    write_adder(root, first, 1)
    write_chain(root, name, first)
    load(server, name)
    renamed = 'backend: "python"\n' + X_TO_Y.replace('"x"', '"z"')
    write_model(root, first, renamed, ADDS % 10)
    write_adder(root, slow, 100)
    steps = [step(first, "x", "t").replace('key: "x"', 'key: "z"'), step(slow, "t", "y")]
    write_ensemble(root, name, steps)
    pending = order(server, "load", name)
    wait_for(lambda: server.http.get(f"/v2/models/{first}").json["inputs"][0]["name"] == "z")
    assert amount_of(server, name) == 1
    server.let_go("load", slow)
    assert pending.answer().status == 200
    assert amount_of(server, name) == 110


def test_a_slow_load_blocks_nothing_and_goes_on_when_its_caller_leaves(server, root, name):
    write_adder(root, slow := f"slow_{name}", 1)
    write_identity(root, name)
    pending = order(server, "load", slow)
    pid = server.wait_event("loading", "", slow)["pid"]
    assert state(server, slow) == "LOADING"
    load(server, name)
    pending.hang_up()
    with grpc.connect(server) as client, pytest.raises(InferenceServerException, match="DEADLINE"):
        client.load_model(slow, client_timeout=0.1)
    server.let_go("load", slow)
    wait_for(lambda: state(server, slow) == "READY")
    assert amount_of(server, slow) == 1
    assert [event["pid"] for event in server.events("loading", model=slow)] == [pid]


def test_only_force_loads_unchanged_files_again(server, root, name):
    write_adder(root, inner := f"{name}_step", 1)
    write_chain(root, name, inner)
    for model, force, starts in [
        (name, False, 1),
        (inner, False, 1),
        (inner, True, 2),
        (name, True, 3),
    ]:
        load(server, model, force=force)
        assert len(server.events("loading", model=inner)) == starts
    assert "true or false" in order(server, "load", name, force="yes").answer().error


PINNED = """
import subprocess
from pathlib import Path
import helper
from journal import note

HERE = Path(__file__).parent
WEIGHTS = sum(float(file.read_text()) for file in HERE.glob("*.txt"))
with (HERE / "large.bin").open("rb") as file:
    WEIGHTS += 1000 * file.read(1)[0]
subprocess.run(["touch", HERE / "compiled.bin"])
note("loading")

async def infer(x):
    import late
    with (HERE / "requests.log").open("a") as log:
        log.write("served\\n")
    return x + WEIGHTS + helper.AMOUNT + late.AMOUNT
"""


def write_large(path, first):
    with path.open("wb") as file:
        file.write(bytes([first]))
        file.truncate(300 << 20)  # Sparse, and too large to copy.


def write_pinned(root, name):
    folder = write_model(root, name, X_TO_Y, PINNED)
    (folder / "helper.py").write_text("AMOUNT = 1")
    (folder / "late.py").write_text("AMOUNT = 10")
    (folder / "weights.txt").write_text("100")
    write_large(folder / "large.bin", 1)
    return folder


def crash(server, model):
    host = psutil.Process(server.events("loading", model=model)[-1]["pid"])
    replaced = server.output.count(f"replacing instance '{model}")
    host.kill()
    wait_for(lambda: server.output.count(f"replacing instance '{model}") > replaced)


def test_one_load_means_one_code(server, root, name):
    folder = write_pinned(root, name)
    load(server, name)
    (folder / "late.py").write_text("AMOUNT = 20")
    assert amount_of(server, name) == 1111
    (folder / "model.py").write_text(PINNED.replace("return x", "return 50000 + x"))
    (folder / "helper.py").write_text("AMOUNT = 2")
    (folder / "weights.txt").write_text("200")
    (folder / "more.txt").write_text("100")
    write_large(folder / "new.bin", 2)
    (folder / "new.bin").replace(folder / "large.bin")
    crash(server, name)
    assert amount_of(server, name) == 1111
    assert (folder / "requests.log").read_text() == "served\n" * 2
    load(server, name)
    (folder / "late.py").unlink()
    assert amount_of(server, name) == 52322
    shutil.rmtree(folder.parent)
    (root / name / "1").mkdir(parents=True)
    crash(server, name)
    assert amount_of(server, name) == 52322


def test_a_python_based_backend_is_part_of_the_load(tmp_path):
    (backend := tmp_path / "backends/adder").mkdir(parents=True)
    (backend / "model.py").write_text(ADDS % 1)
    shutil.copy(
        write_model(tmp_path / "models", "m", 'backend: "adder"' + X_TO_Y) / "journal.py", backend
    )
    with serve(tmp_path / "models", f"--backend-directory={backend.parent}") as server:
        (backend / "model.py").write_text(ADDS % 2)
        psutil.Process(server.events("loading")[0]["pid"]).kill()
        wait_for(lambda: len(server.events("loading")) == 2)
        assert amount_of(server, "m") == 1


def test_a_large_file_that_is_overwritten_is_never_served_as_the_old(server, root, name):
    folder = write_pinned(root, name)
    load(server, name)
    assert amount_of(server, name) == 1111
    crash(server, name)
    assert amount_of(server, name) == 1111
    assert f"the files of model '{name}'" not in server.output  # Its own files are no edit.
    write_large(folder / "large.bin", 2)
    crash(server, name)
    wait_for(lambda: "large.bin has been overwritten since the load" in server.output)
    assert server.http.infer(name, probe_body(x=[0])).status == 503
    load(server, name)
    assert amount_of(server, name) == 2111


def test_an_unload_cuts_a_load_short(server, root, name):
    write_adder(root, slow := f"slow_{name}", 1)
    pending = order(server, "load", slow)
    server.wait_event("loading", "", slow)
    assert order(server, "unload", slow).answer().status == 200
    assert "it was unloaded" in pending.answer().error


def test_an_unloaded_model_stays_for_a_parent_that_may_call_it(server, root, name):
    write_probe(root, name)
    load(server, name)
    held = f"call({name!r}, {name!r}, parameters={{{name!r}: 'hold'}}).exec()"
    pending = start_script(server, "manager", f"{held}; return seen(call({name!r}).exec())")
    server.wait_event("start", name)
    assert order(server, "unload", name).answer().status == 200
    assert state(server, name) == "UNLOADING"
    assert server.http.infer(name, probe_body()).status == 404
    server.let_go(name)
    assert value_of(pending) == [1]
    server.wait_event("finalize", "", name)


def test_a_model_can_load_and_unload_another(server, root, name):
    write_adder(root, name, 4)
    script = f"""
        before = pb_utils.is_model_ready({name!r})
        pb_utils.load_model({name!r})
        during = [pb_utils.is_model_ready({name!r}, "1"), seen(call({name!r}).exec())]
        pb_utils.unload_model({name!r})
        return [before, during, pb_utils.is_model_ready({name!r})]
    """
    assert run_script(server, "manager", script) == [False, [True, [5]], False]


def test_cycles_leave_nothing_behind(server, root, name):
    """`python -m tests.benchmarks.reload` runs 200, and measures memory too."""
    write_identity(root, name)
    process = psutil.Process(server.process.pid)

    def cycle():
        load(server, name)
        order(server, "unload", name).answer()
        wait_for(lambda: state(server, name) == "UNAVAILABLE")

    def held():
        sockets = len(process.net_connections("unix"))
        return (
            len(process.children(recursive=True)),
            sockets,
            process.num_fds(),
            server.metrics_text().count(name),
        )

    cycle()
    first = held()
    assert first[-1] == 0
    for _ in range(5):
        cycle()
    # A connection that its client has closed may stay open for a moment.
    wait_for(lambda: all(now <= then for now, then in zip(held(), first, strict=True)))


def test_without_explicit_mode_nothing_is_loaded_on_request(tmp_path):
    write_identity(tmp_path, "m")
    with serve(tmp_path) as server:
        for action in ("load", "unload"):
            answer = order(server, action, "m").answer()
            assert (answer.status, "--model-control-mode=explicit" in answer.error) == (503, True)
        assert state(server, "m") == "READY"


def test_uploads_are_off_by_default(tmp_path):
    with serve(tmp_path, EXPLICIT) as server:
        answer = order(server, "load", "m", config="{}", **{"file:1/model.py": ""}).answer()
        assert (answer.status, "--allow-model-upload" in answer.error) == (400, True)


def test_polling_follows_the_folder(tmp_path):
    write_adder(tmp_path, "m", 1)
    with serve(tmp_path, "--model-control-mode=poll", "--repository-poll-secs=0.05") as server:
        with steady_load(server, "m") as amounts:
            write_identity(tmp_path, "new")
            with (tmp_path / "m/1/model.py").open("w") as half_copied:
                half_copied.write(ADDS % "2")
                half_copied.flush()
                write_chain(tmp_path, "chain", "m")  # Nor does an ensemble load it as its step.
                wait_for(lambda: server.output.count("waiting until") == 2)
                half_copied.write("(")
            wait_for(lambda: "SyntaxError" in rows(server, "m")[0].get("reason", ""))
            assert state(server, "new") in ("LOADING", "READY")
            shutil.rmtree(tmp_path / "new")
            write_adder(tmp_path, "m", 3)
            wait_for(lambda: 3 in amounts)
        assert amounts == {1, 3}
        wait_for(lambda: server.http.get("/v2/models/new/ready").status == 400)


WRITES = """
import ctypes, logging, sqlite3
from pathlib import Path
from journal import note

HERE = Path(__file__).parent
logging.getLogger("mine").addHandler(logging.FileHandler(HERE / "open.log"))
libc = ctypes.CDLL(None)
compiled = libc.creat(bytes(HERE / "compiled.log"), 0o644)
(HERE / "cache").mkdir(exist_ok=True)
note("loading")

async def infer(x):
    logging.getLogger("mine").error("a request")
    libc.write(compiled, b"a request", 9)
    (HERE / "cache" / "last").write_text(str(x))
    with sqlite3.connect(HERE / "seen.db") as seen:
        seen.execute("create table if not exists seen (x)")
        seen.execute("insert into seen values (1)")
    seen.close()
    return x + %s
"""


def test_what_a_model_writes_in_its_folder_is_no_change(tmp_path):
    write_model(tmp_path, "m", X_TO_Y, WRITES % 1)
    with serve(tmp_path, "--model-control-mode=poll", "--repository-poll-secs=0.05") as server:
        with steady_load(server, "m") as amounts:
            wait_for(lambda: amounts)
            (tmp_path / "m/1/model.py").write_text(WRITES % 2)
            wait_for(lambda: 2 in amounts)
        # A reload of `m` would begin before that of a model that is written later.
        write_identity(tmp_path, "later")
        wait_for(lambda: "loaded model 'later'" in server.output)
        assert server.output.count("loading model 'm'") == 2
        assert "model 'm' has a change in '1/model.py'" in server.output


def test_a_file_that_another_program_writes_at_each_load_stops_counting(tmp_path):
    code = """
        import os, subprocess
        subprocess.run(["touch", os.path.dirname(__file__) + "/compiled.bin"])

        async def infer(x):
            return x
    """
    write_model(tmp_path, "m", X_TO_Y, code)
    with serve(tmp_path, "--model-control-mode=poll", "--repository-poll-secs=0.05") as server:
        wait_for(lambda: "writes '1/compiled.bin' at each load" in server.output)
        write_identity(tmp_path, "later")
        wait_for(lambda: "loaded model 'later'" in server.output)
        loads = server.output.count(" loading model 'm'")
        write_identity(tmp_path, "last")
        wait_for(lambda: "loaded model 'last'" in server.output)
        assert server.output.count(" loading model 'm'") == loads > 2
