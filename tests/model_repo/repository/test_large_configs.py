"""A config that a load request brings cannot hold up the server."""

import json

import pytest

from tests.support import repos
from tests.support.server import serve
from tests.support.usage import cpu


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("configs")
    repos.write_model(root, "echo", repos.X_TO_Y, "async def infer(x):\n    return x\n")
    with serve(root, "--model-control-mode=explicit") as server:
        yield server


def load(server, config):
    body = {"parameters": {"config": json.dumps(config)}}
    return server.http.send("POST", "/v2/repository/models/echo/load", body).answer()


@pytest.mark.parametrize("key", ["input", "parameters"])
def test_a_config_of_very_many_values_is_refused_quickly(server, key):
    many = {f"k{number}": {"string_value": "v"} for number in range(100_000)}
    before = cpu(server)
    answer = load(server, {key: [{}] * 1_000_000 if key == "input" else many})
    assert (answer.status, "over 8192 values" in answer.error) == (400, True)
    assert cpu(server) - before < 1


def test_a_long_string_is_one_value(server):
    tensor = {"data_type": "TYPE_FP32", "dims": [-1]}
    config = {"input": [tensor | {"name": "x"}], "output": [tensor | {"name": "y"}]}
    config["parameters"] = {"words": {"string_value": '{"a\\": [1, 2]},' * 50_000}}
    assert load(server, config).status == 200
