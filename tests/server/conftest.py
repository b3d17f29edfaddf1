import itertools

import pytest

_numbers = itertools.count()


@pytest.fixture
def name():
    """A request id that no other test uses on a shared server."""
    return f"request{next(_numbers)}"
