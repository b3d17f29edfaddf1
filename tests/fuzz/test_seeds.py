"""Each fuzz target still runs, without atheris."""

import pytest

from tests.fuzz.support import short_is_large
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_accepts_some_seeds_and_refuses_damaged_ones(name):
    check, seeds = TARGETS[name]
    with short_is_large():
        whole = list(seeds())
        accepted = [check(seed) for seed in whole]
        damaged = [check(seed[:1] + seed[:0:-1]) for seed in whole]
    assert sum(accepted) >= len(whole) / 4
    assert sum(damaged) < sum(accepted)
