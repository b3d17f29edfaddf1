"""The time that a served ensemble's request spent outside its steps.

The simulator's scheduler takes no time, but that of a server which is short of CPU does.
"""

from collections import defaultdict
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from tercet.scheduler.statistics import Cause
from tercet.server.lab.simulate.recorded import Recorded


class Overhead(NamedTuple):
    before: float = 0  # This passed before its first step.
    later: float = 0  # This passed between its steps, and after the last.


class Overheads:
    def __init__(self, requests: Sequence[Recorded]) -> None:
        self._whole: dict[str, list[float]] = defaultdict(list)
        for request in requests:
            if request.is_ensemble and request.children and request.cause is Cause.DONE:
                self._whole[request.model].append(_seen(request).later)

    def of(self, request: Recorded, random: Random) -> Overhead:
        """A request that was cut short would have gone on to lose as much as a whole one."""
        if not request.is_ensemble:
            return Overhead()
        seen, whole = _seen(request), self._whole.get(request.model)
        if request.cause is Cause.DONE or not whole:
            return seen
        return Overhead(seen.before, max(seen.later, random.choice(whole)))


def _seen(request: Recorded) -> Overhead:
    gaps, busy_until = [], request.admitted
    for step in request.children:
        # Until its model last released a call, the step may have waited for an inflight limit.
        gaps.append(max(0, step.admitted - max(busy_until, step.last_release)))
        busy_until = max(busy_until, step.answered)
    if not gaps:
        return Overhead()
    if request.cause is Cause.DONE or request.responses:  # No further step was waiting to begin.
        gaps.append(max(0, request.answered - busy_until))
    return Overhead(gaps[0], sum(gaps[1:]))
