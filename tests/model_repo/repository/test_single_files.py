"""`tercet serve model.py`, and `--reload`."""

import os
import shutil
import signal
import subprocess
import textwrap
from pathlib import Path
from zipfile import ZipFile

import pytest
from onnxruntime.datasets import get_example

from tercet.model_repo.instances.imports import local_imports
from tercet.model_repo.instances.snapshot import Snapshot
from tercet.model_repo.instances.stamps import stamp_model
from tercet.model_repo.repository.catalog import find_models
from tercet.server.cli.serve import parse
from tests.support.http import probe_body
from tests.support.repos import X_TO_Y, write_model
from tests.support.server import TERCET, check, serve, wait_for

MODEL = """
import importlib, os
from pathlib import Path
import numpy as np
import helper

plugin = importlib.import_module("plug" + "in")
DATA = int(Path(__file__).with_name("data.txt").read_text())

async def infer(x):
    return {"y": np.array([OWN, helper.VALUE, plugin.VALUE, DATA, os.getpid()], np.float32)}

OWN = 1
"""
SAME = "async def infer(x):\n    return {'y': x}\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


@pytest.fixture
def project(tmp_path):
    files = {"model.py": MODEL, "config.pbtxt": X_TO_Y, "data.txt": "4", "train.py": "1 / 0"}
    files |= {"helper.py": "from lib.deep import VALUE", "lib/deep.py": "VALUE = 2"}
    files |= {"plugin.py": "VALUE = 3", ".git/HEAD": "", "venv/lib/site-packages/a.py": ""}
    write(tmp_path, files | {"2024/notes.txt": "", "README.md": ""})
    return tmp_path


def ask(server):
    answer = server.http.infer("model", probe_body())
    return answer.data() if answer.status == 200 else []


def test_edits_to_the_file_and_its_modules_are_applied_and_nothing_else_is(project):
    def wait_until_served(*values):
        wait_for(lambda: ask(server)[:4] == list(values), f"the answer {values}")

    write(project, {"model.py": "def broken(:"})
    with serve("--reload", str(project / "model.py")) as server:
        assert "model.py:1: SyntaxError" in server.output
        write(project, {"model.py": MODEL})
        wait_until_served(1, 2, 3, 4)

        write(project, {"data.txt": "5", "train.py": "", "new.py": "", ".git/HEAD": "moved"})
        write(project, {"lib/deep.py": "VALUE = = 6"})
        wait_for(lambda: "deep.py:1: SyntaxError" in server.output)
        assert ask(server)[:4] == [1, 2, 3, 4]
        write(project, {"lib/deep.py": "VALUE = 6"})
        wait_until_served(1, 6, 3, 5)
        write(project, {"plugin.py": "VALUE = 7"})
        wait_until_served(1, 6, 7, 5)

        write(project, {"model.py": MODEL + "from later import OWN"})
        wait_for(lambda: "No module named 'later'" in server.output)
        write(project, {"later.py": "OWN = 8"})
        wait_until_served(8, 6, 7, 5)
        changed = {line.split()[-1] for line in server.output.split("\n") if "a change" in line}
        assert changed <= {
            "'model.py'",
            "'helper.py'",
            "'lib/deep.py'",
            "'plugin.py'",
            "'later.py'",
        }
    assert not list(project.rglob("__pycache__"))


def test_a_crashed_instance_restarts_with_the_code_of_its_load(project):
    with serve(str(project / "model.py")) as server:
        *values, pid = ask(server)
        write(project, {"model.py": "broken(", "lib/deep.py": "VALUE = 9"})
        os.kill(int(pid), signal.SIGKILL)
        *again, _ = wait_for(lambda: (answer := ask(server))[4:] != [pid] and answer)
        assert again == values == [1, 2, 3, 4]


def test_only_the_code_is_watched_and_copied(project):
    code = {"model.py", "helper.py", "lib/deep.py"}
    assert set(map(str, stamp_model(project / "model.py"))) == code | {"config.pbtxt"}
    snapshot = Snapshot(find_models([project / "model.py"]).read("model"), 1)
    snapshot.take()
    with ZipFile(snapshot.addresses["archive"]) as archive:
        assert set(archive.namelist()) == code
    snapshot.close()


def test_each_form_of_import_is_followed(tmp_path):
    files = {
        "m.py": "\N{BYTE ORDER MARK}import a.b as c, os\r\ndef f():\r\n    from late import *\r\n",
        "a/__init__.py": "from . import d",
        "a/b.py": "from .e.f import name\nfrom .......... import far",
        "a/d.py": "import m",
        "a/e/f.py": "from .. import g",
        "a/g.py": "not Python",
        "late.py": "\0",
    }
    write(tmp_path, files | {"a/unused.py": ""})
    assert local_imports(tmp_path / "m.py") == {tmp_path / name for name in files}


def test_check_takes_files_of_any_name_beside_a_repository(tmp_path):
    names = ["tokenize.py", "my-model.v2.py"]
    write(tmp_path, dict.fromkeys(names, SAME) | {"config.pbtxt": X_TO_Y})
    for version in (1, 2):
        write_model(tmp_path / "models", "old", X_TO_Y, SAME, version)
    command = [*TERCET, "check", *names, "models/old/1/model.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    rows = [line.replace("│", "").split() for line in result.stdout.split("\n") if "READY" in line]
    assert rows == [[name, "1", "READY"] for name in ("my-model.v2", "old", "tokenize")]


def test_a_file_of_another_backend(tmp_path):
    shutil.copy(get_example("sigmoid.onnx"), tmp_path)
    with serve(str(tmp_path / "sigmoid.onnx")) as server:
        body = probe_body(x=[0] * 60, shape=[3, 4, 5])
        assert server.http.infer("sigmoid", body).data() == [0.5] * 60


@pytest.mark.parametrize(
    ("name", "said"), [("README.md", "no backend serves such a file"), ("modle.py", "No such file")]
)
def test_a_wrong_file_is_named(project, name, said):
    status, output = check(project / name)
    assert status == 1
    assert said in output
    assert name in output


def test_a_switch_does_not_take_a_path_as_its_value(capsys):
    settings = parse(["a.py", "--reload", "b.py", "--log-info", "off", "--model-store=c"])
    assert settings.model_repository == [Path("a.py"), Path("b.py"), Path("c")]
    assert (settings.reload, settings.log_info, settings.exit_on_error) == (True, False, False)
    with pytest.raises(SystemExit):
        parse(["--reload", "--model-control-mode=explicit"])
    assert "no other --model-control-mode" in capsys.readouterr().err
