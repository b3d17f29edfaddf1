"""`tercet check` names the file, the line and the cause."""

import re

import pytest

from tests.support import repos
from tests.support.repos import X_TO_Y, parameter, step, tensor
from tests.support.server import check

NATIVE = "import numpy as np\nfrom numpy.typing import NDArray\n"
TRITON = (
    "class TritonPythonModel:\n    def execute(self, requests):\n        raise OSError('cold')\n"
)
ENSEMBLE = 'platform: "ensemble"\n' + X_TO_Y + "ensemble_scheduling {\n%s}"
WARMUP = (
    'model_warmup { batch_size: 1 inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 %s }}}'
)
IO = 'input [\n{name: "x" data_type: TYPE_FP32 dims: 1},\n{name: "z" data_type: TYPE_FP32\n%s}]'

# Each model's config and code, and a pattern for its row from the file's name on.
CASES = {
    "typo": ("\nmax_batch_sise: 1", TRITON, r"pbtxt:2: .*hint: did you mean max_batch_size\?"),
    "enum": ("input {\n data_type: FP32 }", TRITON, r"pbtxt:2: .*did you mean TYPE_FP32\?"),
    "bracket": (X_TO_Y + "dynamic_batching {", TRITON, r"pbtxt:3: Expected"),
    "named": ('# name: "x" {\nname: "other"', TRITON, r"pbtxt:2: unexpected directory name"),
    "backend": ('backend: "tensorrt"', None, r"pbtxt:1: backend 'tensorrt' is not supported"),
    "sequence": (
        X_TO_Y + 'sequence_batching { control_input { name: "x" } }',
        TRITON,
        r"pbtxt:3: 'x' is already an input",
    ),
    "gpu": (X_TO_Y + "instance_group { kind: KIND_CPU gpus: 0 }", TRITON, r"pbtxt:3: gpus"),
    "negative": (
        X_TO_Y + 'backend: "identity" version_policy { specific { versions: -1 } }',
        None,
        r"pbtxt:3: .*version -1 is specified",
    ),
    "kind": (X_TO_Y + "instance_group { kind: 9 }", TRITON, r"pbtxt:3: .*value 9.*KIND_CPU"),
    "control": (
        X_TO_Y + 'sequence_batching { control_input { name: "s" control { kind: 9 } } }',
        TRITON,
        r"pbtxt:3: 'kind' has the unknown value 9",
    ),
    "unreadable": (
        X_TO_Y + f'backend: "python" default_model_filename: "{"m" * 300}.py"',
        TRITON,
        r"mmm.py: File name too long",
    ),
    "null": (X_TO_Y + WARMUP % r'input_data_file: "a\000"', TRITON, r"pbtxt:3: .*null byte"),
    "warmup": (
        X_TO_Y
        + 'model_warmup { batch_size: 1 inputs { key: "x" '
        + "value { data_type: TYPE_FP32 dims: 1000000000000 } } }",
        TRITON,
        r"pbtxt:3: warmup input 'x' has \d+ bytes, over 2 GiB",
    ),
    "dims": (IO % "dims: [0]", TRITON, r"pbtxt:4: dimension must be"),
    "reshape": (IO % "dims: 4 reshape { shape: 5 }", TRITON, r"pbtxt:4: .* different size"),
    "preferred": (X_TO_Y + "dynamic_batching {\npreferred_batch_size: 2 }", TRITON, "pbtxt:4: dyn"),
    "grace": (X_TO_Y + parameter("cancel_grace_ms", "-1"), TRITON, r"pbtxt:3: .*got '-1'"),
    "versions": (
        X_TO_Y + "version_policy { specific { versions: 2 } }",
        TRITON,
        "pbtxt:3: at least one version",
    ),
    "no_file": ('backend: "python"', None, r"1/model.py: the file does not exist"),
    "syntax": (X_TO_Y, "\ndef (", r"model.py:2: SyntaxError"),
    "imports": (X_TO_Y, "import absent", r"model.py:1: ModuleNotFoundError.*hint: install"),
    "exits": (X_TO_Y, "import os; os._exit(7)", r"exited with status 7"),
    "empty": (X_TO_Y, "", r"model.py: the file defines no model"),
    "sync": (None, "def infer(x): pass", r"model.py:1: input 'x' has no data type"),
    "untyped": (
        None,
        NATIVE + "async def infer(x) -> NDArray[np.int8]: pass",
        r"model.py:3: input 'x' has no data type.*tercet.Context",
    ),
    "yields": (
        None,
        NATIVE + "async def infer(x: NDArray[np.int8]) -> NDArray[np.int8]: yield x",
        r"model.py:3: the return type .*AsyncIterator",
    ),
    "disagrees": (
        X_TO_Y,
        NATIVE + "async def infer(x: NDArray[np.int8]): pass",
        r"pbtxt:1: 'x' is TYPE_FP32 here, but INT8",
    ),
    "identity": ('backend: "identity"\n' + X_TO_Y, None, r"pbtxt:3: output 'y' has no input"),
    "cold": (X_TO_Y + WARMUP % "zero_data: true", TRITON, r"pbtxt:3: failed to run warmup .*cold"),
    "no_sample": (X_TO_Y + WARMUP % 'input_data_file: "a"', TRITON, r"pbtxt:3: .*No such file"),
    "orphan": (ENSEMBLE % step("typo", "x", "y"), None, r"pbtxt:5: .* depends on 'typo'"),
    "itself": (ENSEMBLE % step("itself", "x", "y"), None, r"pbtxt:5: circular .* itself -> itself"),
    "types": (ENSEMBLE % step("good", "x", "y"), None, r"pbtxt:6: .*inconsistent data type"),
    **{
        f"limit_{name}": (
            ENSEMBLE % f"{step('good', 'x', 'y')}max_inflight_requests: {value}\n",
            None,
            rf"pbtxt:8: .*{value}",
        )
        for name, value in {"negative": -1, "text": "four", "large": 2**31, "huge": 2**64}.items()
    },
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, (config, code, _) in CASES.items():
        repos.write_model(root, name, config, code)
    config = tensor("input", "x", "INT8") + tensor("output", "y") + "optimization { graph {} }"
    repos.write_model(root, "good", config, TRITON)
    (repos.write_model(root, "utf16").parent / "config.pbtxt").write_text(X_TO_Y, "utf-16")
    (root / "flat").mkdir()
    (root / "flat/model.py").write_text(TRITON)
    status, output = check(root)
    assert status == 1
    return output


def row(report, name):
    return re.search(rf"^│ {name} .*(\n│  .*)*", report, re.MULTILINE)[0].replace("\n", "")


@pytest.mark.parametrize("name", CASES)
def test_a_problem_is_located(report, name):
    assert re.search(f"UNAVAILABLE: .*{CASES[name][2]}", row(report, name))


def test_a_traceback_begins_in_the_models_own_code(tmp_path):
    (file := tmp_path / "m.py").write_text("import json\njson.loads('x')\n")
    assert f'(most recent call last):\n  |   File "{file}", line 2' in check(file)[1]


def test_a_file_in_the_wrong_encoding_or_place(report):
    assert "hint: save it as UTF-8" in row(report, "utf16")
    assert "in a folder named 1" in row(report, "flat")


def test_a_field_without_effect_is_named_and_the_model_loads(report):
    assert "READY" in row(report, "good")
    assert "good/config.pbtxt:3: 'optimization' has no effect" in report


def test_a_models_own_folder_is_not_mistaken_for_a_repository(tmp_path):
    status, output = check(repos.write_probe(tmp_path, "probe").parent)
    assert status == 1
    assert f"try {tmp_path}" in output


def test_a_link_that_cannot_be_followed_is_skipped(tmp_path):
    repos.write_probe(tmp_path, "probe")
    (tmp_path / "link").symlink_to("a" * 300)
    status, output = check(tmp_path)
    assert (status, "link: skipped: File name too long" in output) == (0, True), output


def test_files_as_people_save_them(tmp_path):
    root = tmp_path / "my models é"
    version = repos.write_probe(root, "probe")
    for file in (version / "model.py", version.parent / "config.pbtxt"):
        file.write_text("# naïve\n" + file.read_text(), "utf-8-sig", newline="\r\n")
    for stray in (".git/1", "__MACOSX/probe", "docs", "probe/.ipynb_checkpoints", "probe/2 copy"):
        (root / stray).mkdir(parents=True)
    for stray in ("README.md", ".DS_Store", "probe/config.pbtxt~", "probe/7", "probe/1/._model.py"):
        (root / stray).write_bytes(b"\xff\0")
    status, output = check(root)
    assert (status, output.count("READY")) == (0, 1), output
