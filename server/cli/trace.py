"""`tercet trace` checks an event log against the cancellation contract, and measures it."""

import argparse
import os
import sys
from collections import Counter
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from tercet.server.lab.trace.invariants import Checker, Invariant, Violation
from tercet.server.lab.trace.latency import LatencyMeasures
from tercet.server.lab.trace.measures import Measures
from tercet.server.lab.trace.reader import Reader
from tercet.server.lab.trace.report import describe, latency_tables, summary, verdict
from tercet.server.lab.trace.timeline import Timeline
from tercet.server.system.exit_status import run_quietly
from tercet.server.telemetry.event_log import EventLogError

_SHOWN = 20


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    try:
        return run_quietly(
            lambda: _trace(options.log, options.perfetto, options.slowest, show_all=options.all)
        )
    except EventLogError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        name = error.filename or options.perfetto or options.log
        print(f"error: {name}: {error.strerror}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tercet trace",
        description="Check an event log against the cancellation contract, and measure it.",
        epilog="example:\n  tercet serve --event-log=events.jsonl\n"
        "  tercet trace events.jsonl --perfetto=timeline.json\n\n"
        "exit status: 0 no violation, 1 a violation or an edited log, 2 the log cannot be read",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("log", metavar="LOG", help="an event log, or - for standard input")
    parser.add_argument(
        "--perfetto", type=Path, metavar="FILE", help="write a timeline for ui.perfetto.dev"
    )
    parser.add_argument(
        "--all", action="store_true", help=f"print every violation, not only the first {_SHOWN}"
    )
    parser.add_argument(
        "--slowest", type=_count, default=5, metavar="N", help="list the N slowest requests (5)"
    )
    return parser


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more; got {text!r}")
    return int(text)


def _trace(log: str, export: Path | None, slowest: int, *, show_all: bool) -> int:
    name = "<stdin>" if log == "-" else log
    checker, measures, latency = Checker(), Measures(), LatencyMeasures(slowest)
    observers: list[Measures | LatencyMeasures | Timeline] = [measures, latency]
    broken: Counter[Invariant] = Counter()

    def show(violations: list[Violation]) -> None:
        for violation in violations:
            broken[violation.invariant] += 1
            if show_all or broken.total() <= _SHOWN:
                print(f"{name}:{reader.line}: {describe(violation)}\n")

    source = 0 if log == "-" else log
    with open(source, encoding="utf-8-sig", errors="replace") as file, ExitStack() as stack:  # noqa: PTH123
        reader = Reader(file, name)
        events = iter(reader)
        first = next(events, None)  # Refuse a file that is no log before overwriting the export.
        if export is not None:
            if export.exists() and os.path.samestat(export.stat(), os.fstat(file.fileno())):
                raise EventLogError(f"--perfetto={export} would overwrite the log itself")
            timeline = Timeline(stack.enter_context(export.open("wb")))
            stack.callback(timeline.finish)
            observers.append(timeline)
        for event in chain([first], events):
            if event is None:
                checker.skip_gap()
                for observer in observers:
                    observer.skip_gap()
            else:
                if violations := checker.feed(event):
                    show(violations)
                for observer in observers:
                    observer.feed(event)
    if reader.ended:
        show(checker.finish())
    if not show_all and broken.total() > _SHOWN:
        print(f"{broken.total() - _SHOWN:,} more violations: --all prints them\n")
    lines = [*reader.flaws, *latency_tables(latency), *summary(reader, measures, checker.live)]
    print("\n".join([*lines, verdict(reader, broken)]))
    return 1 if broken or reader.flaw_count else 0
