"""Estimates how long something would have lasted, where a log shows only that it lasted so long."""

from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter
from random import Random
from typing import Generic, TypeVar

T = TypeVar("T")


class Survival(Generic[T]):
    """The Kaplan-Meier estimate of a duration's distribution.

    To draw only from the durations that were seen whole would favour the short ones, because the
    long ones are those that get cut short.
    """

    def __init__(self, whole: Iterable[tuple[float, T]], cut_short: Iterable[float]) -> None:
        self._whole = sorted(whole, key=itemgetter(0))
        self._ended: list[float] = []  # This share has ended, by each of the whole durations.
        cuts, lasting = sorted(cut_short), 1.0
        for index, (seconds, _) in enumerate(self._whole):
            at_risk = len(self._whole) - index + len(cuts) - bisect_right(cuts, seconds)
            lasting *= 1 - 1 / at_risk
            self._ended.append(1 - lasting)

    def draw(self, random: Random, longer_than: float = -1) -> T | None:
        """Draw one that lasted longer. None stands for those that outlast all that were seen."""
        first = bisect_right(self._whole, longer_than, key=itemgetter(0))
        share = random.uniform(self._ended[first - 1] if first else 0, 1)
        index = bisect_right(self._ended, share, first)
        return self._whole[index][1] if index < len(self._whole) else None
