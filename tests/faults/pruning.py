"""Compare the explorer with a search that prunes nothing: `python -m tests.faults.pruning NAME`."""

import sys
from collections import defaultdict
from dataclasses import replace

import msgspec

from tercet.server.lab.explore.scenario import BUILT_IN, load_setup
from tercet.server.lab.explore.search import explore


def compare_pruning(setup):
    """All the orderings that reach one state must go on by the same steps, with the same events.

    The steps and the event log do not come from the fingerprint, so they can show its mistakes.
    """
    reached, futures = {}, defaultdict(dict)

    def watch(steps, found):
        reached[steps] = found.state, len(found.events)
        if idle := [index for index, step in enumerate(steps) if step.turns is None]:
            past, future = steps[: idle[-1]], steps[idle[-1] :]
            futures[past][future] = found.state, found.events[reached[past][1] :]

    whole, pruned = explore(setup, prune=False, watch=watch), explore(setup)
    assert whole.is_complete
    assert (pruned.states, pruned.outcomes) == (whole.states, whole.outcomes)
    first = {}
    for steps, (state, _) in reached.items():
        assert first.setdefault(state, futures[steps]) == futures[steps]
    return pruned, whole


if __name__ == "__main__":
    for name in sys.argv[1:]:
        setup = load_setup(BUILT_IN[name])
        scenario = msgspec.structs.replace(setup.scenario, events_at_once=1)
        pruned, whole = compare_pruning(replace(setup, scenario=scenario))
        counts = f"{pruned.transitions:,} transitions, and {whole.transitions:,} unpruned"
        print(f"{name}: the same {len(whole.states):,} states from {counts}", flush=True)
