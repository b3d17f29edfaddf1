"""The engine's statistics in Prometheus' text format, under Triton's names.

Prometheus' own client adds `_total` to a counter's name, which would break Triton's dashboards.
"""

import math
from collections.abc import Iterable, Iterator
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

# Each of these counters has a description, and the field of a model's `Counters` that it shows.
_COUNTS = {
    "nv_inference_count": ("Inferences that succeeded, where a batch of n counts n", "inferences"),
    "nv_inference_exec_count": ("Batches started", "executions"),
    "nv_cache_num_hits_per_model": ("Cache hits", "cache_hits"),
    "nv_cache_num_misses_per_model": ("Cache misses", "cache_misses"),
    "tercet_instance_restarts_total": ("Processes replaced", "restarts"),
}
_MICROSECONDS = {
    "nv_inference_request_duration_us": ("from admission to answer", "request_seconds"),
    "nv_inference_queue_duration_us": ("from admission to start", "queue_seconds"),
    "nv_inference_compute_infer_duration_us": ("from start to answer", "compute_seconds"),
    "nv_cache_hit_duration_per_model": ("of looking up hits", "cache_hit_seconds"),
    "nv_cache_miss_duration_per_model": ("of looking up misses", "cache_miss_seconds"),
}


def render(statistics: EngineStatistics) -> str:
    lines = list(_lines(statistics.models))
    if series := merge(series for model in statistics.models for series in model.series):
        taken = {line.split()[2] for line in lines if line.startswith("# TYPE")}
        lines += _custom_lines(series, taken)
    return "".join(f"{line}\n" for line in lines)


def _lines(models: tuple[ModelStatistics, ...]) -> Iterator[str]:
    def family(name: str, kind: str, description: str, values: Iterable[float]) -> Iterator[str]:
        yield from _heading(name, kind, description)
        yield from (_sample(name, m, int(value)) for m, value in zip(models, values, strict=True))

    done = (model.counters.outcomes[Cause.DONE] for model in models)
    yield from family("nv_inference_request_success", "counter", "Requests that succeeded", done)
    for name, (text, field) in _COUNTS.items():
        yield from family(name, "counter", text, (getattr(m.counters, field) for m in models))
    for name, (text, field) in _MICROSECONDS.items():
        totals_us = (getattr(model.counters, field) * 1e6 for model in models)
        yield from family(name, "counter", f"Microseconds {text}", totals_us)
    for side in ("input", "output"):
        text = "Zero: this time is part of nv_inference_compute_infer_duration_us"
        name = f"nv_inference_compute_{side}_duration_us"
        yield from family(name, "counter", text, [0] * len(models))
    name, text = "nv_inference_pending_request_count", "Requests waiting to start"
    yield from family(name, "gauge", text, (model.pending for model in models))
    name, text = "tercet_requests_live", "Requests admitted and not yet released"
    yield from family(name, "gauge", text, (model.live for model in models))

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
