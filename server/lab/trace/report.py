"""What `tercet trace` prints. Text from the log is quoted, so that it cannot drive a terminal."""

from collections import Counter
from collections.abc import Iterator

from tercet.scheduler.events import Event
from tercet.server.lab.trace.invariants import Invariant, Violation
from tercet.server.lab.trace.measures import Measures
from tercet.server.lab.trace.reader import Reader
from tercet.server.lab.trace.timeline import details


def describe(violation: Violation) -> str:
    return "\n".join([str(violation), *map(_describe_event, violation.events)])


def _describe_event(event: Event) -> str:
    step = "" if event.parent is None else f", a step of {event.parent}"
    more = "".join(f" {name}={value!r}" for name, value in details(event).items())
    return f"  {event.time:12.6f}  {event.event:<11} {event.request} {event.model!r}{step}{more}"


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
