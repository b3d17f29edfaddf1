"""Decide when a queue drops requests that can no longer meet their deadlines.

An estimate of the service time can be wrong, as when requests differ in cost. So a queue sheds
only while it has evidence of overload: from when a request that waited in it really runs out of
time, until its model has a free slot and nothing to put there.
"""

from collections import deque
from collections.abc import Sized
from statistics import median_low

from tercet.scheduler.call import Call

_WINDOW = 9
_FEWEST = 3  # A model's first calls are often its slowest.
# Under overload every request that is served has only just escaped shedding, so without a margin
# any jitter makes it late. A share of the wait leaves a fresh request its whole budget.
_MARGIN = 0.15
# A queue is to blame for a miss if the request used this share of its time before it left there.
_WAITED = 0.1
# A caller's own timer may fire before the server's, so a cancel this late is a miss too.
_NEARLY_ALL = 0.9


class Shedder:
    def __init__(self, queue: Sized) -> None:
        self.overloaded = False
        self._queue = queue
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._estimate: float | None = None

    @property
    def estimate(self) -> float:
        """The model's service time, or zero until enough is known."""
        if self._estimate is None:
            self._estimate = median_low(self._recent) if len(self._recent) >= _FEWEST else 0
        return self._estimate

    def observe(self, seconds: float, *, cut_short: bool) -> None:
        """A run that was cancelled shows only that the model takes at least so long."""
        if not cut_short or seconds > self.estimate:
            self._recent.append(seconds)
            self._estimate = None

    def watch(self, call: Call, now: float) -> None:
        """The call is leaving the queue. Learn whether its request then misses its deadline."""
        owner = call.deadline_owner
        if _share_used(owner, now) > _WAITED and self._judge not in owner.on_cancel:
            owner.on_cancel += (self._judge,)

    def should_shed(self, call: Call, now: float) -> bool:
        needed = self.estimate + call.time_after + _MARGIN * (now - call.root.admitted_at)
        return self.overloaded and self.estimate > 0 and now + needed > call.deadline

    def _judge(self, call: Call, now: float) -> None:
        if self._queue and _share_used(call, now) >= _NEARLY_ALL:
            self.overloaded = True


def _share_used(call: Call, now: float) -> float:
    allowed = call.deadline - call.admitted_at
    return (now - call.admitted_at) / allowed if allowed > 0 else 0
