"""Models with Python environments of their own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.http import probe_body
from tests.support.repos import X_TO_Y, parameter, write_model
from tests.support.server import check, serve, wait_for

OTHER_NUMPY = "2.1.3"
SEEN = "json.dumps([conflict.VERSION, np.__version__, sys.version_info[1], os.getenv('MARK')])"
TRITON = f"""
    import json, os, sys
    import conflict, numpy as np, triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            y = pb_utils.Tensor("y", requests[0].inputs()[0].as_numpy() + 1)
            return [pb_utils.InferenceResponse([y], parameters={{"seen": {SEEN}}})]
"""
NATIVE = """
    import conflict, trio

    async def infer(x):
        await trio.sleep(0)
        return x + conflict.VERSION
"""


def other_python():
    """A supported Python of another version, if this machine has one."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for minor in {13, 12, 11} - {sys.version_info[1]}:
        for python in (*pyenv.glob(f"versions/3.{minor}.*/bin/python"), f"python3.{minor}"):
            if shutil.which(python) and not subprocess.run([python, "-c", ""]).returncode:
                return python, minor
    return sys.executable, sys.version_info[1]


OTHER_PYTHON, OTHER_MINOR = other_python()


def make_environment(folder, version, python=sys.executable):
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "conflict.py").write_text(f"VERSION = {version}")
    return folder


def using(path):
    return X_TO_Y + parameter("EXECUTION_ENV_PATH", path)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root, elsewhere, scratch = map(tmp_path_factory.mktemp, ("models", "environments", "scratch"))
    own = write_model(root, "own", using("$$TRITON_MODEL_DIRECTORY/my env"), TRITON).parent
    folder = make_environment(own / "my env", 1, OTHER_PYTHON)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "-q"]
    subprocess.run([*pip, "--no-compile", "msgspec", f"numpy=={OTHER_NUMPY}"], check=True)
    write_model(root, "native", using(folder), NATIVE)

    bare = make_environment(elsewhere / "bare", 2)
    with (bare / "bin/activate").open("a") as script:
        script.write("\necho activated; export MARK=set\n")
    archive = shutil.make_archive(elsewhere / "packed", "gztar", bare)
    shutil.rmtree(bare)
    for name in ("packed", "packed_too"):
        write_model(root, name, using(archive), TRITON)
    flags = ("--model-control-mode=explicit", "--load-model=*")
    with serve(root, *flags, env={"TMPDIR": str(scratch)}) as server:
        server.scratch = scratch
        yield server


def seen(server, model):
    answer = server.http.infer(model, probe_body())
    assert answer.data() == [2]
    return json.loads(answer.json["parameters"]["seen"])


def test_two_models_have_conflicting_versions_of_packages_and_of_python(server):
    assert np.__version__ != OTHER_NUMPY
    assert seen(server, "own") == [1, OTHER_NUMPY, OTHER_MINOR, None]
    assert seen(server, "packed") == [2, np.__version__, sys.version_info[1], "set"]


def test_a_native_model_borrows_trio(server):
    assert server.http.infer("native", probe_body()).data() == [2]


def test_a_client_cannot_name_an_environment_outside_the_model(server, tmp_path):
    for path in (str(tmp_path), "$$TRITON_MODEL_DIRECTORY/../own/my env"):
        config = {"parameters": {"EXECUTION_ENV_PATH": {"string_value": path}}}
        body = {"parameters": {"config": json.dumps(config)}}
        answer = server.http.send("POST", "/v2/repository/models/packed/load", body).answer()
        assert "outside its folder" in answer.error


def test_an_archive_is_unpacked_once_and_goes_with_its_last_model(server):
    def unload(name):
        path = f"/v2/repository/models/{name}/unload"
        assert server.http.send("POST", path, {}).answer().status == 200

    [unpacked] = server.scratch.glob("*/unpacked")
    unload("packed")
    assert seen(server, "packed_too")[0] == 2
    unload("packed_too")
    wait_for(lambda: not unpacked.parent.exists())


def test_an_environment_that_cannot_work_says_why(tmp_path):
    root = tmp_path / "models"
    (tmp_path / "pointer.tar.gz").write_text("version https://example.com/lfs\n")
    cases = {
        "absent": (tmp_path / "absent.tar.gz", "No such file"),
        "pointer": (tmp_path / "pointer.tar.gz", "cannot unpack"),
        "empty": (tmp_path, "no working bin/python"),
    }
    if sys.version_info[1] != OTHER_MINOR:
        make_environment(tmp_path / "other", 1, OTHER_PYTHON)
        nested = shutil.make_archive(tmp_path / "nested", "tar", tmp_path, "other")
        cases["other"] = (nested, "pip install msgspec numpy there")
    for name, (path, _) in cases.items():
        write_model(root, name, using(path), TRITON)
    status, output = check(root)
    assert status == 1
    for name, (_, reason) in cases.items():
        assert f"{name}/config.pbtxt:3" in output
        assert reason in output
