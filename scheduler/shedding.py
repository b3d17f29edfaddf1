"""Judge, from recent service times, whether a request can still meet its deadline."""

from collections import deque
from statistics import median_low

from tercet.scheduler.policies import RequestView

_WINDOW = 9
_FEWEST = 3  # A model's first calls are often its slowest.
# Under overload every request that is served has only just escaped shedding, so without a margin
# any jitter makes it late. A share of the wait leaves a fresh request its whole budget.
_MARGIN = 0.15


class ServiceTimes:
    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_WINDOW)

    def observe(self, seconds: float, *, cut_short: bool) -> None:
        """A run that was cancelled shows only that the model takes at least so long."""
        if not cut_short or seconds > self._estimate():
            self._recent.append(seconds)

    def is_hopeless(self, request: RequestView, now: float) -> bool:
        if len(self._recent) < _FEWEST:
            return False
        return now + self._estimate() + _MARGIN * (now - request.admitted_at) > request.deadline

    def _estimate(self) -> float:
        return median_low(self._recent or [0])
