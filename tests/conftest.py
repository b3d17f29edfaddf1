import gc
import itertools
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

# A shell's background job ignores Ctrl-C, and so would the commands that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The same examples on every run, unless HYPOTHESIS_PROFILE=thorough asks for many fresh ones.
_calm = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("seeded", derandomize=True, database=None, max_examples=75, **_calm)
settings.register_profile("thorough", derandomize=False, max_examples=5000, **_calm)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


_numbers = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--triton", metavar="COMMAND", help="a real Triton, for tests/differential")


@pytest.fixture(scope="module", autouse=True)
def _leaks_fail_their_own_module():
    """A socket that is left open warns when it is collected, which could be in any later test."""
    yield
    gc.collect()


@pytest.fixture
def name():
    """A request id that no other test uses on a shared server."""
    return f"request{next(_numbers)}"
