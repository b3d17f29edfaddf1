"""Hunt a planted fault with the explorer, in a scenario that has what the fault needs."""

from pathlib import Path
from textwrap import indent

from tercet.server.lab.explore.report import describe_steps
from tercet.server.lab.explore.scenario import BUILT_IN, load_setup
from tercet.server.lab.explore.search import explore
from tests.faults.planted import FAULTS

# This one is not built in, since it has too many states to finish when there is no fault to find.
_FILES = BUILT_IN | {"crossed-streams": Path(__file__).with_name("crossed-streams.toml")}
SCENARIOS = {
    "leaked-token": "chain",
    "leaked-bytes": "queue",
    "early-release": "chain",
    "late-start": "queue",
    "two-answers": "chain",
    "untold-instance": "chain",
    "cancel-stops-at-nesting": "child-call",
    "cancel-takes-the-batch": "batch",
    "never-killed": "enforcement",
    "credit-without-a-read": "stream",
    "orphaned-step": "chain",
    "deadlock-between-requests": "crossed-streams",
    "crash-looks-like-success": "stream",
    "cancel-stops-at-a-model": "child-call",
    "no-adoption": "shared-call",
    "unseen-cycle": "cycle",
    "forgotten-state": "sequence",
    "closed-too-soon": "reload",
    "hasty-drain": "workers",
    "resent-after-partition": "workers",
    "cancelled-cleanup": "child-call",
    "lost-unstarted": "workers",
}


def search(name, seed=0):
    with FAULTS[name].planted():
        return explore(load_setup(_FILES[SCENARIOS[name]]), seed)


def report(name, number):
    """Whether the fault was caught, and what to say of it."""
    title, result = f"{name}: {FAULTS[name].replacement.__doc__}", search(name, number)
    where = f"in '{SCENARIOS[name]}', after {len(result.states)} states"
    if result.counterexample is None:
        return False, f"{title}\n  MISSED {where}"
    steps, found = result.counterexample
    shown = f"{describe_steps(steps)}\n{found.problem.splitlines()[0]}"
    return True, f"{title}\n  caught {where}\n{indent(shown, '    ')}"
