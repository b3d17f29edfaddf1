"""The metrics that models define. Each instance reports its own running totals."""

import operator
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

MAX_SERIES = 1000  # For each instance.
RESERVED = ("tercet_", "nv_inference_", "nv_cache_")  # How the server's own names begin.
# The gauge by which an instance says that its model's `is_ready` has failed.
UNREADY = ("tercet_instances_unready", "Instances whose is_ready does not return True")
# A language model's instances report these histograms, although their names are reserved.
FIRST_TOKEN = ("tercet_llm_time_to_first_token_seconds", "Time from arrival to the first token")
INTER_TOKEN = ("tercet_llm_inter_token_seconds", "Time from one token of an answer to the next")

Kind = Literal["counter", "gauge", "histogram"]
MetricName = Annotated[str, msgspec.Meta(pattern=r"\A[a-zA-Z_:][\w:]*\Z", max_length=256)]
LabelName = Annotated[str, msgspec.Meta(pattern=r"\A(?!__)[a-zA-Z_]\w*\Z", max_length=256)]
Text = Annotated[str, msgspec.Meta(max_length=1024)]
Labels = Annotated[tuple[tuple[LabelName, Text], ...], msgspec.Meta(max_length=32)]
Key = tuple[str, Labels]


class Series(msgspec.Struct, gc=False):
    """One name with one set of labels. Decoding it checks all that Prometheus asks."""

    name: MetricName
    description: Text
    kind: Kind
    labels: Labels = ()
    bounds: Annotated[tuple[float, ...], msgspec.Meta(max_length=128)] = ()
    counts: list[int] = []  # Of a histogram: one for each bound, then one for the rest.
    added: float = 0  # All that was incremented or observed; for a gauge, since it was set.
    base: float = 0  # What a gauge was last set to,
    set_at: float = 0  # and when, on the wall clock.
    deleted: bool = False

    def __post_init__(self) -> None:
        names = [name for name, _ in self.labels]
        if not "".join([self.name, *names]).isascii():
            raise ValueError("the names of a metric and its labels must be ASCII")
        if not all(map(operator.lt, names, names[1:])):
            raise ValueError("labels must be sorted, each name once")
        if self.kind == "histogram":
            limits = (-float("inf"), *self.bounds, float("inf"))
            if not all(map(operator.lt, limits, limits[1:])):
                raise ValueError("a histogram's buckets must be finite, and rise")
            if "le" in names or len(self.counts) != len(self.bounds) + 1:
                raise ValueError("a histogram has a count for each bucket, and no label 'le'")
        elif self.bounds or self.counts:
            raise ValueError("only a histogram has buckets")

    @property
    def key(self) -> Key:
        return self.name, self.labels

    @property
    def value(self) -> float:
        return self.base + self.added

    def plus(self, other: "Series") -> "Series":
        """Add up two series. If their definitions differ, return this one unchanged."""
        if (self.kind, self.bounds) != (other.kind, other.bounds):
            return self
        latest = other if other.set_at > self.set_at else self
        counts = list(map(operator.add, self.counts, other.counts))
        return replace(latest, counts=counts, added=self.added + other.added)


def keep(kept: dict[Key, Series], series: Series) -> None:
    """Note an instance's report, within the bound."""
    if series.deleted:
        kept.pop(series.key, None)
    elif series.key in kept or len(kept) < MAX_SERIES:
        kept[series.key] = series


def merge(many: Iterable[Series]) -> list[Series]:
    merged: dict[Key, Series] = {}
    for series in many:
        merged[series.key] = merged[series.key].plus(series) if series.key in merged else series
    return list(merged.values())


def carry_over(earlier: list[Series], ended: Iterable[Series]) -> list[Series]:
    """What instances leave behind when they end, so that no counter falls at a restart."""
    return merge([*earlier, *(s for s in ended if s.kind != "gauge")])[-MAX_SERIES:]
