"""Triton's custom metrics. A change costs a few assignments, and goes out with the next report."""

from __future__ import annotations

import threading
import time
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Final
from weakref import WeakValueDictionary

import msgspec

from tercet.model_repo.backends.triton.binding import TritonModelException, as_text
from tercet.model_repo.host.session import Session
from tercet.scheduler.custom_metrics import MAX_SERIES, RESERVED, Key, Kind, Series

_IDLE_FLUSH = 0.25  # A change that no report follows is sent within this many seconds.

_lock = threading.RLock()
_metrics: WeakValueDictionary[Key, Metric] = WeakValueDictionary()
_families: WeakValueDictionary[str, MetricFamily] = WeakValueDictionary()
_unstarted = threading.Lock()


class MetricFamily:
    COUNTER: Final = "counter"
    GAUGE: Final = "gauge"
    HISTOGRAM: Final = "histogram"

    def __init__(self, name: str, description: str, kind: Kind) -> None:
        name, description = as_text(name, "name"), as_text(description, "description")
        self._fields = {"name": name, "description": description, "kind": kind}
        self._series({}, ())
        if name.startswith(RESERVED):
            raise TritonModelException(f"metric {name!r}: such names are the server's own")
        with _lock:
            self._first = _families.get(name)  # Holding it keeps it registered.
            if self._first is None:
                _families[name] = self
            elif (known := self._first._fields["kind"]) != kind:
                raise TritonModelException(f"metric {name!r} is already a {known}")

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Iterable[float] | None = None
    ) -> Metric:
        """The same labels give the same metric, which lasts while the model holds it."""
        if (buckets is None) == (self._fields["kind"] == "histogram"):
            raise TritonModelException("a histogram needs `buckets`, and no other metric has them")
        series = self._series(labels or {}, () if buckets is None else buckets)
        with _lock:
            if (metric := _metrics.get(series.key)) is None:
                if len(_metrics) >= MAX_SERIES:
                    message = f"an instance may have {MAX_SERIES} metrics at once"
                    raise TritonModelException(f"metric {series.name!r}: {message}")
                metric = _metrics[series.key] = Metric(self, series)
        if (session := Session.current) and _unstarted.acquire(blocking=False):
            threading.Thread(target=_flush, args=[session], name="metrics", daemon=True).start()
        return metric

    def _series(self, labels: Mapping[str, str], buckets: Iterable[float]) -> Series:
        """Make a series by encoding and decoding it, so that the server cannot refuse it later."""
        try:
            bounds = list(map(float, buckets))
            counts = [0] * (len(bounds) + 1) if self._fields["kind"] == "histogram" else []
            pairs = [(as_text(k, "a label"), as_text(v, "a label")) for k, v in labels.items()]
            rest = {"labels": sorted(pairs), "bounds": bounds, "counts": counts}
            return msgspec.msgpack.decode(msgspec.msgpack.encode(self._fields | rest), type=Series)
        except (msgspec.MsgspecError, TypeError, ValueError) as error:
            raise TritonModelException(f"metric {self._fields['name']!r}: {error}") from None


class Metric:
    def __init__(self, family: MetricFamily, series: Series) -> None:
        self._family = family  # This keeps the family registered while the metric lives.
        self._series = series
        self._key = series.key
        self._changed = Session.current.changed_series if Session.current else {}
        self._changed[self._key] = series

    def __del__(self) -> None:
        self._series.deleted = True
        self._changed[self._key] = self._series

    def increment(self, value: float) -> None:
        series, value = self._for("increment", "counter", "gauge"), float(value)
        if series.kind == "counter" and not value >= 0:
            raise TritonModelException("a counter can be incremented only by non-negative values")
        with _lock:
            series.added += value
        self._changed[self._key] = series

    def set(self, value: float) -> None:
        series = self._for("set", "gauge")
        with _lock:
            series.base, series.added, series.set_at = float(value), 0.0, time.time()
        self._changed[self._key] = series

    def observe(self, value: float) -> None:
        series, value = self._for("observe", "histogram"), float(value)
        with _lock:
            series.counts[bisect_left(series.bounds, value)] += 1
            series.added += value
        self._changed[self._key] = series

    def value(self) -> float:
        """Return the value in this instance alone."""
        return self._for("value", "counter", "gauge").value

    def _for(self, action: str, *kinds: Kind) -> Series:
        if self._series.kind not in kinds:
            raise TritonModelException(f"a {self._series.kind} does not support {action}")
        return self._series


def _flush(session: Session) -> None:
    with suppress(OSError):  # The server has gone.
        while True:
            time.sleep(_IDLE_FLUSH)
            if session.changed_series:
                session.flush()
