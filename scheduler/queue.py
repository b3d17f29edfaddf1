"""A model's queue: by priority level, and then by arrival or a queue order. Any call can leave it.

While a call that belongs to a sequence or a stream is waiting, the queue order is set aside.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, islice

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.errors import Code
from tercet.scheduler.policies import CallOrder
from tercet.scheduler.spec import Batching, ModelSpec
from tercet.scheduler.statistics import Reason


class RequestQueue:
    def __init__(self, order: CallOrder | None) -> None:
        self._order = order
        self._ordered_calls = 0
        # Each priority level has its calls that are on time, and then those past their timeout.
        self._levels: dict[tuple[int, bool], OrderedDict[Call, None]] = {}
        self.calls: dict[Call, tuple[int, bool]] = {}  # Each has its key in `_levels`.

    def __iter__(self) -> Iterator[Call]:
        if (order := self._order) is None or self._ordered_calls:
            return chain.from_iterable(self._levels.values())
        now = trio.current_time()
        levels = filter(None, self._levels.values())
        return chain.from_iterable(order.arrange(calls.keys(), now) for calls in levels)

    def newest(self, count: int) -> Iterator[Call]:
        return islice(reversed(self.calls), count)

    def waiting_at(self, level: int) -> int:
        return sum(len(self._levels.get((level, late), ())) for late in (False, True))

    def add(self, call: Call, level: int, *, late: bool = False, first: bool = False) -> None:
        key = self.calls[call] = (level, late)
        if key not in self._levels:
            self._levels[key] = OrderedDict()
            self._levels = dict(sorted(self._levels.items()))
        self._levels[key][call] = None
        self._ordered_calls += call.ordered
        if first:
            self._levels[key].move_to_end(call, last=False)

    def remove(self, call: Call) -> None:
        key = self.calls.pop(call)
        calls = self._levels[key]
        del calls[call]
        self._ordered_calls -= call.ordered
        if not calls and len(self._levels) > 1:  # A config may allow billions of levels.
            del self._levels[key]


def priority_level(call: Call, batching: Batching | None) -> int:
    return batching.level(int(call.request.parameters.get("priority", 0))) if batching else 0


def timeout_at(call: Call, batching: Batching) -> float:
    """When the call's time in the queue is up, by its level's policy and its own `timeout`."""
    policy = batching.policy(priority_level(call, batching))
    asked = int(call.request.parameters.get("timeout", 0)) / 1e6 if policy.allow_override else 0
    return call.admitted_at + (min(policy.timeout, asked or math.inf) or math.inf)


def expire(call: Call, spec: ModelSpec) -> None:
    message = f"Request timeout expired in the queue of model '{spec.name}'"
    call.fail(message, Code.UNAVAILABLE, Reason.REJECTED)
