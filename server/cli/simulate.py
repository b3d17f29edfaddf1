"""`tercet simulate` compares cancellation policies on a scenario, or on a served log."""

import argparse
import os
import signal
import sys
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.progress import track

from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.server.cli.common import new_parser
from tercet.server.lab.simulate import assumptions
from tercet.server.lab.simulate.recorded import is_log
from tercet.server.lab.simulate.replay import Replay
from tercet.server.lab.simulate.run import MAX_DRAIN, SERVED, Result, Variant, served, simulate
from tercet.server.lab.simulate.setup import Setup, load_setup
from tercet.server.lab.simulate.source import BUILT_IN
from tercet.server.lab.simulate.table import Results, print_csv, print_table
from tercet.server.lab.simulate.workload import check_size
from tercet.server.settings.policies import POLICIES, find_order, find_policy
from tercet.server.settings.values import number
from tercet.server.system.exit_status import discard_output
from tercet.server.system.terminal import printable
from tercet.server.telemetry.event_log import end_line, event_line, header_line

_PLOT_SUFFIXES = (".svg", ".png", ".pdf")


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    counts = (len(options.policy or ()), len(options.queue_order or ()), len(options.load))
    if options.json and (max(*counts, options.runs) > 1 or options.plot):
        parser.error("--json prints one history: one policy, order, load and run, and no plot")
    # A run holds nothing that needs cleaning up, and a plug-in may be in an endless loop.
    handler = signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    try:
        _run(options)
        sys.stdout.flush()
    except LoadError as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        return 1
    except OSError as error:
        discard_output()
        if isinstance(error, BrokenPipeError):
            return 141
        print(f"error: cannot write the output: {error.strerror}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGINT, handler)
    return 0


def _load(options: argparse.Namespace) -> Setup | Replay:
    path = options.scenario or BUILT_IN
    if is_log(path):
        return Replay(path, options.model_repository)
    if options.model_repository:
        hint = "a scenario names its models' folder with the key `repository`"
        raise LoadError(Problem("--model-repository is for replaying an event log", hint))
    setup = load_setup(path)
    check_size(setup, max(options.load))
    return setup


def _run(options: argparse.Namespace) -> None:
    setup = _load(options)
    names = options.policy or (["structured"] if options.json else POLICIES)
    policies = [find_policy(name) for name in dict.fromkeys(names)]
    orders = [find_order(name) for name in dict.fromkeys(options.queue_order or ["fifo"])]
    variants = [Variant(p, o, load) for load, o, p in product(options.load, orders, policies)]
    if options.json:
        _print_log(setup, options.seed, variants[0])
        return
    if options.plot and find_spec("matplotlib") is None:
        hint = "in Tercet's checkout: pip install '.[lab]'"
        raise LoadError(Problem("--plot needs matplotlib", hint))

    seeds = range(options.seed, options.seed + options.runs)
    results = _compare(setup, variants, seeds)
    if isinstance(setup, Replay):
        results = {SERVED: [served(setup)], **results}
    title = printable(options.scenario.name if options.scenario else "The built-in scenario")
    title += f": {setup.scenario.duration_s:g} s of arrivals, "
    title += f"seed {seeds[0]}" if len(seeds) == 1 else f"mean of seeds {seeds[0]} to {seeds[-1]}"
    if options.csv:
        print_csv(results, options.seed)
    else:
        print(title, end="\n\n")
        print_table(results)
    if isinstance(setup, Replay):
        _print_assumptions(setup, sys.stderr if options.csv else sys.stdout)
    _print_notes(results)
    for path in options.plot or ():
        from tercet.server.lab.simulate.plot import draw_plots

        try:
            draw_plots(results, title, path)
        except OSError as error:
            message = f"cannot write the plots: {error.strerror}"
            raise LoadError(Problem(message, file=str(path))) from None


def _print_log(setup: Setup | Replay, seed: int, variant: Variant) -> None:
    write = sys.stdout.buffer.write
    write(header_line())
    result = simulate(setup, seed, variant, lambda event: write(event_line(event)))
    write(end_line(result.events.total()))


def _compare(setup: Setup | Replay, variants: list[Variant], seeds: range) -> Results:
    results: dict[Variant, list[Result]] = {variant: [] for variant in variants}
    runs = list(product(variants, seeds))
    console = Console(stderr=True)
    quiet = not (console.is_terminal and sys.stdout.isatty())
    for variant, seed in track(runs, "Simulating", console=console, transient=True, disable=quiet):
        results[variant].append(simulate(setup, seed, variant))
    return results


def _print_assumptions(replay: Replay, file: TextIO) -> None:
    print("\nThe replay takes the models to be these:", file=file)
    for line in assumptions.describe(replay):
        print(f"  {printable(line)}", file=file)
    for note in assumptions.notes(replay):
        print(f"note: {printable(note)}", file=sys.stderr)


def _print_notes(results: Results) -> None:
    runs = [run for runs in results.values() for run in runs]
    if any(run.offered - run.cached > run.measures.requests for run in runs):
        note = "some callers were refused at the engine's limits on requests and bytes"
        print(f"note: {note}", file=sys.stderr)
    if not all(run.drained for run in runs):
        note = f"work that was unfinished {MAX_DRAIN} s after the arrivals ended was cut short"
        print(f"note: {note}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = new_parser(
        "simulate",
        "Run the real scheduler on a scenario or an event log under a mock clock, and compare "
        "cancellation policies on the same arrivals and service times.",
        "--seed 1 --load 0.5,1,2 --plot policies.svg",
    )
    add = parser.add_argument
    text = "a TOML scenario, an event log, or - for a log on standard input (default: built-in)"
    add("scenario", nargs="?", type=Path, metavar="FILE", help=text)
    text = "for a log, take instances and batching from these models' configs"
    add("--model-repository", type=Path, metavar="PATH", help=text)
    add("--seed", type=number(int, 0, 2**63), default=0, metavar="N", help="the seed (default: 0)")
    text = "use N seeds, from --seed up (default: 1)"
    add("--runs", type=number(int, 1, 1000), default=1, metavar="N", help=text)
    text = "multiply the callers' rates by each of these (default: 1)"
    add("--load", type=_loads, default=[1.0], metavar="X,...", help=text)
    add(
        "--policy",
        "--cancel-policy",
        action="append",
        metavar="NAME",
        help=f"{', '.join(POLICIES)} or FILE.py:CLASS; may be repeated "
        "(default: all four; with --json, structured)",
    )
    text = "fifo, adaptive or FILE.py:CLASS; may be repeated (default: fifo)"
    add("--queue-order", action="append", metavar="NAME", help=text)
    text = "also draw plots, as SVG, PNG or PDF; may be repeated"
    add("--plot", type=_plot_path, action="append", metavar="FILE", help=text)
    output = parser.add_mutually_exclusive_group().add_argument
    output("--json", action="store_true", help="print only the event log, for `tercet trace`")
    output("--csv", action="store_true", help="print a row for each run, instead of the table")
    return parser


def _loads(text: str) -> list[float]:
    try:
        loads = sorted({float(part) for part in text.split(",")})
    except ValueError:
        loads = [0]
    if not all(0.001 <= load <= 1000 for load in loads):
        message = f"expected numbers from 0.001 to 1000, such as 0.5,1,2; got {text!r}"
        raise argparse.ArgumentTypeError(message)
    return loads


def _plot_path(text: str) -> Path:
    path = Path(text)
    if path.suffix not in _PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(f"the name must end in {', '.join(_PLOT_SUFFIXES)}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path
