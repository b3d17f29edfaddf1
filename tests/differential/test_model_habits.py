"""What `test_habits.py` expects of Tercet is what a real Triton does."""

import pytest

from tests.benchmarks.harness import running
from tests.support import triton_habits as habits


@pytest.fixture(scope="module")
def port(triton, tmp_path_factory):
    habits.write_habits(root := tmp_path_factory.mktemp("habits"))
    with running(triton, root) as server:
        yield server.grpc_port


@pytest.mark.parametrize("name", habits.HABITS)
def test_a_habit(port, name):
    habits.check_habit(port, name)


def test_a_second_send_raises_in_the_model(port):
    habits.check_second_send(port)


@pytest.mark.parametrize("decorator", habits.DECORATORS)
def test_a_decorated_async_execute(port, decorator):
    assert [habits.outcome(port, decorator) for _ in range(2)] == [[5], [5]]
