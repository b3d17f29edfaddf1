"""What `tercet trace` prints. Text from the log is quoted, so that it cannot drive a terminal."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime

from tercet.scheduler.events import Event
from tercet.server.lab.trace.invariants import Invariant, Violation
from tercet.server.lab.trace.latency import LatencyMeasures, Timing
from tercet.server.lab.trace.measures import Measures
from tercet.server.lab.trace.reader import Reader
from tercet.server.lab.trace.timeline import details

_WIDEST = 48  # A longer cell, such as a client's id, runs over in its own row alone.


def describe(violation: Violation) -> str:
    return "\n".join([str(violation), *map(_describe_event, violation.events)])


def _describe_event(event: Event) -> str:
    step = "" if event.parent is None else f", a step of {event.parent}"
    more = "".join(f" {name}={value!r}" for name, value in details(event).items())
    return f"  {event.time:12.6f}  {event.event:<11} {event.request} {event.model!r}{step}{more}"


def latency_tables(latency: LatencyMeasures) -> Iterator[str]:
    rows = [["latency in ms", "", "count", "p50", "p90", "p99", "max"]]
    for name, model in sorted(latency.models.items()):
        parts = {"request": model.request, "queue": model.queue, "compute": model.compute}
        for part, times in (parts | {"first response": model.first_response}).items():
            if times.count and (part in parts or model.streams):
                quantiles = (_ms(times.quantile(q)) for q in (0.5, 0.9, 0.99, 1))
                shown = repr(name) if part == "request" else ""
                rows.append([shown, part, f"{times.count:,}", *quantiles])
    yield from _table(rows, "<<>>>>>")
    rows = [["slowest, in ms", "queued", "admitted", "request", "model", "outcome", "id", ""]]
    yield from _table([*rows, *map(_slow_row, latency.slowest)], ">><><<<<")
    if latency.first_admission and latency.last_admission:
        first, last = _clock(latency.first_admission), _clock(latency.last_admission)
        yield f"admitted        from {first} to {last}"


def _slow_row(timing: Timing) -> list[str]:
    event, note = timing.admitted, ""
    if (step := timing.slowest_step) is not None:
        note = f"slowest step: {step.admitted.model!r}, {_ms(step.total)} ({_queued(step)} queued)"
    return [
        _ms(timing.total),
        _queued(timing),
        _clock(event.wall_time) if event.wall_time else f"at {event.time:.3f} s",
        str(event.request),
        repr(event.model),
        str(timing.cause),
        repr(event.id) if event.id else "",
        note,
    ]


def _queued(timing: Timing) -> str:
    return _ms(timing.total if timing.queue is None else timing.queue)


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.2f}"


def _clock(moment: datetime) -> str:
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _table(rows: list[list[str]], alignments: str) -> Iterator[str]:
    """Yield nothing for a heading alone. Lines never wrap, so that `grep` finds a whole row."""
    if len(rows) > 1:
        columns = zip(*rows, strict=True)
        widths = [max(len(cell) for cell in column if len(cell) <= _WIDEST) for column in columns]
        for row in rows:
            cells = zip(row, alignments, widths, strict=True)
            yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip()
        yield ""


def summary(reader: Reader, measures: Measures, live: int) -> Iterator[str]:
    outcomes = ", ".join(f"{count:,} {cause}" for cause, count in measures.outcomes.most_common())
    fraction = measures.wasted_work / measures.work if measures.work else 0
    latency = measures.cancel_latency
    yield f"events          {reader.events:,} in {measures.duration:.3f} s"
    yield f"requests        {measures.requests:,}" + (f": {outcomes}" if outcomes else "")
    yield f"work            {measures.work:.3f} s"
    yield (
        f"wasted work     {measures.wasted_work:.3f} s ({fraction:.1%}), "
        f"{measures.late_work:.3f} s of it after the cancel"
    )
    if latency.count:
        median, p99, most = (latency.quantile(q) * 1000 for q in (0.5, 0.99, 1))
        yield f"cancel latency  median {median:.2f} ms, p99 {p99:.2f} ms, max {most:.2f} ms"
    else:
        yield "cancel latency  no cancels"
    if measures.crossed_starts:
        yield f"crossed starts  {measures.crossed_starts:,}"
    yield f"most held       {measures.peak_live:,} live, {measures.peak_bytes:,} input bytes"
    for name, count in reader.unknown.items():
        yield f"skipped         {count:,} of the unknown event {name[:80]!r}"
    if reader.lost:
        yield f"lost            {reader.lost:,} events; requests live at a gap are not judged"
    if not reader.ended:
        yield f"cut             the log stops at line {reader.line}, with {live:,} requests live"


def verdict(reader: Reader, broken: Counter[Invariant]) -> str:
    findings = []
    if broken:
        counts = ", ".join(f"{invariant} ({count:,})" for invariant, count in broken.items())
        findings.append(f"violated: {counts}")
    if reader.flaw_count:
        findings.append("the log was edited or damaged")
    if findings:
        return "FAILED: " + "; ".join(findings)
    whole = reader.ended and not reader.lost
    return "ok: no violation" + ("" if whole else ", as far as the log goes")
