"""A breadth-first search of a scenario's orderings, so that a counterexample is a shortest one."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import trio

from tercet.server.lab.determinism import fixed_order
from tercet.server.lab.explore.replay import Clock, Findings, Step, replay
from tercet.server.lab.explore.scenario import Setup

MAX_STATES = 100_000


@dataclass(slots=True)
class Result:
    states: set[bytes] = field(default_factory=set)  # The fingerprints of the idle states.
    outcomes: set[tuple[str, ...]] = field(default_factory=set)
    transitions: int = 0
    races: int = 0  # In this many transitions, the last event came while tasks could still run.
    depth: int = 0  # Every ordering of up to this many events has been covered.
    is_complete: bool = False
    counterexample: tuple[tuple[Step, ...], Findings] | None = None


def explore(
    setup: Setup,
    seed: int = 0,
    *,
    max_states: int = MAX_STATES,
    prune: bool = True,
    watch: Callable[[tuple[Step, ...], Findings], None] | None = None,
) -> Result:
    """Stop at the first violation, or at `max_states`. `watch` sees each ordering played."""
    result, clock = Result(), Clock()

    def is_new(state: bytes) -> bool:
        return not prune or state not in result.states

    async def search() -> None:
        orderings: deque[tuple[Step, ...]] = deque([()])
        while orderings:
            steps = orderings.popleft()
            result.depth = max(0, len(steps) - 1)
            found = await replay(setup, clock, steps, is_new)
            if found.problem is not None:
                result.counterexample = steps, found
                return
            if found.state not in result.states and len(result.states) == max_states:
                return
            result.states.add(found.state)
            result.transitions += bool(steps)
            result.races += bool(steps) and steps[-1].turns is not None
            if found.outcome is not None:
                result.outcomes.add(found.outcome)
            if watch is not None:
                watch(steps, found)
            orderings += [(*steps, step) for step in (*found.when_idle, *found.while_busy)]
        result.is_complete, result.depth = True, len(steps)

    with fixed_order(seed):
        trio.run(search, clock=clock)
    return result
