"""A model's last five minutes, in intervals of five seconds. An idle interval takes no memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from tercet.scheduler.histograms import EMPTY, Floats, Sketch

INTERVAL = 5
KEPT = 60  # This many intervals are kept.
MINUTE = 12  # Quantiles cover this many whole intervals, and the present one.


class Duration(IntEnum):
    """The series of an interval's sketch."""

    REQUEST = 0
    QUEUE = 1
    COMPUTE = 2
    CACHE_HIT = 3
    CACHE_MISS = 4


@dataclass(slots=True)
class Interval:
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    sketch: Sketch = EMPTY
    _latency: list[float] | None = None

    @property
    def latency(self) -> list[float]:
        """The median and the 99th percentile of its requests. They outlast the sketch."""
        if self._latency is None:
            self._latency = self.sketch.quantiles(Duration.REQUEST, (0.5, 0.99))
        return self._latency

    def add(self, series: Mapping[int, Floats]) -> None:
        self.sketch = Sketch.merge((self.sketch, Sketch.of(series)))
        if Duration.REQUEST in series:
            self.succeeded += len(series[Duration.REQUEST])
            self._latency = None

    def drop_sketch(self) -> None:
        self._latency, self.sketch = self.latency, EMPTY


class Recent:
    def __init__(self) -> None:
        self._intervals: dict[int, Interval] = {}  # The key is the time divided by `INTERVAL`.

    def at(self, time: float) -> Interval:
        number = int(time // INTERVAL)
        if number not in self._intervals:
            self._intervals = {n: each for n, each in self._intervals.items() if n > number - KEPT}
            self._intervals[number] = Interval()
        return self._intervals[number]

    def add(self, times: Floats, series: Mapping[int, Floats]) -> None:
        """Add a value of each series for each of `times`, which rise. NaN stands for no value."""
        end = int(times.searchsorted(times[-1] - KEPT * INTERVAL))
        while (start := end) < len(times):
            time = float(times[start])
            end = int(times.searchsorted((time // INTERVAL + 1) * INTERVAL))
            parts = {number: values[start:end] for number, values in series.items()}
            self.at(time).add({number: part[~np.isnan(part)] for number, part in parts.items()})
        oldest = int(times[-1] // INTERVAL) - MINUTE
        for number, interval in self._intervals.items():
            if number < oldest and interval.sketch is not EMPTY:
                interval.drop_sketch()

    def since(self, now: float, count: int) -> Iterator[tuple[int, Interval]]:
        """Yield the used intervals among the last `count`, each with its age. The present is 0."""
        present = int(now // INTERVAL)
        for number in sorted(self._intervals):
            if present - number < count:
                yield present - number, self._intervals[number]

    def last_minute(self, now: float) -> Sketch:
        sketches = [interval.sketch for _, interval in self.since(now, MINUTE + 1)]
        return Sketch.merge(sketches) if sketches else EMPTY
