"""Which of a model's free instances gets the next batch."""

import random
from collections.abc import Sequence
from enum import StrEnum
from typing import Protocol, TypeVar


class Candidate(Protocol):
    turn: int  # Higher for one that was chosen more recently.

    @property
    def load(self) -> int: ...


C = TypeVar("C", bound=Candidate)


class Routing(StrEnum):
    LEAST_LOADED = "least_loaded"
    ROUND_ROBIN = "round_robin"
    RANDOM = "random"
    POWER_OF_TWO = "power_of_two"

    def choose(self, free: Sequence[C]) -> C:
        if self is Routing.RANDOM:
            return random.choice(free)
        if self is Routing.ROUND_ROBIN:
            return min(free, key=lambda candidate: candidate.turn)
        if self is Routing.POWER_OF_TWO:
            free = random.sample(free, min(2, len(free)))
        return min(free, key=lambda candidate: (candidate.load, candidate.turn))
