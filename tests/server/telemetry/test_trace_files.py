"""Triton's trace files. The files and their names are those that a real Triton writes."""

import json
import shutil
import time
from contextlib import suppress
from pathlib import Path

import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tercet.server.extensions.trace_settings import TraceSettings
from tercet.server.settings.trace_config import TraceConfig, trace_value
from tercet.server.telemetry import trace_writer
from tercet.server.telemetry.trace_files import open_trace_files
from tests.support import repos
from tests.support.http import probe_body
from tests.support.server import PATIENCE, serve, wait_for
from tests.support.sim import open_world

ON = {"trace_level": ["TIMESTAMPS"], "trace_rate": "1"}
ODD_ID = 'a"\\\n]'


def ids_in(path):
    """A reader may come in the middle of a write."""
    with suppress(FileNotFoundError, json.JSONDecodeError):
        records = json.loads(path.read_text())
        return [r["request_id"] for r in records if "request_id" in r and "parent_id" not in r]


@pytest.fixture
def root(tmp_path):
    repos.write_probe(tmp_path / "models", "probe")
    repos.write_chain(tmp_path / "models", "chain", "probe")
    return tmp_path / "models"


def test_tracing_is_switched_on_with_no_flag(root, tmp_path):
    with serve(root, env={"TMPDIR": str(tmp_path)}) as server:
        assert "trace" in server.http.get("/v2").json["extensions"]
        assert server.http.get("/v2/trace/setting").json["trace_file"] == ""
        server.http.infer("probe", probe_body("before"))
        began = time.monotonic_ns()
        path = Path(server.http.send("POST", "/v2/trace/setting", ON).answer().json["trace_file"])
        assert (path.parent.parent, path.parent.stat().st_mode & 0o777) == (tmp_path, 0o700)
        wait_for(lambda: f"tracing to {path}" in server.output)

        server.http.infer("chain", probe_body(ODD_ID))
        wait_for(lambda: ids_in(path) == [ODD_ID])
        records = json.loads(path.read_text())
        step, chain = (record for record in records if "model_name" in record)
        assert (step["model_name"], step["parent_id"]) == ("probe", chain["id"])
        assert (chain["model_name"], chain["model_version"], chain["cause"]) == ("chain", 1, "done")
        stamps = [s for r in records if r["id"] == step["id"] for s in r.get("timestamps", ())]
        assert " ".join(stamp["name"] for stamp in stamps) == (
            "REQUEST_START QUEUE_START COMPUTE_START COMPUTE_INPUT_END COMPUTE_OUTPUT_START "
            "COMPUTE_END REQUEST_END"
        )
        times = [began, *(stamp["ns"] for stamp in stamps), time.monotonic_ns()]
        assert times == sorted(times)

        shutil.rmtree(path.parent)
        pending = server.http.start("probe", probe_body("left", probe="hold"))
        server.wait_event("start", "left")
        pending.hang_up()
        wait_for(lambda: ids_in(path) == ["left"])
        assert json.loads(path.read_text())[0]["cause"] == "client_left"

        with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.ports['grpc']}") as client:
            with pytest.raises(InferenceServerException, match="can not be updated"):
                client.update_trace_settings(settings={"trace_file": str(tmp_path / "mine")})
            with pytest.raises(InferenceServerException, match="rate must be non-zero"):
                client.update_trace_settings(settings={"trace_rate": "0"})
            client.update_trace_settings("probe", {"trace_level": ["OFF"]})
        server.http.infer("probe", probe_body("off"))
        server.http.infer("chain", probe_body("on"))
        wait_for(lambda: ids_in(path) == ["left", "on"])


def test_the_flags_name_the_file_and_a_stop_writes_the_rest(root, tmp_path):
    flags = f"--trace-file={tmp_path}/t.json", "--trace-log-frequency=2", "--trace-rate=1"
    with serve(root, *flags, "--trace-config=level=timestamps") as server:
        for name in "abc":
            server.http.infer("probe", probe_body(name))
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    written = {path.name: ids_in(path) for path in tmp_path.glob("t.*")}
    assert written == {"t.json.0": ["a", "b"], "t.json.1": ["c"]}


async def traced(folder, *script):
    """Each step is a model and a change of its settings, or a model and its requests' ids."""
    settings = TraceSettings(TraceConfig(file=folder / "t"))
    async with open_trace_files(settings) as files, open_world() as world:
        files.attach(world.engine)
        models = [world.add_model(name, 0) for name in "mn"]
        assert models[0].runtime.tracer is None
        for model, action in script:
            if isinstance(action, dict):
                settings.update(model, action)
                continue
            for name in action:
                call = world.call(model, name)
                await call.result()
                await call.wait_until_released()
        is_called = models[0].runtime.tracer is not None
    return {path.name: "".join(ids_in(path)) for path in folder.iterdir()}, is_called


@pytest.mark.parametrize(
    ("script", "files", "is_called"),
    [
        ([("", ON | {"trace_rate": "3"}), ("m", "abcd"), ("n", "efg")], {"t": "cf"}, True),
        ([("", ON), ("m", "a"), ("", {"trace_level": None}), ("m", "b")], {"t": "a"}, False),
        ([("", ON | {"trace_count": "2"}), ("m", "abc")], {"t.0": "ab"}, False),
        ([("", ON | {"trace_count": "9"}), ("m", "ab"), ("", ON)], {"t": "ab"}, True),
        (
            [("", ON | {"trace_rate": "2", "log_frequency": "2"}), ("m", "abcdefg"), ("", ON)],
            {"t.0": "bd", "t.1": "f"},
            True,
        ),
        ([("n", ON | {"trace_count": "1"}), ("m", "ab"), ("n", "cd")], {"t.0": "c"}, False),
    ],
)
async def test_rate_count_and_frequency(tmp_path, script, files, is_called):
    assert await traced(tmp_path, *script) == (files, is_called)


async def test_the_servers_own_folder_is_limited(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(trace_writer, "_FOLDER_BYTES", 10_000)
    (settings := TraceSettings()).update("", ON)
    for _ in range(2):
        writer = trace_writer.TraceWriter(settings)
        writer.write(b"1" * 3000, numbered=False)
        writer.write(b"1" * 3000 * settings.file.exists(), numbered=True)
        writer.end()
        await writer.run()
    assert sum(path.stat().st_size for path in settings.file.parent.iterdir()) < 3100
    assert "being dropped: its folder may hold" in caplog.text


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["triton,file=/"], "not a regular file"),
        (["triton,file=/dev/null/trace.json"], "folder is missing"),
        (["triton,log-frequency=-1"], "log_frequency"),
        (["level=TIMESTAMPS", "rate=0"], "non-zero"),
    ],
)
def test_a_setting_that_could_write_nothing_is_refused(entries, message):
    with pytest.raises(ValueError, match=message):
        TraceConfig.parse(entries)


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("trace_rate", 1, 'got: 1. Expecting a number in a string, such as "100"$'),
        ("trace_level", "TIMESTAMPS", "; got 'TIMESTAMPS'$"),
        ("trace_level", ["TIMESTAMPS", "TENSORS"], "tensors are not traced$"),
    ],
)
def test_a_setting_of_the_wrong_form_is_told_the_right_one(name, given, expected):
    with pytest.raises(ValueError, match=expected):
        trace_value(name, given)
