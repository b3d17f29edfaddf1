"""Draws four plots of a comparison: lines over load, or bars if there is only one load."""

from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import SymmetricalLogLocator

from tercet.server.lab.simulate.run import Variant
from tercet.server.lab.simulate.table import Figure, Results, label, memory_unit, shown_figures

# Each panel has a heading, and says whether its values may need a logarithmic scale.
_PANELS = {
    "goodput": ("Goodput (requests/s answered in time)", False),
    "wasted_percent": ("Wasted work (% of all work)", False),
    # A percentile would mislead: under load, instant cancels of queued requests outnumber hangs.
    "cancel_max_ms": ("Cancel latency (ms, the worst of a run)", True),
    "peak_mib": ("Peak memory ({unit} of inputs held)", True),
}
_WIDE = 30  # Values that differ by this factor get a logarithmic scale.
_COLOURS = ("#d55e00", "#e69f00", "#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#000000")
_MARKERS = "os^Dv<>"
_DASHES = ("-", "--", ":", "-.")
# Text stays text, a name is never read as TeX, and the same results give the same SVG.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "tercet", "text.parse_math": False}


def draw_plots(results: Results, title: str, path: Path) -> None:
    """Save the plots to `path`. Raises `OSError`."""
    sweep = len({variant.load for variant in results}) > 1
    with matplotlib.rc_context(_STYLE):
        canvas = Canvas(figsize=(10, 7.5), layout="constrained")
        canvas.suptitle(title)
        panels = zip(canvas.subplots(2, 2).flat, _PANELS.items(), strict=True)
        for axes, (key, (heading, wide)) in panels:
            axes.set_title(heading.format(unit=memory_unit(results)), fontsize=11)
            axes.spines[["top", "right"]].set_visible(False)
            if sweep:
                _lines(axes, shown_figures(results)[key], results, wide=wide)
            else:
                _bars(axes, shown_figures(results)[key], results)
        if sweep:
            handles, labels = canvas.axes[0].get_legend_handles_labels()
            canvas.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
        canvas.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _lines(axes: Any, figure: Figure, results: Results, *, wide: bool) -> None:
    """The line is the mean over seeds, and the band runs from the least to the most."""
    series: dict[str, list[Variant]] = {}
    for variant in results:
        series.setdefault(label(variant, results), []).append(variant)
    for name, variants in series.items():
        points = {v.load: found for v in variants if (found := figure.values(results[v]))}
        policy, order = _indices(variants[0], results)
        colour = _COLOURS[policy % len(_COLOURS)]
        axes.plot(
            list(points),
            [fmean(values) for values in points.values()],
            label=name,
            color=colour,
            linestyle=_DASHES[order % len(_DASHES)],
            marker=_MARKERS[policy % len(_MARKERS)],
            fillstyle="none",
        )
        least, most = ([pick(values) for values in points.values()] for pick in (min, max))
        axes.fill_between(list(points), least, most, color=colour, alpha=0.15, linewidth=0)
    values = [value for runs in results.values() for value in figure.values(runs)]
    wide = wide and max(values, default=0) > _WIDE * max(1, min(values, default=0))
    if wide:
        axes.set_yscale("symlog", linthresh=1, linscale=0.3)
        axes.yaxis.set_major_locator(SymmetricalLogLocator(base=10, linthresh=1, subs=(1, 3)))
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.autoscale_view()
    axes.set_ylim(bottom=max(0, axes.get_ylim()[0]) if wide else 0)
    axes.set_xlabel("Load (times the scenario's rates)")
    axes.grid(alpha=0.25)


def _bars(axes: Any, figure: Figure, results: Results) -> None:
    bars = axes.barh(
        range(len(results)),
        [fmean(figure.values(runs) or [0]) for runs in results.values()],
        tick_label=[label(variant, results) for variant in results],
        color=[_COLOURS[_indices(variant, results)[0] % len(_COLOURS)] for variant in results],
    )
    axes.bar_label(bars, [figure.mean(runs) for runs in results.values()], padding=3)
    axes.margins(x=0.15)
    axes.invert_yaxis()


def _indices(variant: Variant, results: Results) -> tuple[int, int]:
    policies = list(dict.fromkeys(other.policy for other in results))
    orders = list(dict.fromkeys(other.order for other in results))
    return policies.index(variant.policy), orders.index(variant.order)
