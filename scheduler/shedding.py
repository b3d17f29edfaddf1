"""Judge, from recent service times, whether a request can still meet its deadline."""

from collections import deque
from statistics import median_low

from tercet.scheduler.call import Call

_WINDOW = 9
_FEWEST = 3  # A model's first calls are often its slowest.
# Under overload every request that is served has only just escaped shedding, so without a margin
# any jitter makes it late. A share of the wait leaves a fresh request its whole budget.
_MARGIN = 0.15


class ServiceTimes:
    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._estimate: float | None = None

    @property
    def estimate(self) -> float:
        """Zero, until enough is known."""
        if self._estimate is None:
            self._estimate = median_low(self._recent) if len(self._recent) >= _FEWEST else 0
        return self._estimate

    def observe(self, seconds: float, *, cut_short: bool) -> None:
        """A run that was cancelled shows only that the model takes at least so long."""
        if not cut_short or seconds > self.estimate:
            self._recent.append(seconds)
            self._estimate = None

    def is_hopeless(self, call: Call, now: float) -> bool:
        needed = self.estimate + call.time_after + _MARGIN * (now - call.root.admitted_at)
        return self.estimate > 0 and now + needed > call.deadline
