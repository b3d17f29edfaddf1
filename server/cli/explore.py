"""`tercet explore` checks the cancellation contract in every ordering of a small scenario."""

import argparse
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from textwrap import indent

import msgspec

from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.server.cli.common import new_parser
from tercet.server.lab.explore.replay import Findings
from tercet.server.lab.explore.report import describe_bounds, describe_search, describe_steps
from tercet.server.lab.explore.scenario import BUILT_IN, Setup, load_setup
from tercet.server.lab.explore.search import MAX_STATES, explore
from tercet.server.lab.simulate.source import suggestion
from tercet.server.settings.values import number
from tercet.server.system.exit_status import run_quietly
from tercet.server.system.terminal import printable
from tercet.server.telemetry.event_log import end_line, event_line, header_line


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    # A search holds nothing that needs cleaning up, and would judge an interrupt as a crash.
    handler = signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    try:
        return run_quietly(lambda: _list() if options.list else _run(options))
    except LoadError as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        return 2
    finally:
        signal.signal(signal.SIGINT, handler)


def _list() -> int:
    for name, path in BUILT_IN.items():
        print(f"{name:<16} {path.read_text().splitlines()[0].removeprefix('# ')}")
    print(f"\nTheir files are in {path.parent}")
    return 0


def _run(options: argparse.Namespace) -> int:
    names = list(BUILT_IN) if options.scenarios == ["all"] else options.scenarios
    setups = {name: _load(name, options.events_at_once) for name in names}
    is_complete = True
    for name, setup in setups.items():
        print(f"{printable(name)}: {describe_bounds(setup)}", flush=True)
        for seed in range(options.seed, options.seed + options.runs):
            result = explore(setup, seed, max_states=options.max_states)
            print(f"  seed {seed}: {describe_search(result)}", flush=True)
            if result.counterexample is not None:
                steps, found = result.counterexample
                print(f"\nA shortest counterexample:\n{indent(describe_steps(steps), '  ')}\n")
                print(f"FAILED: {found.problem}", flush=True)
                print(f"\nIts event log, for `tercet trace`: {_save(found, options.log)}")
                return 1
            is_complete &= result.is_complete
    if not is_complete:
        print("incomplete: no violation so far. Raise --max-states, or lower --events-at-once")
        return 3
    print("ok: no violation in any ordering within these bounds")
    return 0


def _load(name: str, events_at_once: int | None) -> Setup:
    path = BUILT_IN.get(name, Path(name))
    if not (path.suffix or os.path.exists(path)):  # noqa: PTH110 - A name may be too long for `Path`.
        raise LoadError(Problem(f"there is no scenario {name!r}", suggestion(name, list(BUILT_IN))))
    setup = load_setup(path)
    if events_at_once is None:
        return setup
    scenario = msgspec.structs.replace(setup.scenario, events_at_once=events_at_once)
    return replace(setup, scenario=scenario)


def _save(found: Findings, path: Path | None) -> str:
    """Only a log that has its last line tells `tercet trace` that live requests have hung."""
    lines = [header_line(), *map(event_line, found.events)]
    lines += [end_line(len(found.events))] if found.has_ended else []
    try:
        with (
            path.open("wb")
            if path
            else NamedTemporaryFile(prefix="counterexample-", suffix=".jsonl", delete=False)
        ) as file:
            file.writelines(lines)
    except OSError as error:
        return f"cannot write it to {path or 'a temporary file'}: {error.strerror}"
    return file.name


def _parser() -> argparse.ArgumentParser:
    parser = new_parser(
        "explore",
        "Run the real scheduler through every order of a small scenario's outside events, and "
        "check the cancellation contract in each.",
        "chain fork --runs 2",
    )
    add = parser.add_argument
    text = "a TOML file, a built-in scenario's name, or all (default: chain)"
    add("scenarios", nargs="*", default=["chain"], metavar="SCENARIO", help=text)
    add("--list", action="store_true", help="list the built-in scenarios")
    text = "the seed for the order of Trio's tasks (default: 0)"
    add("--seed", type=number(int, 0, 2**63), default=0, metavar="N", help=text)
    text = "use N seeds, from --seed up (default: 1)"
    add("--runs", type=number(int, 1, 1000), default=1, metavar="N", help=text)
    text = "let up to N events happen before the scheduler is idle again (default: the scenario's)"
    add("--events-at-once", type=number(int, 1, 8), metavar="N", help=text)
    text = f"stop a search after N states (default: {MAX_STATES})"
    add("--max-states", type=number(int, 1, 10**7), default=MAX_STATES, metavar="N", help=text)
    text = "write a counterexample's event log here (default: a temporary file)"
    add("--log", type=Path, metavar="FILE", help=text)
    return parser
