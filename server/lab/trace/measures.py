"""Measures a history: outcomes, wasted work, cancel latency and bytes held.

A request's work is the time from its start on an instance to its release, shared equally among
the members of its batch, for each time that it runs. It is added to the totals when the client's
request is released.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from tercet.scheduler.events import Event, Kind
from tercet.scheduler.statistics import Cause

_RESOLUTION = 1.01


class Latencies:
    """A histogram, so that it takes the same memory for any number. Quantiles are within 1%."""

    def __init__(self) -> None:
        self.count = 0
        self.max = 0.0
        self._buckets: Counter[int] = Counter()

    def add(self, seconds: float) -> None:
        self.count += 1
        self.max = max(self.max, seconds)
        micros = min(seconds, 1e9) * 1e6
        self._buckets[math.ceil(math.log(micros, _RESOLUTION)) if micros >= 0.5 else -1000] += 1

    def quantile(self, fraction: float) -> float:
        """Return the quantile in seconds, by nearest rank, or zero if there are no samples."""
        rank = fraction * self.count
        for bucket in sorted(self._buckets):
            rank -= self._buckets[bucket]
            if rank <= 0:
                return min(self.max, round(_RESOLUTION**bucket / 1e6, 7))
        return self.max


@dataclass(slots=True)
class _Root:
    """A client's request, with all its steps."""

    left_at: float | None = None
    cause: Cause | None = None
    work: float = 0
    late_work: float = 0


@dataclass(slots=True)
class _Batch:
    key: tuple[str, int | None, int | None]
    started: int = 0


@dataclass(slots=True)
class _Call:
    root: _Root
    size: int
    batch: _Batch | None = None
    started_at: float | None = None
    stopped_at: float | None = None
    parent: "_Call | None" = None
    children: dict[int, "_Call"] = field(default_factory=dict)


class Measures:
    def __init__(self) -> None:
        # These count clients' requests. A deserted one counts as `client_left`, however it ended.
        self.requests = 0
        self.outcomes: Counter[Cause] = Counter()
        self.work = 0.0  # Work is in seconds.
        self.wasted_work = 0.0  # This part was for requests whose outcome is not `done`.
        self.late_work = 0.0  # This part of that came after the cancel, or the desertion.
        self.cancel_latency = Latencies()  # This runs from then until release, errors aside.
        self.crossed_starts = 0
        self.peak_bytes = 0  # This counts the inputs of live requests and steps.
        self.peak_live = 0
        self.duration = 0.0
        self._bytes = 0
        self._calls: dict[int, _Call] = {}
        self._batch: _Batch | None = None

    def feed(self, event: Event) -> None:
        kind = event.event
        self.duration = max(self.duration, event.time)
        if (call := self._calls.get(event.request)) is None:
            if kind is Kind.ADMITTED:
                self._admit(event)
        elif kind is Kind.SUBMITTED:
            key = (event.model, event.instance, event.batch)
            if self._batch is None or self._batch.key != key or self._batch.started:
                self._batch = _Batch(key)
            call.batch, call.started_at = self._batch, None
        elif kind is Kind.STARTED and call.batch is not None:
            call.batch.started += 1
            call.started_at = event.time
            self.crossed_starts += call.root.left_at is not None and call.root.cause is not None
        elif kind is Kind.RELEASED:
            self._release(call, event)
        elif kind is Kind.HELD:
            call.stopped_at = event.time
        elif kind is Kind.REQUEUED:
            self._count_work(call, event.time)
        elif kind is Kind.ADOPTED:
            self._adopt(call, event)
        elif event.parent is None:
            root = call.root
            if kind in (Kind.CANCELLED, Kind.DESERTED) and root.left_at is None:
                root.left_at = event.time
                self.outcomes[event.cause or Cause.CLIENT_LEFT] += 1
            elif kind is Kind.ANSWERED and event.cause is not None:
                root.cause = event.cause
                if root.left_at is None:
                    self.outcomes[event.cause] += 1
        if call and call.children and kind is Kind.ANSWERED and event.cause is Cause.DONE:
            self._count_work(call, event.time)  # From now on it only waits for its children.

    def skip_gap(self) -> None:
        """Events are missing here, so leave out the requests that were live."""
        self._calls.clear()
        self._bytes = 0

    def _admit(self, event: Event) -> None:
        parent = None
        if event.parent is None:
            self.requests += 1
            root = _Root()
        elif (parent := self._calls.get(event.parent)) is not None:
            root = parent.root
        else:
            return
        call = self._calls[event.request] = _Call(root, event.bytes or 0, parent=parent)
        if parent is not None:
            parent.children[event.request] = call
        self._bytes += call.size
        self.peak_bytes = max(self.peak_bytes, self._bytes)
        self.peak_live = max(self.peak_live, len(self._calls))

    def _adopt(self, call: _Call, event: Event) -> None:
        """Charge a call's unfinished work to its new parent's client."""
        new_parent = self._calls.get(event.parent or 0)
        if call.parent is None or new_parent is None or new_parent.root is call.root:
            return
        del call.parent.children[event.request]
        call.parent, new_parent.children[event.request] = new_parent, call
        moved = [call]
        for each in moved:
            each.root = new_parent.root
            moved += each.children.values()

    def _count_work(self, call: _Call, now: float) -> None:
        root = call.root
        if call.batch is not None and call.started_at is not None:
            end = now if call.stopped_at is None else call.stopped_at
            root.work += max(0, end - call.started_at) / call.batch.started
            if root.left_at is not None:
                late = end - max(call.started_at, root.left_at)
                root.late_work += max(0, late) / call.batch.started
        call.started_at = None

    def _release(self, call: _Call, event: Event) -> None:
        del self._calls[event.request]
        self._bytes -= call.size
        self._count_work(call, event.time)
        root = call.root
        if call.parent is not None:
            del call.parent.children[event.request]
        if event.parent is None:
            self.work += root.work
            self.late_work += root.late_work
            if root.left_at is not None or root.cause is not Cause.DONE:
                self.wasted_work += root.work
            if root.left_at is not None and root.cause is not Cause.ERROR:
                self.cancel_latency.add(max(0, event.time - root.left_at))
