"""The rate limiter, between real models."""

import pytest

from tests.support.http import probe_body
from tests.support.repos import write_probe
from tests.support.server import serve

NEEDS = 'instance_group { rate_limiter { resources { name: "card" count: %d } } }'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, extra in {"a": NEEDS % 1, "b": NEEDS % 1, "greedy": NEEDS % 2, "free": ""}.items():
        write_probe(root, name, extra=extra)
    flags = "--rate-limit=execution_count", "--rate-limit-resource=card:1", "--exit-on-error=false"
    with serve(root, *flags) as server:
        yield server


def test_two_models_take_turns_with_an_exclusive_resource(server):
    first = server.http.start("a", probe_body("first", a="hold"))
    server.wait_event("start", "first")
    second = server.http.start("b", probe_body("second"))
    server.wait_live(1, model="b")
    assert server.http.infer("free", probe_body()).status == 200
    server.let_go("first")
    assert (first.answer().status, second.answer().status) == (200, 200)
    assert server.wait_event("end", "first")["time"] < server.wait_event("start", "second")["time"]


def test_a_model_that_needs_more_than_there_is_does_not_load(server):
    index = server.http.send("POST", "/v2/repository/index").answer().json
    [reason] = [row["reason"] for row in index if row["name"] == "greedy"]
    assert 'config.pbtxt:3: Resource count for "card" is limited to 1' in reason
