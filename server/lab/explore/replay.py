"""Plays one ordering on a fresh engine, and finds the steps that could follow it.

A coroutine cannot be copied, so every ordering is played from its start. The task that plays it
runs last in each turn of the event loop. So it knows when no other task can run, and it can make an
event happen between any two turns, or in the same turn as the event before.
"""

import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import trio
from trio.lowlevel import cancel_shielded_checkpoint, current_statistics

from tercet.scheduler.events import Event
from tercet.server.lab.determinism import cancel_through_shields, tasks_under
from tercet.server.lab.explore.fingerprint import fingerprint
from tercet.server.lab.explore.scenario import Setup
from tercet.server.lab.explore.world import World
from tercet.server.lab.trace.invariants import Invariant

_MAX_TURNS = 10_000  # Tasks that are still busy after this many turns will never be idle.


class Step(NamedTuple):
    name: str
    # It happens this many turns after the step before. With None, it waits until no task can run.
    turns: int | None = None
    time: float | None = None  # If the step is the clock's, the clock moves to this time.


class Clock(trio.abc.Clock):
    """A clock that moves only when it is set."""

    now = 0.0

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return self.now

    def deadline_to_sleep_time(self, deadline: float) -> float:
        return 0


@dataclass(slots=True)
class Findings:
    """What was found after the last step of an ordering."""

    problem: str | None = None
    events: list[Event] = field(default_factory=list)  # The event log so far.
    has_ended: bool = False  # Nothing more is sure to happen.
    state: bytes = b""  # The fingerprint, once no task can run.
    outcome: tuple[str, ...] | None = None  # Each request's, if all have one.
    while_busy: list[Step] = field(default_factory=list)
    when_idle: list[Step] = field(default_factory=list)


class _ViolationError(Exception):
    pass


async def replay(
    setup: Setup, clock: Clock, steps: Sequence[Step], is_new: Callable[[bytes], bool]
) -> Findings:
    """Run it in Trio's main task, under `fixed_order`. Only a new state is looked at further."""
    clock.now = 0.0
    world = World(setup)
    player = _Player(world, clock)
    found, has_crashed = Findings(), False
    async with trio.open_nursery() as nursery:
        nursery.start_soon(world.run)
        try:
            await player.play(steps, found)
            found.state = fingerprint(world, tasks_under(nursery))
            found.events = list(world.judge.events)
            if is_new(found.state):
                await player.look_ahead(found)
        except _ViolationError:
            found.events = list(world.judge.events)
            # Once the engine has stopped, what the judge says is only an effect of that.
            found.problem = "" if world.has_stopped else next(iter(world.judge.problems), "")
            await player.run_out()  # An exception may still be on its way up.
            has_crashed = world.has_stopped or world.error is not None
        finally:
            # A faulty scheduler might never close by itself. What this sets off is not judged.
            while nursery.child_tasks:
                cancel_through_shields(nursery)
                await player.run_out()
    if has_crashed and world.error is not None:
        raised = "".join(traceback.format_exception(world.error)).rstrip()
        found.problem = f"{found.problem}\nthe scheduler raised an exception:\n{raised}".lstrip()
    return found


class _Player:
    def __init__(self, world: World, clock: Clock) -> None:
        self._world = world
        self._clock = clock

    async def play(self, steps: Sequence[Step], found: Findings) -> None:
        """Take the steps. All but the last were judged when they were the last."""
        world, at_once = self._world, 0
        await self.run_out()  # The engine opens.
        for step in steps:
            if step.turns is None:
                await self._settle()
            for _ in range(step.turns or 0):
                await cancel_shielded_checkpoint()
            at_once = 1 if step.turns is None else at_once + 1
            await self._take(step)
        may_race = 0 < at_once < world.setup.scenario.events_at_once
        await self._settle(partial(self._between_turns, found.while_busy if may_race else None))
        for request in world.requests:
            request.check_idle()
        self._between_turns(None, 0)

    async def look_ahead(self, found: Findings) -> None:
        """List the steps from an idle state. If none is sure to come, all must have ended."""
        world = self._world
        actions = list(world.actions())
        found.when_idle = [Step(action.name) for action in actions]
        if all(request.outcome for request in world.requests):
            found.outcome = tuple(f"{r.outcome} after {r.received}" for r in world.requests)
        if (time := await self._next_time_that_matters()) is not None:
            found.when_idle.append(_clock_step(time, None))
        elif not any(action.due for action in actions):
            found.has_ended = True
            world.check_end()
            self._raise_if_violated()

    async def run_out(self) -> None:
        """Turn the loop until no task can run, and judge nothing."""
        for _ in range(_MAX_TURNS):
            await cancel_shielded_checkpoint()
            if not current_statistics().tasks_runnable:
                return

    async def _take(self, step: Step) -> None:
        if step.time is not None:
            while step.turns is None and (time := self._next_timer()) < step.time:
                self._clock.now = time
                await self._settle()
            self._clock.now = step.time
            return
        action = next((each for each in self._world.actions() if each.name == step.name), None)
        if action is None:
            raise RuntimeError(f"a replay took another course, in which no step is '{step.name}'")
        try:
            action.happen()
        except Exception as error:
            self._world.error = error
            raise _ViolationError from None

    def _between_turns(self, races: list[Step] | None, turns: int) -> None:
        world = self._world
        self._raise_if_violated()
        world.judge.check_state()
        self._raise_if_violated()
        if races is not None:
            races += [Step(action.name, turns) for action in world.actions()]
            if (deadline := world.next_deadline) != math.inf:
                races.append(_clock_step(deadline, turns))

    async def _settle(self, before_turn: Callable[[int], None] | None = None) -> None:
        """Turn the loop until no task can run."""
        for turns in range(_MAX_TURNS):
            counts = current_statistics()
            if not counts.tasks_runnable and counts.seconds_to_next_deadline > 0:
                return
            if before_turn is not None:
                before_turn(turns)
            await cancel_shielded_checkpoint()
        self._world.judge.expect(False, Invariant.PROGRESS, "the scheduler's tasks never rest")
        raise _ViolationError

    def _next_timer(self) -> float:
        return self._clock.now + current_statistics().seconds_to_next_deadline

    async def _next_time_that_matters(self) -> float | None:
        """Fire timers until one has an effect outside the scheduler. This spoils the run.

        Some timers only poll, and for as long as their reason lasts. So the search gives up once
        the scenario's longest wait has passed twice over.
        """
        world, count = self._world, len(self._world.judge.events)
        end, world.noticed = self._clock.now + 2 * world.setup.longest_wait, False
        while (time := self._next_timer()) <= end:
            self._clock.now = time
            await self._settle()
            if world.noticed or world.has_stopped or len(world.judge.events) > count:
                return time
        return None

    def _raise_if_violated(self) -> None:
        if self._world.judge.problems or self._world.has_stopped:
            raise _ViolationError


def _clock_step(time: float, turns: int | None) -> Step:
    return Step(f"the clock reaches {round(time * 1000, 3):g} ms", turns, time)
