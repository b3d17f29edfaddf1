"""Histograms, sketches and the last minutes, against the durations that went into them."""

import math

import numpy as np
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from tercet.scheduler.histograms import Histogram, Sketch
from tercet.scheduler.recent import INTERVAL, KEPT, Duration, Recent
from tercet.scheduler.statistics import Cause
from tests.support.sim import open_world

SECONDS = st.lists(st.floats(2e-6, 1e5) | st.sampled_from([0.001, 1, 300]), max_size=40)


@given(SECONDS)
def test_one_at_a_time_and_many_at_once_fill_the_same_buckets(values):
    one, many = Histogram.empty(), Histogram.empty()
    for value in values:
        one.observe(value)
    many.observe_many(np.array(values, float))
    below = [sum(value <= bound for value in values) for bound in (*one.bounds, math.inf)]
    assert np.cumsum(one.counts).tolist() == np.cumsum(many.counts).tolist() == below
    assert one.sum == pytest.approx(many.sum)


@given(SECONDS, SECONDS, st.sampled_from([0, 0.5, 0.9, 0.99, 1]))
def test_a_quantile_is_within_one_percent(first, second, fraction):
    extremes = np.array([0, 1e12])
    parts = [Sketch.of({0: extremes, 1: np.array(v, float), 2: extremes}) for v in (first, second)]
    [found] = Sketch.merge(parts).quantiles(1, [fraction])
    values = sorted(first + second)
    wanted = values[max(0, math.ceil(fraction * len(values) - 1e-9) - 1)] if values else math.nan
    assert found == pytest.approx(wanted, rel=0.01, nan_ok=True)


def test_only_the_last_minutes_are_kept():
    recent = Recent()
    for hour in np.arange(7200.0).reshape(2, -1):
        recent.add(hour, {Duration.REQUEST: hour})
    kept = dict(recent.since(7199, 10_000))
    assert sorted(kept) == list(range(KEPT))
    assert {each.succeeded for each in kept.values()} == {INTERVAL}
    assert kept[KEPT - 1].latency[0] == pytest.approx(6902, rel=0.01)
    assert recent.last_minute(7199).counts.sum() == 65
    assert recent.last_minute(7300).counts.sum() == 0


async def test_a_models_requests_are_counted_by_their_parts(autojump_clock):
    async with open_world() as world:
        model = world.add_model("m", 2)
        for call in [world.call("m", name) for name in "abc"]:
            await call.result()
        with world.call("m", "d"):
            await trio.sleep(1)
        await trio.sleep(2)
        counters, now = model.statistics().counters, trio.current_time()
        parts = counters.request, counters.queue, counters.compute, counters.first_response
        assert [(part.count, part.sum) for part in parts] == [(3, 12), (3, 6), (3, 6), (3, 12)]
        minute = counters.recent.last_minute(now)
        assert minute.quantiles(Duration.QUEUE, (0, 0.5, 1)) == pytest.approx([0, 2, 4], rel=0.01)
        intervals = [each for _, each in counters.recent.since(now, KEPT)]
        assert [(i.succeeded, i.failed, i.cancelled) for i in intervals] == [(2, 0, 0), (1, 0, 1)]
        await world.call("m", "e").result()
        assert counters.outcomes == {Cause.DONE: 3, Cause.CLIENT_LEFT: 1}  # A copy stays as it was.


async def test_times_do_not_pile_up_while_nobody_reads_them(autojump_clock):
    async with open_world() as world:
        model = world.add_model("m", 0)
        for _ in range(1100):
            await world.call("m", "a").result()
        assert 1000 < model.counters.request.count < 1100
        assert model.statistics().counters.request.count == 1100
