"""The figures that are compared, and their table."""

import csv
import sys
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from tercet.server.lab.simulate.run import SERVED, Result, Variant
from tercet.server.lab.trace.measures import Latencies

Results = Mapping[Variant, Sequence[Result]]  # Each variant has a result for each seed.

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20}


class Figure(NamedTuple):
    heading: str
    digits: int
    of: Callable[[Result], float | None]  # This returns None if there was nothing to measure.

    def values(self, runs: Sequence[Result]) -> list[float]:
        return [value for run in runs if (value := self.of(run)) is not None]

    def mean(self, runs: Sequence[Result]) -> str:
        values = self.values(runs)
        return f"{fmean(values):,.{self.digits}f}" if values else "-"


def _percent(part: float, whole: float) -> float | None:
    return 100 * part / whole if whole else None


def _ms(latencies: Latencies, fraction: float) -> float | None:
    return 1000 * latencies.quantile(fraction) if latencies.count else None


def _peak(unit: str) -> Figure:
    digits = 0 if unit == "bytes" else 1
    return Figure(f"Peak\n{unit}", digits, lambda run: run.measures.peak_bytes / _UNITS[unit])


FIGURES = {
    "goodput": Figure("Goodput\n/s", 1, lambda run: run.goodput),
    "in_time_percent": Figure("In time\n%", 1, lambda r: _percent(r.latency.count, r.offered)),
    "latency_p99_ms": Figure("Latency\np99 ms", 0, lambda run: _ms(run.latency, 0.99)),
    "wasted_percent": Figure(
        "Wasted\nwork %", 1, lambda run: _percent(run.measures.wasted_work, run.measures.work)
    ),
    "cancel_p50_ms": Figure("Cancel\np50 ms", 0, lambda r: _ms(r.measures.cancel_latency, 0.5)),
    "cancel_max_ms": Figure("Cancel\nmax ms", 0, lambda r: _ms(r.measures.cancel_latency, 1)),
    "peak_mib": _peak("MiB"),
}


def memory_unit(results: Results) -> str:
    """Choose the largest unit in which no peak would read as zero."""
    peaks = [run.measures.peak_bytes for runs in results.values() for run in runs]
    least = min(filter(None, peaks), default=1)
    return [unit for unit, size in _UNITS.items() if size <= least][-1]


def shown_figures(results: Results) -> dict[str, Figure]:
    """The figures as a person reads them. A CSV file keeps one unit for all results."""
    return FIGURES | {"peak_mib": _peak(memory_unit(results))}


def label(variant: Variant, results: Results) -> str:
    if variant is SERVED or all(other.order.make is None for other in results):
        return variant.policy.name
    return f"{variant.policy.name}, {variant.order.name}"


def print_table(results: Results) -> None:
    table = Table("Load", "Policy", box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    figures = shown_figures(results).values()
    for figure in figures:
        table.add_column(figure.heading, justify="right")
    last = None
    for variant, runs in results.items():
        is_new_load = last is not None and last.load != variant.load
        if last is SERVED or (is_new_load and len({v.load for v in results}) < len(results)):
            table.add_section()
        last = variant
        means = [figure.mean(runs) for figure in figures]
        table.add_row(f"{variant.load:g}x", label(variant, results), *means)
    # A number is never cut to fit, and a plug-in's name is not markup.
    Console(width=4096, markup=False, emoji=False, highlight=False).print(table)


def print_csv(results: Results, first_seed: int) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["load", "policy", "queue_order", "seed", "offered", *FIGURES])
    for variant, runs in results.items():
        for seed, run in enumerate(runs, first_seed):
            values = [figure.of(run) for figure in FIGURES.values()]
            writer.writerow(
                [variant.load, variant.policy.name, variant.order.name, seed, run.offered]
                + ["" if value is None else round(value, 4) for value in values]
            )
