"""What `tercet explore` prints."""

from collections.abc import Sequence

from tercet.server.lab.explore.replay import Step
from tercet.server.lab.explore.scenario import Setup
from tercet.server.lab.explore.search import Result


def describe_bounds(setup: Setup) -> str:
    scenario = setup.scenario
    faults = ", ".join(" of ".join(filter(None, (f.kind, f.model))) for f in scenario.faults)
    at_once = f"up to {_count(scenario.events_at_once, 'event')} at once"
    return f"{_count(setup.requests, 'request')}, {at_once}, " + (
        f"at most one {faults.replace(', ', ', one ')}" if faults else "no faults"
    )


def describe_search(result: Result) -> str:
    text = (
        f"{_count(len(result.states), 'state')}, {_count(result.transitions, 'transition')} "
        f"({result.races:,} in races), {_count(len(result.outcomes), 'outcome')}, "
    )
    if result.is_complete:
        return f"{text}complete at depth {result.depth}"
    return f"{text}stopped after every ordering of {_count(result.depth, 'event')}"


def describe_steps(steps: Sequence[Step]) -> str:
    return "\n".join(
        f"{number:2}. {step.name}{_when(step)}" for number, step in enumerate(steps, 1)
    )


def _when(step: Step) -> str:
    if step.turns is None:
        return ""
    return (
        f", {_count(step.turns, 'turn')} of the loop later" if step.turns else ", in the same turn"
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
