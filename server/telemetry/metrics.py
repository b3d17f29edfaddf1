"""The engine's statistics in Prometheus' text format, under Triton's names.

Prometheus' own client adds `_total` to a counter's name, which would break Triton's dashboards.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

from tercet.scheduler.custom_metrics import RESERVED, Series, merge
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
        lambda model: model.counters.outcomes[Cause.DONE],
    ),
    (
        "nv_inference_count",
        "counter",
        "Inferences that succeeded, where a batch of n counts n",
        lambda model: model.counters.inferences,
    ),
    (
        "nv_inference_exec_count",
        "counter",
        "Batches started",
        lambda model: model.counters.executions,
    ),
    (
        "nv_inference_request_duration_us",
        "counter",
        "Microseconds from admission to answer",
        lambda model: model.counters.request_seconds * 1e6,
    ),
    (
        "nv_inference_queue_duration_us",
        "counter",
        "Microseconds from admission to start",
        lambda model: model.counters.queue_seconds * 1e6,
    ),
    (
        "nv_inference_compute_infer_duration_us",
        "counter",
        "Microseconds from start to answer",
        lambda model: model.counters.compute_seconds * 1e6,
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
    ("nv_cache_num_hits_per_model", "counter", "Cache hits", lambda m: m.counters.cache_hits),
    ("nv_cache_num_misses_per_model", "counter", "Cache misses", lambda m: m.counters.cache_misses),
    (
        "nv_cache_hit_duration_per_model",
        "counter",
        "Microseconds of looking up hits",
        lambda model: model.counters.cache_hit_seconds * 1e6,
    ),
    (
        "nv_cache_miss_duration_per_model",
        "counter",
        "Microseconds of looking up misses",
        lambda model: model.counters.cache_miss_seconds * 1e6,
    ),
    ("tercet_requests_live", "gauge", "Requests admitted and not yet released", lambda m: m.live),
    (
        "tercet_instance_restarts_total",
        "counter",
        "Processes replaced",
        lambda m: m.counters.restarts,
    ),
]


def render(statistics: EngineStatistics) -> str:
    lines = list(_lines(statistics.models))
    if series := merge(series for model in statistics.models for series in model.series):
        taken = {line.split()[2] for line in lines if line.startswith("# TYPE")}
        lines += _custom_lines(series, taken)
    return "".join(f"{line}\n" for line in lines)


def _lines(models: tuple[ModelStatistics, ...]) -> Iterator[str]:
    for name, kind, description, value in _PLAIN:
        yield from _heading(name, kind, description)
        yield from (_sample(name, model, int(value(model))) for model in models)

    for gauge in sorted({gauge for model in models for gauge in model.gauges}):
        yield from _heading(gauge[0], "gauge", gauge[1])
        yield from (_sample(gauge[0], m, m.gauges[gauge]) for m in models if gauge in m.gauges)

    name = "nv_inference_request_failure"
    yield from _heading(name, "counter", "Requests that failed")
    for model in models:
        yield from (_sample(name, model, model.counters.failures[r], reason=r) for r in Reason)

    name = "tercet_request_outcomes_total"
    yield from _heading(name, "counter", "Requests answered, by the first cause")
    for model in models:
        yield from (_sample(name, model, model.counters.outcomes[c], cause=c) for c in Cause)

    name = "tercet_cancel_to_release_seconds"
    yield from _heading(name, "histogram", "Time from a cancel until the work had stopped")
    for model in models:
        totals = list(accumulate(model.counters.cancel_counts))
        for bound, total in zip([*CANCEL_BUCKETS, "+Inf"], totals, strict=True):
            yield _sample(f"{name}_bucket", model, total, le=str(bound))
        yield _sample(f"{name}_sum", model, model.counters.cancel_seconds)
        yield _sample(f"{name}_count", model, totals[-1])


def _custom_lines(many: Iterable[Series], taken: set[str]) -> Iterator[str]:
    """Prometheus refuses a whole page for one clash, so of two uses of a name the first stands."""
    families: dict[str, list[Series]] = {}
    for series in many:
        families.setdefault(series.name, []).append(series)
    for name, family in sorted(families.items()):
        kind = family[0].kind
        names = {name + end for end in ("", "_bucket", "_sum", "_count")}
        names = names if kind == "histogram" else {name}
        if names & taken or name.startswith(RESERVED):
            continue
        taken |= names
        yield from _heading(name, kind, family[0].description)
        for series in family:
            if series.kind != kind:
                continue
            labels = dict(series.labels)
            if kind != "histogram":
                yield _line(name, labels, _number(series.value))
                continue
            totals = list(accumulate(series.counts))
            for bound, total in zip([*series.bounds, math.inf], totals, strict=True):
                yield _line(f"{name}_bucket", labels | {"le": _number(bound)}, total)
            yield _line(f"{name}_sum", labels, _number(series.value))
            yield _line(f"{name}_count", labels, totals[-1])


def _heading(name: str, kind: str, description: str) -> tuple[str, str]:
    text = description.replace("\\", r"\\").replace("\n", r"\n")
    return f"# HELP {name} {text}", f"# TYPE {name} {kind}"


def _sample(name: str, model: ModelStatistics, value: float, **labels: str) -> str:
    return _line(name, labels | {"model": model.name, "version": str(model.version)}, value)


def _line(name: str, labels: dict[str, str], value: float | str) -> str:
    text = ",".join(f'{key}="{labels[key].translate(_ESCAPES)}"' for key in sorted(labels))
    return f"{name}{{{text}}} {value}" if text else f"{name} {value}"


def _number(value: float) -> str:
    text = repr(value).removesuffix(".0")
    return {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}.get(text, text)
