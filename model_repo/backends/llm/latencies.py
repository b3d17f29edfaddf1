"""The histograms of the time to an answer's first token, and between its tokens."""

import time
from collections.abc import Iterator

from tercet.scheduler.custom_metrics import FIRST_TOKEN, INTER_TOKEN, Labels, Series
from tercet.scheduler.histograms import Histogram


class Latencies:
    def __init__(self, labels: Labels) -> None:
        self._labels = labels
        self._histograms = {metric: Histogram.empty() for metric in (FIRST_TOKEN, INTER_TOKEN)}
        self._changed = set(self._histograms)

    def observe(self, since: float, *, is_first: bool) -> float:
        """Count a token, and return its time. That is on the wall clock, which servers share."""
        now, metric = time.time(), FIRST_TOKEN if is_first else INTER_TOKEN
        self._histograms[metric].observe(max(0, now - since))
        self._changed.add(metric)
        return now

    def take_changed(self) -> Iterator[Series]:
        while self._changed:
            found = self._histograms[metric := self._changed.pop()].copy()
            yield Series(*metric, "histogram", self._labels, found.bounds, found.counts, found.sum)
