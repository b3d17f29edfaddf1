"""A model's waiting line: by priority, then by arrival or a queue order. Any call can leave it.

While a call that belongs to a sequence or a stream is waiting, the queue order is set aside.
"""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, islice

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.policies import QueueOrder


class RequestQueue:
    def __init__(self, order: QueueOrder | None) -> None:
        self._order = order
        self._ordered_calls = 0
        # For each priority level, those on time and then those past their queue timeout.
        self._lanes: dict[tuple[int, bool], OrderedDict[Call, None]] = {}
        self._places: dict[Call, tuple[int, bool]] = {}

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, call: Call) -> bool:
        return call in self._places

    def __iter__(self) -> Iterator[Call]:
        if (order := self._order) is None or self._ordered_calls:
            return chain.from_iterable(self._lanes.values())
        now = trio.current_time()
        lanes = filter(None, self._lanes.values())
        return chain.from_iterable(order.arrange(lane.keys(), now) for lane in lanes)

    def newest(self, count: int) -> Iterator[Call]:
        return islice(reversed(self._places), count)

    def waiting_at(self, level: int) -> int:
        return sum(len(self._lanes.get((level, late), ())) for late in (False, True))

    def add(self, call: Call, level: int, *, late: bool = False, first: bool = False) -> None:
        place = self._places[call] = (level, late)
        if place not in self._lanes:
            self._lanes[place] = OrderedDict()
            self._lanes = dict(sorted(self._lanes.items()))
        self._lanes[place][call] = None
        self._ordered_calls += call.ordered
        if first:
            self._lanes[place].move_to_end(call, last=False)

    def remove(self, call: Call) -> None:
        place = self._places.pop(call)
        lane = self._lanes[place]
        del lane[call]
        self._ordered_calls -= call.ordered
        if not lane and len(self._lanes) > 1:  # A config may allow billions of levels.
            del self._lanes[place]
