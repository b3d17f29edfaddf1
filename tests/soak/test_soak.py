"""The soak's short form, and that its checks can fail."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.soak import gauges
from tests.soak.actions import MIX
from tests.soak.ledger import EXPECTED_ERRORS, Ledger, Refusal, Wrong

DIED = Refusal("UNAVAILABLE: an instance of model 'a' died while running the request")


def test_a_short_soak_meets_every_fault_and_every_answer_is_accounted_for():
    flags = ["--minutes=0.1", "--fault-secs=0.1", "--rate=25"]
    run = subprocess.run(
        [sys.executable, "-m", "tests.soak", *flags],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "ok: no violation" in run.stdout
    assert [kind for kind in EXPECTED_ERRORS if f"'{kind}'" not in run.stdout] == []
    assert [kind for kind in MIX if f"\n{kind} " not in run.stdout] == []


def test_a_fault_excuses_only_its_own_errors_in_its_own_models_and_time():
    ledger, before = Ledger(), time.monotonic()
    with ledger.fault("killed host", ["a"]), ledger.fault("reload", ["b"]):
        pass
    assert ledger.explain(DIED, {"a", "c"}, before) == "killed host"
    for refusal, needs, since in [
        (Refusal("INTERNAL: KeyError"), {"a"}, before),
        (DIED, {"b"}, before),
        (DIED, {"a"}, time.monotonic() + 1),
    ]:
        with pytest.raises(Wrong, match="no fault accounts for"):
            ledger.explain(refusal, needs, since)


@pytest.mark.parametrize("leaking", gauges.SLACK)
def test_a_leak_is_seen_and_a_warm_up_or_a_spike_is_not(leaking):
    levels = [50, 80, *[100] * 55, 300, 100, 100]
    samples = [
        dict.fromkeys(gauges.SLACK, level) | {leaking: 100 + number // 2}
        for number, level in enumerate(levels)
    ]
    assert [name for name, *_, is_flat in gauges.trends(samples) if not is_flat] == [leaking]
