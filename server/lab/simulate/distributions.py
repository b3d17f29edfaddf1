"""Durations as a scenario writes them: milliseconds, or a distribution of milliseconds."""

import math
from random import Random
from typing import Annotated

from msgspec import Meta, Struct

MAX_MS = 3_600_000
Milliseconds = Annotated[float, Meta(ge=0, le=MAX_MS)]


class _Distribution(
    Struct, frozen=True, forbid_unknown_fields=True, tag_field="kind", tag=str.lower
):
    pass


class Exponential(_Distribution, frozen=True):
    mean: Milliseconds


class Uniform(_Distribution, frozen=True):
    low: Milliseconds
    high: Milliseconds

    def __post_init__(self) -> None:
        if self.low > self.high:
            raise ValueError("`low` is above `high`")


class Lognormal(_Distribution, frozen=True):
    median: Milliseconds
    sigma: Annotated[float, Meta(ge=0, le=5)]


class Samples(_Distribution, frozen=True):
    values: Annotated[tuple[Milliseconds, ...], Meta(min_length=1)]


Duration = Milliseconds | Exponential | Uniform | Lognormal | Samples


def stream(seed: int, *key: object) -> Random:
    """Make a generator for one purpose, so that other draws cannot shift its numbers.

    `Random` hashes a text seed with SHA-512, so the result is the same in every process.
    """
    return Random(repr((seed, *key)))


def draw(duration: Duration, random: Random) -> float:
    """Draw a duration in seconds, rounded to whole microseconds."""
    match duration:
        case Exponential(mean):
            milliseconds = mean * random.expovariate(1)
        case Uniform(low, high):
            milliseconds = random.uniform(low, high)
        case Lognormal(median, sigma):
            milliseconds = median * math.exp(random.normalvariate(0, sigma))
        case Samples(values):
            milliseconds = random.choice(values)
        case _:
            milliseconds = duration
    return round(min(milliseconds, MAX_MS) / 1000, 6)
