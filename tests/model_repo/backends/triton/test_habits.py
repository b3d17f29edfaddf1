"""Models written as people write them: with decorators, scratch arrays and a command line."""

import sys
import uuid

import numpy as np
import pytest

from tercet.testing import load_model
from tests.support import triton_habits as habits
from tests.support.http import probe_body
from tests.support.repos import DECOUPLED, X_TO_Y, write_model
from tests.support.server import serve, wait_for

OVERLAPPING = """
class TritonPythonModel:
    async def initialize(self, args):
        self.pair = asyncio.Barrier(2)

    @no_grad
    async def is_ready(self):
        return True

    @{}
    async def execute(self, requests):
        await self.pair.wait()
        requests[0].get_response_sender().send(answer([1]), 1)
"""
LOGGING_INI = (
    "[loggers]\nkeys=root\n[handlers]\nkeys=\n[formatters]\nkeys=\n[logger_root]\nhandlers="
)
NATIVES = {
    "returns": "@no_grad\nasync def infer(x):\n    return x + 1",
    "yields": "@no_grad\nasync def infer(x):\n    for _ in 'ab':\n        x += 1\n        yield x",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    habits.write_habits(root := tmp_path_factory.mktemp("habits"))
    for decorator in ("no_grad", "bare"):
        code = habits.HEAD + OVERLAPPING.format(decorator)
        write_model(root, f"pair_{decorator}", X_TO_Y + DECOUPLED, code)
    for name, code in NATIVES.items():
        write_model(root, name, X_TO_Y, habits.HEAD + code)
    with serve(root) as server:
        yield server


@pytest.mark.parametrize("name", habits.HABITS)
def test_a_habit(server, name):
    habits.check_habit(server.ports["grpc"], name)


def test_a_second_send_raises_in_the_model(server):
    habits.check_second_send(server.ports["grpc"])


@pytest.mark.parametrize(
    "do",
    [
        "send(answer([1])); send(answer([2]))",
        "send(answer([1])); send(answer([2]), 1)",
        "send(answer([1]), 1); send(answer([2]), 1)",
        "send(answer([1])); result = [answer([2])]",
    ],
)
def test_the_caller_gets_the_first_response_even_if_that_is_not_caught(server, do):
    """Triton 2.51 fails these requests, or crashes."""
    assert habits.outcome(server.ports["grpc"], "scripted", do) == [1]


@pytest.mark.parametrize(("given", "words"), habits.BAD_PARAMETERS.items())
def test_a_responses_parameters_are_checked_as_a_requests_are(server, given, words):
    """Triton's source does so. Its responses have had parameters only since after 2.51."""
    do = f"answer([1], parameters={given})"
    assert words in habits.outcome(server.ports["grpc"], "scripted", do)


@pytest.mark.parametrize("decorator", habits.DECORATORS)
def test_a_decorated_async_execute(server, decorator):
    assert [habits.outcome(server.ports["grpc"], decorator) for _ in range(2)] == [[5], [5]]


@pytest.mark.parametrize("model", ["pair_no_grad", "pair_bare"])
def test_decorated_decoupled_coroutines_overlap(server, model):
    assert server.http.get(f"/v2/models/{model}/ready").status == 200
    pending = [server.http.start(model, {"x": [0]}, route="generate") for _ in range(2)]
    assert [request.answer().json["y"] for request in pending] == [1, 1]


@pytest.mark.parametrize(
    "setup",
    [
        "basicConfig(force=True, level=50)",
        "config.dictConfig({'version': 1})",
        f"config.fileConfig(io.StringIO({LOGGING_INI!r}))",
        "disable()",
    ],
    ids=["basicConfig", "dictConfig", "fileConfig", "disable"],
)
def test_a_models_own_logging_setup_silences_nothing(server, setup):
    mark = uuid.uuid4().hex
    do = f"import io, logging.config; logging.{setup}; pb_utils.Logger.log_info('said {mark}')"
    habits.outcome(server.ports["grpc"], "scripted", f"{do}; raise KeyError('{mark}')")
    wait_for(lambda: f"said {mark}" in server.output and f"KeyError: '{mark}'" in server.output)


def test_a_decorated_native_model(server):
    assert server.http.infer("returns", probe_body()).data() == [2]
    events = server.http.infer("yields", {"x": [0]}, route="generate_stream").events
    assert [event["y"] for event in events] == [1, 2]


def test_a_unit_test_keeps_its_command_line_from_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pytest", "-q"])
    code = "import argparse\nargparse.ArgumentParser().parse_args()\nasync def infer(x): return x"
    folder = write_model(tmp_path, "m", X_TO_Y, code).parent
    with load_model(folder) as model:
        assert model.infer({"x": np.float32([1])})["y"] == 1
    assert sys.argv == ["pytest", "-q"]
