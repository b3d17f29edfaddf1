"""These tests compare Tercet with a real Triton: `pytest tests/differential --triton=COMMAND`."""

from contextlib import ExitStack

import pytest

from tests.benchmarks.harness import TERCET, running


@pytest.fixture(scope="session", autouse=True)
def triton(request):
    """The command. CI has no Triton, so this skip holds even under TERCET_TEST_NO_SKIPS."""
    return request.config.getoption("--triton") or pytest.skip("needs --triton=COMMAND")


@pytest.fixture(scope="module")
def start_both(triton):
    """`start_both(repository, *flags)` gives Tercet and then Triton, until the module ends."""
    with ExitStack() as stack:
        yield lambda *arguments: [
            stack.enter_context(running(command, *arguments)) for command in (TERCET, triton)
        ]
