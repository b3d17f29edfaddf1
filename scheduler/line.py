"""A model's waiting line: by priority, then by arrival. Any call can leave it at once."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain

from tercet.scheduler.call import Call


class Line:
    def __init__(self) -> None:
        # For each priority level, those on time and then those past their queue timeout.
        self._lanes: dict[tuple[int, bool], OrderedDict[Call, None]] = {}
        self._places: dict[Call, tuple[int, bool]] = {}

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, call: Call) -> bool:
        return call in self._places

    def __iter__(self) -> Iterator[Call]:
        return chain.from_iterable(self._lanes.values())

    def waiting_at(self, level: int) -> int:
        return sum(len(self._lanes.get((level, late), ())) for late in (False, True))

    def add(self, call: Call, level: int, *, late: bool = False, first: bool = False) -> None:
        place = self._places[call] = (level, late)
        if place not in self._lanes:
            self._lanes[place] = OrderedDict()
            self._lanes = dict(sorted(self._lanes.items()))
        self._lanes[place][call] = None
        if first:
            self._lanes[place].move_to_end(call, last=False)

    def remove(self, call: Call) -> None:
        place = self._places.pop(call)
        lane = self._lanes[place]
        del lane[call]
        if not lane and len(self._lanes) > 1:  # A config may allow billions of levels.
            del self._lanes[place]
