"""The engine's statistics in Prometheus' text format, under Triton's names.

Prometheus' own client adds `_total` to a counter's name, which would break Triton's dashboards.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate
from operator import attrgetter

import trio

from tercet.scheduler.custom_metrics import FIRST_TOKEN, INTER_TOKEN, RESERVED, Series, merge
from tercet.scheduler.histograms import Histogram
from tercet.scheduler.recent import Duration
from tercet.scheduler.statistics import Cause, Counters, EngineStatistics, ModelStatistics, Reason
from tercet.server.settings.metrics_config import MetricsConfig

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

_Models = dict[str, ModelStatistics]  # The key is the model's labels, as text.

# Each of these metrics has a description, and the field of a model's `Counters` that it shows.
_COUNTS = {
    "nv_inference_count": ("Inferences that succeeded, where a batch of n counts n", "inferences"),
    "nv_inference_exec_count": ("Batches started", "executions"),
    "nv_cache_num_hits_per_model": ("Cache hits", "cache_hits"),
    "nv_cache_num_misses_per_model": ("Cache misses", "cache_misses"),
    "tercet_instance_restarts_total": ("Processes replaced", "restarts"),
}
_HISTOGRAMS = {
    "tercet_request_duration_seconds": ("Time from admission to answer", "request"),
    "tercet_queue_duration_seconds": ("Time from admission to start", "queue"),
    "tercet_compute_duration_seconds": ("Time from start to answer", "compute"),
    "tercet_first_response_seconds": ("Time from admission to first response", "first_response"),
    "tercet_cancel_to_release_seconds": ("Time from a cancel until the work had stopped", "cancel"),
}
_TRITON_HISTOGRAMS = {
    "nv_inference_first_response_histogram_ms": (
        "Milliseconds from admission to first response",
        "first_response_ms",
    )
}
# Triton has each of these as a counter, with `duration` in its name, and as a `summary`.
_MICROSECONDS = {
    "nv_inference_request_{}_us": ("from admission to answer", Duration.REQUEST),
    "nv_inference_queue_{}_us": ("from admission to start", Duration.QUEUE),
    "nv_inference_compute_input_{}_us": ("of copying inputs: 0, as it counts as compute", None),
    "nv_inference_compute_infer_{}_us": ("from start to answer", Duration.COMPUTE),
    "nv_inference_compute_output_{}_us": ("of copying outputs: 0, as it counts as compute", None),
    "nv_cache_hit_{}_per_model": ("of looking up hits", Duration.CACHE_HIT),
    "nv_cache_miss_{}_per_model": ("of looking up misses", Duration.CACHE_MISS),
}


def render(statistics: EngineStatistics, config: MetricsConfig | None = None) -> str:
    config = config or MetricsConfig()
    models = {_labels({"model": m.name, "version": str(m.version)}): m for m in statistics.models}
    lines = list(_counts(models))
    if config.counter_latencies:
        lines += _latency_counters(models)
    if config.summary_latencies:
        lines += _summaries(models, config.summary_quantiles)
    histograms = _HISTOGRAMS | (_TRITON_HISTOGRAMS if config.histogram_latencies else {})
    for name, (text, field) in histograms.items():
        lines += _heading(name, "histogram", text)
        for labels, model in models.items():
            lines += _histogram(name, labels, getattr(model.counters, field))
    if series := merge(series for model in statistics.models for series in model.series):
        taken = {line.split()[2] for line in lines if line.startswith("# TYPE")}
        lines += _custom_lines(series, taken)
    return "\n".join([*lines, ""])


def _counts(models: _Models) -> Iterator[str]:
    def family(name: str, kind: str, description: str, field: str) -> Iterator[str]:
        yield from _heading(name, kind, description)
        read = attrgetter(field)
        yield from (f"{name}{{{labels}}} {read(model)}" for labels, model in models.items())

    yield from family(
        "nv_inference_request_success",
        "counter",
        "Requests that succeeded",
        "counters.request.count",
    )
    for name, (text, field) in _COUNTS.items():
        yield from family(name, "counter", text, f"counters.{field}")
    name, text = "nv_inference_pending_request_count", "Requests waiting to start"
    yield from family(name, "gauge", text, "pending")
    name, text = "tercet_requests_live", "Requests admitted and not yet released"
    yield from family(name, "gauge", text, "live")

    for gauge in sorted({gauge for model in models.values() for gauge in model.gauges}):
        yield from _heading(gauge[0], "gauge", gauge[1])
        for labels, model in models.items():
            if gauge in model.gauges:
                yield _line(gauge[0], labels, model.gauges[gauge])

    name = "nv_inference_request_failure"
    yield from _heading(name, "counter", "Requests that failed")
    for model in models.values():
        head, tail = _labels({"model": model.name}), f'version="{model.version}"'
        failures = model.counters.failures
        yield from (f'{name}{{{head},reason="{r}",{tail}}} {failures[r]}' for r in Reason)

    name = "tercet_request_outcomes_total"
    yield from _heading(name, "counter", "Requests answered, by the first cause")
    for labels, model in models.items():
        outcomes = model.counters.outcomes
        yield from (f'{name}{{cause="{c}",{labels}}} {outcomes[c]}' for c in Cause)


def _latency_counters(models: _Models) -> Iterator[str]:
    for pattern, (text, duration) in _MICROSECONDS.items():
        name = pattern.format("duration")
        yield from _heading(name, "counter", f"Microseconds {text}")
        for labels, model in models.items():
            yield _line(name, labels, int(_total(model.counters, duration)[1] * 1e6))


def _summaries(models: _Models, fractions: tuple[float, ...]) -> Iterator[str]:
    """As in Triton, the quantiles cover the last minute, and the count and the sum all time."""
    now = trio.current_time()
    sketches = {labels: model.counters.recent.last_minute(now) for labels, model in models.items()}
    for pattern, (text, duration) in _MICROSECONDS.items():
        name = pattern.format("summary")
        yield from _heading(name, "summary", f"Microseconds {text}")
        for labels, model in models.items():
            count, seconds = _total(model.counters, duration)
            yield _line(f"{name}_count", labels, count)
            yield _line(f"{name}_sum", labels, int(seconds * 1e6))
            values = [0.0] * len(fractions)
            if duration is not None:
                values = sketches[labels].quantiles(duration, fractions)
            for fraction, value in zip(fractions, values, strict=True):
                micros = _number(round(value * 1e6, 0))
                yield f'{name}{{{labels},quantile="{_number(fraction)}"}} {micros}'


def _total(counters: Counters, duration: Duration | None) -> tuple[int, float]:
    """Return a duration's count and sum. None stands for the copying that is counted as 0."""
    match duration:
        case Duration.REQUEST:
            return counters.request.count, counters.request.sum
        case Duration.QUEUE:
            return counters.queue.count, counters.queue.sum
        case Duration.CACHE_HIT:
            return counters.cache_hits, counters.cache_hit_seconds
        case Duration.CACHE_MISS:
            return counters.cache_misses, counters.cache_miss_seconds
    return counters.compute.count, 0 if duration is None else counters.compute.sum


def _histogram(name: str, labels: str, histogram: Histogram) -> list[str]:
    totals, rest = list(accumulate(histogram.counts)), f",{labels}" if labels else ""
    buckets = zip(_bounds(histogram.bounds), totals, strict=True)
    return [
        *[f'{name}_bucket{{le="{bound}"{rest}}} {total}' for bound, total in buckets],
        _line(f"{name}_sum", labels, _number(histogram.sum)),
        _line(f"{name}_count", labels, totals[-1]),
    ]


@lru_cache(maxsize=64)
def _bounds(bounds: tuple[float, ...]) -> list[str]:
    return [*map(_number, bounds), "+Inf"]


def _custom_lines(many: Iterable[Series], taken: set[str]) -> Iterator[str]:
    """Prometheus refuses a whole page for one clash, so of two uses of a name the first stands."""
    families: dict[str, list[Series]] = {}
    for series in many:
        families.setdefault(series.name, []).append(series)
    for name, family in sorted(families.items()):
        kind = family[0].kind
        names = {name + end for end in ("", "_bucket", "_sum", "_count")}
        names = names if kind == "histogram" else {name}
        is_reserved = name.startswith(RESERVED) and name not in (FIRST_TOKEN[0], INTER_TOKEN[0])
        if names & taken or is_reserved:
            continue
        taken |= names
        yield from _heading(name, kind, family[0].description)
        for series in family:
            if series.kind != kind:
                continue
            labels = _labels(dict(series.labels))
            if kind == "histogram":
                histogram = Histogram(series.bounds, series.counts, series.value)
                yield from _histogram(name, labels, histogram)
            else:
                yield _line(name, labels, _number(series.value))


def _heading(name: str, kind: str, description: str) -> tuple[str, str]:
    text = description.replace("\\", r"\\").replace("\n", r"\n")
    return f"# HELP {name} {text}", f"# TYPE {name} {kind}"


def _labels(labels: dict[str, str]) -> str:
    return ",".join(f'{key}="{labels[key].translate(_ESCAPES)}"' for key in sorted(labels))


def _line(name: str, labels: str, value: float | str) -> str:
    return f"{name}{{{labels}}} {value}" if labels else f"{name} {value}"


def _number(value: float) -> str:
    text = repr(value).removesuffix(".0")
    return {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}.get(text, text)
