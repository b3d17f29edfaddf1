"""What a load request may bring."""

import json
import re

import pytest

from tests.support.repos import write_probe
from tests.support.server import serve, wait_for


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_probe(root, "probe")
    with serve(root, "--model-control-mode=explicit", "--allow-model-upload") as server:
        yield server


def load(server, name, config, files=0):
    parameters = {"config": json.dumps(config)} | {f"file:1/{n}": "" for n in range(files)}
    path = f"/v2/repository/models/{name}/load"
    return server.http.send("POST", path, {"parameters": parameters}).answer()


def test_a_number_that_names_no_kind_is_refused(server):
    answer = load(server, "probe", {"instance_group": [{"kind": 9}]})
    assert (answer.status, "'kind' has the unknown value 9" in answer.error) == (400, True)


def test_a_load_after_the_start_logs_its_notes(server):
    tensor = {"data_type": "TYPE_FP32", "dims": [1]}
    config = {
        "backend": "identity",
        "input": [tensor | {"name": "INPUT0"}],
        "output": [tensor | {"name": "OUTPUT0"}],
        "metric_tags": {"team": "search"},
    }
    assert load(server, "tagged", config, files=1).status == 200
    wait_for(lambda: re.search(r"WARNING.* note: .*metric_tags", server.output))


def test_the_config_does_not_count_as_a_file(server):
    tensor = {"data_type": "TYPE_FP32", "dims": [1]}
    config = {
        "backend": "identity",
        "input": [tensor | {"name": "INPUT0"}],
        "output": [tensor | {"name": "OUTPUT0"}],
    }
    assert load(server, "copy", config, files=4096).status == 200
    assert "at most 4096 files" in load(server, "copy", config, files=4097).error
