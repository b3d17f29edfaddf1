"""The engine's statistics in Prometheus' text format, under Triton's names.

Prometheus' own client adds `_total` to a counter's name, which would break Triton's dashboards.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate

from tercet.scheduler.statistics import (
    CANCEL_BUCKETS,
    Cause,
    EngineStatistics,
    ModelStatistics,
    Reason,
)

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_PLAIN: list[tuple[str, str, str, Callable[[ModelStatistics], float]]] = [
    (
        "nv_inference_request_success",
        "counter",
        "Requests that succeeded",
        lambda model: model.tally.outcomes[Cause.DONE],
    ),
    (
        "nv_inference_count",
        "counter",
        "Inferences that succeeded, where a batch of n counts n",
        lambda model: model.tally.inferences,
    ),
    ("nv_inference_exec_count", "counter", "Batches started", lambda model: model.tally.executions),
    (
        "nv_inference_request_duration_us",
        "counter",
        "Microseconds from admission to answer",
        lambda model: model.tally.request_seconds * 1e6,
    ),
    (
        "nv_inference_queue_duration_us",
        "counter",
        "Microseconds from admission to start",
        lambda model: model.tally.queue_seconds * 1e6,
    ),
    (
        "nv_inference_compute_infer_duration_us",
        "counter",
        "Microseconds from start to answer",
        lambda model: model.tally.compute_seconds * 1e6,
    ),
    *(
        (
            f"nv_inference_compute_{side}_duration_us",
            "counter",
            "Zero: this time is part of nv_inference_compute_infer_duration_us",
            lambda model: 0,
        )
        for side in ("input", "output")
    ),
    (
        "nv_inference_pending_request_count",
        "gauge",
        "Requests waiting to start",
        lambda model: model.pending,
    ),
    ("nv_cache_num_hits_per_model", "counter", "Cache hits", lambda m: m.tally.cache_hits),
    ("nv_cache_num_misses_per_model", "counter", "Cache misses", lambda m: m.tally.cache_misses),
    (
        "nv_cache_hit_duration_per_model",
        "counter",
        "Microseconds of looking up hits",
        lambda model: model.tally.cache_hit_seconds * 1e6,
    ),
    (
        "nv_cache_miss_duration_per_model",
        "counter",
        "Microseconds of looking up misses",
        lambda model: model.tally.cache_miss_seconds * 1e6,
    ),
    ("tercet_requests_live", "gauge", "Requests admitted and not yet released", lambda m: m.live),
    ("tercet_instance_restarts_total", "counter", "Processes replaced", lambda m: m.tally.restarts),
]


def render(statistics: EngineStatistics) -> str:
    return "".join(f"{line}\n" for line in _lines(statistics.models))


def _lines(models: tuple[ModelStatistics, ...]) -> Iterator[str]:
    for name, kind, description, value in _PLAIN:
        yield from _heading(name, kind, description)
        yield from (_sample(name, model, int(value(model))) for model in models)

    for gauge in sorted({gauge for model in models for gauge in model.gauges}):
        yield from _heading(gauge[0], "gauge", gauge[1].translate(_ESCAPES))
        yield from (_sample(gauge[0], m, m.gauges[gauge]) for m in models if gauge in m.gauges)

    name = "nv_inference_request_failure"
    yield from _heading(name, "counter", "Requests that failed")
    for model in models:
        yield from (_sample(name, model, model.tally.failures[r], reason=r) for r in Reason)

    name = "tercet_request_outcomes_total"
    yield from _heading(name, "counter", "Requests answered, by the first cause")
    for model in models:
        yield from (_sample(name, model, model.tally.outcomes[c], cause=c) for c in Cause)

    name = "tercet_cancel_to_release_seconds"
    yield from _heading(name, "histogram", "Time from a cancel until the work had stopped")
    for model in models:
        totals = list(accumulate(model.tally.cancel_counts))
        for bound, total in zip([*CANCEL_BUCKETS, "+Inf"], totals, strict=True):
            yield _sample(f"{name}_bucket", model, total, le=str(bound))
        yield _sample(f"{name}_sum", model, model.tally.cancel_seconds)
        yield _sample(f"{name}_count", model, totals[-1])


def _heading(name: str, kind: str, description: str) -> tuple[str, str]:
    return f"# HELP {name} {description}", f"# TYPE {name} {kind}"


def _sample(name: str, model: ModelStatistics, value: float, **labels: str) -> str:
    labels |= {"model": model.name, "version": str(model.version)}
    text = ",".join(f'{key}="{labels[key].translate(_ESCAPES)}"' for key in sorted(labels))
    return f"{name}{{{text}}} {value}"
