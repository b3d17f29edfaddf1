"""Distributions of durations, in bounded memory: since the start, and over the last minutes."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import add
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

LATENCY_BUCKETS = (
    *(0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1, 2.5, 5, 10, 30, 60, 300),
)

# A sketch's buckets begin at a microsecond, and each is 2% wider than the one before.
_SMALLEST, _GROWTH, _BUCKETS = 1e-6, 1.02, 1400
_LARGEST = _SMALLEST * _GROWTH ** (_BUCKETS - 2)


@dataclass(slots=True)
class Histogram:
    """Prometheus' kind of histogram. A bucket holds the values up to its bound, inclusive."""

    bounds: tuple[float, ...]
    counts: list[int]  # One for each bound, then one for the rest.
    sum: float = 0

    @classmethod
    def empty(cls, bounds: Sequence[float] = LATENCY_BUCKETS) -> Self:
        return cls(tuple(bounds), [0] * (len(bounds) + 1))

    @property
    def count(self) -> int:
        return sum(self.counts)

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value

    def observe_many(self, values: Floats) -> None:
        added = np.bincount(np.searchsorted(self.bounds, values), minlength=len(self.counts))
        self.counts = list(map(add, self.counts, added.tolist()))
        self.sum += float(values.sum())

    def copy(self) -> "Histogram":
        return Histogram(self.bounds, self.counts.copy(), self.sum)


@dataclass(frozen=True, slots=True, eq=False)
class Sketch:
    """Numbered series of seconds, with quantiles to within 1%. It stores only the used buckets."""

    keys: NDArray[np.uint16]  # Each is a series' number times `_BUCKETS`, plus a bucket. They rise.
    counts: NDArray[np.uint32]

    @classmethod
    def of(cls, series: Mapping[int, Floats]) -> Self:
        keys = [_bucket(seconds) + number * _BUCKETS for number, seconds in series.items()]
        return cls._from_totals(np.bincount(np.concatenate(keys)))

    @classmethod
    def merge(cls, sketches: Iterable["Sketch"]) -> Self:
        keys, counts = zip(*((each.keys, each.counts) for each in (EMPTY, *sketches)), strict=True)
        return cls._from_totals(np.bincount(np.concatenate(keys), np.concatenate(counts)))

    @classmethod
    def _from_totals(cls, totals: NDArray[np.intp]) -> Self:
        used = np.flatnonzero(totals)
        return cls(used.astype(np.uint16), totals[used].astype(np.uint32))

    def quantiles(self, series: int, fractions: Sequence[float]) -> list[float]:
        """Return each quantile by nearest rank, or NaN if the series has no values."""
        first = series * _BUCKETS
        start, end = self.keys.searchsorted((first, first + _BUCKETS))
        if start == end:
            return [math.nan] * len(fractions)
        ranks = self.counts[start:end].cumsum()
        found = ranks.searchsorted(np.multiply(fractions, ranks[-1]) - 1e-6)
        buckets = (self.keys[start + found] - first).tolist()
        return [_SMALLEST * _GROWTH ** (bucket - 0.5) if bucket else 0.0 for bucket in buckets]


EMPTY = Sketch(np.empty(0, np.uint16), np.empty(0, np.uint32))


def _bucket(seconds: Floats) -> NDArray[np.intp]:
    steps = np.log(seconds.clip(_SMALLEST, _LARGEST) / _SMALLEST) / math.log(_GROWTH)
    buckets: NDArray[np.intp] = np.ceil(steps).astype(np.intp)
    return buckets
