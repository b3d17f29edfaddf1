"""Configs that Triton loads although they are untidy, and the meanings of version 0."""

import pytest

from tests.support.http import probe_body
from tests.support.repos import DECOUPLED, X_TO_Y, step, tensor, write_ensemble, write_model
from tests.support.server import serve

CODE = "import numpy as np\nasync def infer(x):\n    return np.array([%d, -1], np.float32)"
UNTIDY = (
    tensor("input", "x").encode() * 2
    + tensor("output", "y", extra='label_filename: "labels"').encode()
    + tensor("output", "y", "INT32").encode()
    + b"""# caf\xe9
    parameters { key: "place" value { string_value: "caf\xe9" } }
    max_batch_size: 8
    max_batch_size: 0
    model_warmup { name: "w" inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 } } }
    version_policy { specific { versions: [1, 3] } }
    instance_group { count: -1 }
    """
)
STEPS = {
    "zero": ("both", "model_version: 0"),
    "unsaid": ("both", ""),
    "latest": ("both", "model_version: -1"),
    "no_zero": ("untidy", "model_version: 0"),
    "negative": ("untidy", "model_version: -2"),
    "unsaid_no_zero": ("untidy", ""),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folder = write_model(root, "untidy", None, CODE % 1).parent
    (folder / "config.pbtxt").write_bytes(UNTIDY)
    (folder / "labels").write_bytes(b"tea\r\ncaf\xe9\r\n")
    for version in (0, 1):
        write_model(root, "both", X_TO_Y + "version_policy { all {} }", CODE % version, version)
    ordered = DECOUPLED + "sequence_batching { oldest { preserve_ordering: true } }"
    write_model(root, "ordered", X_TO_Y + ordered, "async def infer(x):\n    yield x")
    for name, (model, version) in STEPS.items():
        write_ensemble(root, name, [step(model, "x", "y").replace("model_version: -1", version)])
    with serve(root, "--exit-on-error=false") as server:
        yield server


def test_an_untidy_model_is_served(server):
    body = probe_body() | {"outputs": [{"name": "y", "parameters": {"classification": 2}}]}
    assert server.http.infer("untidy", body).data() == ["1.000000:0:tea", "-1.000000:1:caf\ufffd"]
    assert server.http.get("/v2/models/untidy").json["versions"] == ["1"]


@pytest.mark.parametrize(
    "note",
    [
        "pbtxt:2: model input 'x' is listed twice",
        "pbtxt:4: model output 'y' is listed twice",
        "pbtxt:6: this line is not UTF-8",
        "pbtxt:8: 'max_batch_size' is given twice",
        "pbtxt:9: warmup sample 'w' is skipped",
        "pbtxt:10: version 3 is specified, but has no folder",
        "'preserve_ordering' has no effect on a decoupled model",
        "labels:2: this line is not UTF-8",
        "step 0 has no model_version, so it runs the latest 'untidy'",
    ],
)
def test_each_is_noted(server, note):
    assert note in server.output


@pytest.mark.parametrize(
    ("model", "version"),
    [("zero", 0), ("unsaid", 0), ("latest", 1), ("unsaid_no_zero", 1), ("both/versions/0", 0)],
)
def test_zero_is_a_version_like_any_other(server, model, version):
    assert server.http.infer(model, probe_body()).data() == [version, -1]


@pytest.mark.parametrize(("model", "version"), [("no_zero", 0), ("negative", -2)])
def test_a_step_never_runs_another_version_than_it_names(server, model, version):
    assert server.http.infer(model, probe_body()).status == 404
    index = server.http.send("POST", "/v2/repository/index").answer().json
    [reason] = [row["reason"] for row in index if row["name"] == model]
    assert f"version {version}" in reason
