"""Cancel a model at each of its stopping points in turn, and look for harm after each."""

import itertools
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial

from tercet.scheduler.validation import prepare
from tercet.server.client.base import Parameters, request_of
from tercet.server.lab.values import TOLERANCE, Values, describe, differing
from tercet.server.testing.counts import Counts, Key, moved, read_counts
from tercet.server.testing.model import Given, Model, StandIns, open_model
from tercet.server.testing.model_thread import Stuck
from tercet.server.testing.places import Place
from tercet.server.testing.stopping_points import Alive, Point, Watcher

_REPEATS = 8  # A pool that loses one item at each cancel must run dry before answers show it.
_MORE_REPEATS = 256  # A larger pool gets these, if a count in the model moves with each cancel.
_MORE_WITHINS = 4  # Those may take this many times `within`.
_ENDLESS = 1000  # A stream with this many responses is taken to have no end.
_SETTLE = 1.0  # A background thread gets this many seconds to finish what a request gave it.
_CONTROL = 1.1  # A control lasts this many seconds or more, so that a clock in an output ticks.
_POLL = 0.002


def check_cancellation(
    folder: str | os.PathLike[str],
    inputs: Given,
    other_inputs: Given,
    *,
    check: Callable[[Model], object] | None = None,
    parameters: Parameters | None = None,
    others: StandIns | None = None,
    version: int | None = None,
    within: float = 5,
    max_visits: int = 16,
    max_responses: int | None = None,
) -> list[str]:
    """Cancel a request with `inputs` at each stopping point of a Python model, and list the points.

    After each cancel the model must stop `within` seconds, leave no task or thread, and still
    answer `other_inputs` and `inputs` as it did before. `check` is then given the `Model`, and
    fails by raising or by returning false. A failure raises `AssertionError`, which names the line.

    A line in a loop is tried on `max_visits` of its visits: the first ones, and the last. The
    reader of a stream leaves after `max_responses`. The other arguments are `load_model`'s.
    """
    __tracebackhide__ = True
    if max_visits < 1 or not within > 0 or (max_responses is not None and max_responses < 1):
        raise ValueError("`within`, `max_visits` and `max_responses` must be more than zero")
    load = partial(open_model, folder, version, others, sequences=True)
    plan = _Plan(load, (inputs, other_inputs), parameters or {}, check, within, max_responses)
    while True:
        try:
            tried = _sweep(plan, max_visits)
            break
        except _Harm as harm:
            if not (harm.outputs and _is_explained(plan, harm.outputs)):
                raise AssertionError(str(harm)) from harm.__cause__
    if plan.random:
        names = ", ".join(map(repr, sorted(plan.random)))
        message = f"the values of {names} were not checked, since they vary with no cancel"
        warnings.warn(message, stacklevel=2)
    return list(map(str, tried))


@dataclass
class _Plan:
    """What to ask, and what has been learned about the answers."""

    load: Callable[..., AbstractContextManager[Model]]
    requests: tuple[Given, Given]
    parameters: Parameters
    check: Callable[[Model], object] | None
    within: float
    max_responses: int | None
    random: set[str] = field(default_factory=set)  # These outputs vary with no cancel.
    per_load: set[str] = field(default_factory=set)  # These vary from one load to the next.
    expected: list[Values] = field(default_factory=list)
    seconds: float = 0  # The slowest request that was not cancelled took this long.
    asked: int = 0

    @contextmanager
    def open(self) -> Iterator["_Trials"]:
        watcher = Watcher()
        with self.load(watcher.open) as model:
            yield _Trials(self, model, watcher)


class _Harm(Exception):
    def __init__(self, message: str, outputs: list[str] | None = None) -> None:
        super().__init__(message)
        self.outputs = outputs  # These outputs were wrong, unless they are random.


def _sweep(plan: _Plan, max_visits: int) -> list[Point]:
    with plan.open() as trials:
        try:
            first, left_by_first = trials.survey()
            before = trials.counts()
            usual, left_by_usual = trials.survey()
            trials.harmless |= moved(before, trials.counts(), 1)
        except _Harm as harm:
            when = "after its reader left" if plan.max_responses else "with no cancel"
            raise _Harm(f"{when}, {harm}") from harm.__cause__
        points, visits = _choose(usual, max_visits), _count_visits(usual)
        # A cancel may be noticed only at a later point, so the last point that harms is at fault.
        for point in reversed(points):
            trials.cancel_at(point, 1, left_by_usual)
            if point.visit in (1, visits[point.place, point.kind]):
                trials.repeat_at(point, left_by_usual)
    # Only a fresh model reaches the code that sets something up, or fills a cache.
    places = {point.place for point in usual}
    once = _choose([point for point in first if point.place not in places], min(2, max_visits))
    for point in reversed(once):
        with plan.open() as trials:
            trials.cancel_at(point, 1, left_by_first)
    return once + points


def _count_visits(points: list[Point]) -> dict[tuple[Place, str], int]:
    return {(point.place, point.kind): point.visit for point in points}


def _choose(points: list[Point], most: int) -> list[Point]:
    """Keep the first visits of each place, and its last."""
    last = _count_visits(points)
    return [p for p in points if p.visit < max(2, most) or (most > 1 and p.visit == last[p[:2]])]


def _is_explained(plan: _Plan, outputs: list[str]) -> bool:
    """Run a control: a fresh model that is never cancelled. Say whether the outputs vary there."""
    with plan.open() as trials:
        own, end = [trials.ask(0), trials.ask(1)], time.monotonic() + _CONTROL
        known = set(plan.per_load)
        for old, new in zip(plan.expected, own, strict=True):
            plan.per_load.update(differing(old, new, TOLERANCE))  # Its weights may be random.
        if (plan.per_load - known).issuperset(outputs):
            return True
        for turn in itertools.count():
            plan.random.update(differing(own[turn % 2], trials.ask(turn % 2), TOLERANCE))
            is_enough = turn >= max(40, 3 * plan.asked) and time.monotonic() > end
            if is_enough or plan.random.issuperset(outputs):
                break
    return plan.random.issuperset(outputs)


class _Trials:
    """One load of the model."""

    def __init__(self, plan: _Plan, model: Model, watcher: Watcher) -> None:
        self._plan = plan
        self._model = model
        self._watcher = watcher
        self._sequence_ids = itertools.count(1)
        self._surveyed = False
        self.harmless: set[Key] = set()  # These counts move with no cancel, or break nothing.

    def counts(self) -> Counts:
        model = self._model
        return read_counts(model.module, model.instance, model._thread.is_own)

    def survey(self) -> tuple[list[Point], set[str]]:
        """Ask both requests with no cancel. Return the first's points, and what it left alive."""
        plan, before = self._plan, self._watcher.alive()
        answers = [self._ask_and_time(0)]
        points = self._watcher.points
        left = self._wait_for_end(before, set(), min(_SETTLE, plan.within))
        answers.append(self._ask_and_time(1))
        if self._surveyed:
            for old, new in zip(plan.expected, answers, strict=True):
                plan.random.update(differing(old, new, TOLERANCE))
        plan.expected, self._surveyed = answers, True
        self._run_check()
        return points, {each.name for each in left}

    def repeat_at(self, point: Point, usually_left: set[str]) -> None:
        """A count that moves is only a reason to go on cancelling. The answers still decide."""
        before = self.counts()
        self.cancel_at(point, _REPEATS - 1, usually_left)
        if suspects := moved(before, self.counts(), _REPEATS - 1) - self.harmless:
            end = time.monotonic() + _MORE_WITHINS * self._plan.within
            self.cancel_at(point, _MORE_REPEATS, usually_left, end)
            self.harmless |= suspects

    def cancel_at(
        self, point: Point, times: int, usually_left: set[str], end: float = math.inf
    ) -> None:
        others: list[str] = []
        try:
            for _ in range(times):
                if time.monotonic() > end:
                    break
                before = self._watcher.alive()
                self._ask_in_time(0, point)
                if not self._watcher.cancelled:  # How often a loop polls may depend on timing.
                    break
                others = [f"\n  another task was at {p[-1]}" for p in self._watcher.others]
                if left := self._wait_for_end(before, usually_left, self._plan.within):
                    raise _Harm(f"this still runs after {self._plan.within:g} s:{_listed(left)}")
                self._run_check()
            # The other request comes first, since the cancelled one's answer may be waiting for it.
            for index in (1, 0):
                self._compare(index, self._ask_in_time(index))
        except _Harm as harm:
            callers = [f"\n  called from {line}" for line in reversed(point.place[:-1])]
            count = "a cancel" if times == 1 else "several cancels"
            message = f"after {count} at {point}{''.join(callers + others)}\n{harm}"
            raise _Harm(message, harm.outputs) from harm.__cause__

    def ask(self, index: int, cancel_at: Point | None = None) -> Values:
        plan, model = self._plan, self._model
        parameters = dict(plan.parameters)
        if "sequence_batching" in model.config:  # Each request is a whole sequence.
            sequence = next(self._sequence_ids)
            parameters = {"sequence_id": sequence} | parameters
            parameters |= {"sequence_start": True, "sequence_end": True}
        request = prepare(model._spec, request_of(plan.requests[index], (), parameters)).request
        values: Values = {}
        self._watcher.begin(cancel_at)
        with closing(model._thread.run([request])) as responses:
            try:
                for count, (_, response) in enumerate(responses, 1):
                    for name, array in model._arrays(response).items():
                        values.setdefault(name, []).append(array)
                    if count == plan.max_responses:
                        break
                    if count == _ENDLESS and plan.max_responses is None:
                        raise ValueError("the stream does not end: give `max_responses`")
            finally:
                self._watcher.end()
        return values

    def _ask_in_time(self, index: int, cancel_at: Point | None = None) -> Values:
        seconds = self._plan.within + 2 * self._plan.seconds
        try:
            with self._model._thread.time_limit(seconds):
                return self.ask(index, cancel_at)
        except Stuck:
            what = "it had not stopped" if self._watcher.cancelled else "the next request hangs"
            busy = list(self._watcher.alive().values())
            raise _Harm(f"{what} after {seconds:.1f} s:{_listed(busy)}") from None
        except Exception as error:
            raise _Harm(f"the next request fails with {error!r}") from error

    def _compare(self, index: int, got: Values) -> None:
        plan, expected = self._plan, self._plan.expected[index]
        plan.asked += 1
        unknown = plan.random if self._surveyed else plan.random | plan.per_load
        if wrong := [n for n in differing(expected, got, TOLERANCE) if n not in unknown]:
            raise _Harm(f"the next answer is wrong: {describe(wrong[0], expected, got)}", wrong)

    def _wait_for_end(
        self, before: dict[object, Alive], usual: set[str], seconds: float
    ) -> list[Alive]:
        """Wait for new threads and tasks to end, and return those that do not."""
        end = time.monotonic() + seconds
        while True:
            now = self._watcher.alive().items()
            left = [each for key, each in now if key not in before and each.name not in usual]
            if not left or time.monotonic() > end:
                return left
            time.sleep(_POLL)

    def _run_check(self) -> None:
        if (check := self._plan.check) is None:
            return
        end = time.monotonic() + min(_SETTLE, self._plan.within)
        while True:
            try:
                if (result := check(self._model)) is None or result:
                    return
                problem, cause = f"`check` returns {result!r}", None
            except Exception as error:
                problem, cause = f"`check` raises {error!r}", error
            if time.monotonic() > end:
                raise _Harm(problem) from cause
            time.sleep(10 * _POLL)

    def _ask_and_time(self, index: int) -> Values:
        start = time.monotonic()
        # To leave a stream is to cancel it, after which the model may hang.
        values = self._ask_in_time(index) if self._plan.max_responses else self.ask(index)
        self._plan.seconds = max(self._plan.seconds, time.monotonic() - start)
        return values


def _listed(alive: list[Alive]) -> str:
    return "".join(f"\n  {each}" for each in alive)
