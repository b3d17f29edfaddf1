"""The tables of a scenario file, and their bounds. See docs/explanation/simulator.md."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tercet.server.lab.simulate.distributions import Duration, Milliseconds

FORMAT = 1
MAX_SECONDS = 86_400
MAX_WIDTH = 16  # This many steps of an ensemble may run side by side.

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
Count = Annotated[int, Meta(ge=1, le=1024)]
Size = Annotated[int, Meta(ge=0, le=1 << 28)]
Share = Annotated[float, Meta(ge=0, le=1)]
Stage = Name | Annotated[tuple[Name, ...], Meta(min_length=1, max_length=MAX_WIDTH)]


class _Table(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class _Span(_Table, frozen=True, kw_only=True):
    from_s: Seconds = 0
    until_s: Seconds = MAX_SECONDS

    def __post_init__(self) -> None:
        if self.from_s >= self.until_s:
            raise ValueError("`from_s` is not before `until_s`")

    def covers(self, time: float) -> bool:
        return self.from_s <= time < self.until_s


class Model(_Table, frozen=True):
    name: Name
    service_ms: Duration
    per_item_ms: Milliseconds = 0
    responses: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    output_bytes: Size = 1024
    heeds: Literal["cancel", "interrupt", "nothing"] = "cancel"
    check_every_ms: Milliseconds = 0
    restart_ms: Milliseconds = 1000
    calls: Annotated[tuple[Name, ...], Meta(max_length=MAX_WIDTH)] = ()
    # Each of these, if given, replaces what a repository's config says.
    instances: Count | None = None
    concurrency: Count | None = None
    max_batch_size: Count | None = None
    max_queue_delay_ms: Milliseconds | None = None
    max_queue_size: Annotated[int, Meta(ge=0, le=1 << 20)] | None = None
    queue_timeout_ms: Milliseconds | None = None
    cancel_grace_ms: Milliseconds | None = None
    max_sequences: Count | None = None
    sequence_idle_ms: Milliseconds | None = None


class Ensemble(_Table, frozen=True):
    name: Name
    steps: Annotated[tuple[Stage, ...], Meta(min_length=1, max_length=64)]
    max_inflight_requests: Annotated[int, Meta(ge=0, le=1 << 20)] = 0

    @property
    def stages(self) -> list[tuple[str, ...]]:
        return [(stage,) if isinstance(stage, str) else stage for stage in self.steps]


class Callers(_Span, frozen=True):
    model: Name
    rate: Annotated[float, Meta(ge=1e-6, le=1_000_000)]
    arrivals: Literal["poisson", "even"] = "poisson"
    patience_ms: Duration | None = None
    sends_deadline: bool = False
    sequence_length: Count = 1
    read_ms: Milliseconds = 0
    input_bytes: Size = 1024
    priority: Annotated[int, Meta(ge=0, le=1 << 31)] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sends_deadline and self.patience_ms is None:
            raise ValueError("`sends_deadline` needs `patience_ms`")


class Crash(_Table, frozen=True, tag_field="kind", tag="crash"):
    model: Name
    at_s: Seconds
    instance: Annotated[int, Meta(ge=0)] = 0


class Reload(_Table, frozen=True, tag_field="kind", tag="reload"):
    model: Name
    at_s: Seconds


class Error(_Span, frozen=True, tag_field="kind", tag="error"):
    model: Name
    share: Share


class Hang(_Span, frozen=True, tag_field="kind", tag="hang"):
    model: Name
    share: Share
    for_ms: Duration
    heeds: Literal["cancel", "interrupt", "nothing"] = "interrupt"


class Slowdown(_Span, frozen=True, tag_field="kind", tag="slowdown"):
    model: Name
    factor: Annotated[float, Meta(gt=0, le=1000)]


class Scenario(_Table, frozen=True):
    format: int
    duration_s: Annotated[float, Meta(ge=0.001, le=MAX_SECONDS)]
    callers: Annotated[tuple[Callers, ...], Meta(min_length=1)]
    models: Annotated[tuple[Model, ...], Meta(min_length=1, max_length=64)]
    ensembles: Annotated[tuple[Ensemble, ...], Meta(max_length=64)] = ()
    faults: tuple[Crash | Reload | Error | Hang | Slowdown, ...] = ()
    repository: str | None = None
    cancel_grace_ms: Milliseconds = 50
