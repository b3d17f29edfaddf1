"""The checks of docs/explanation/cancellation.md that hold for any simulated world.

The event log is the scheduler's own account. So beside the log's checker, the judge looks at what
the instances were really sent, and at the tokens that are really held.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Protocol

from tercet.scheduler.call import Call
from tercet.scheduler.engine import Engine
from tercet.scheduler.events import Event, Kind
from tercet.scheduler.instance_state import InstanceState
from tercet.scheduler.model import Model
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.statistics import Cause
from tercet.scheduler.window import WINDOW
from tercet.server.lab.simulate.instance import Work
from tercet.server.lab.trace.invariants import Checker, Invariant
from tercet.server.lab.trace.report import describe


class Serving(Protocol):
    spec: ModelSpec

    @property
    def works(self) -> Mapping[int, Work]: ...


class World(Protocol):
    engine: Engine
    models: list[Model]  # It has all that there have been.

    @property
    def serving(self) -> Iterable[Serving]: ...


def own_requests(model: Model) -> list[Call]:
    """The calls that hold one of the model's own tokens: all but the steps of ensembles."""
    return [call for call in model.live if not (call.parent and call.parent.model.spec.steps)]


class Judge:
    """Give `record` to the engine, and set `world` before the first request."""

    world: World

    def __init__(self, callers_window: int = WINDOW) -> None:
        self.problems: list[str] = []  # Each begins with the name of its invariant.
        self.events: list[Event] = []
        self.live: dict[int, Event] = {}  # Each live request's admission.
        self._callers_window = callers_window
        self._checker = Checker()
        self._calls: dict[int, Call] = {}
        self._bytes: dict[int, int] = {}
        self._instance_of: dict[int, InstanceState] = {}  # Where each request was last submitted.
        self._unstarted: set[int] = set()  # Requests that an instance has, and has not started.

    def expect(self, holds: object, invariant: Invariant, problem: str) -> None:
        if not holds:
            self.problems.append(f"{invariant}: {problem}")

    def record(self, event: Event) -> None:
        self.events.append(event)
        self.problems += map(describe, self._checker.feed(event))
        kind, number = event.event, event.request
        if kind is Kind.ADMITTED:
            self._admit(event)
        elif (call := self._calls.get(number)) is None:
            pass  # The checker has reported it.
        elif kind is Kind.RESPONSE:
            self._check_window(call)
        elif kind is Kind.CANCELLED and event.cause is Cause.ERROR:
            self._check_loss(call)
        elif kind is Kind.SUBMITTED:
            self._check_submission(call)
            self._unstarted.add(number)
        elif kind in (Kind.QUEUED, Kind.STARTED):
            self._unstarted.discard(number)
        elif kind is Kind.RELEASED:
            self._unstarted.discard(number)
            for table in (self.live, self._calls, self._bytes, self._instance_of):
                table.pop(number, None)

    def check_state(self) -> None:
        """Call it at any moment between two steps of tasks."""
        for model in self.world.models:
            self._check_model(model)
        self._check_instances()

    def check_end(self) -> None:
        """Call it once all work should have stopped."""
        self.check_state()
        self.problems += map(describe, self._checker.finish())
        for counted in self.world.engine.statistics().models:
            problem = f"'{counted.name}' still holds {counted.tokens_held} tokens"
            self.expect(not counted.tokens_held, Invariant.HONEST_CAPACITY, problem)
        for model in self.world.models:
            is_gone = model.retired_at is None or model.closed.is_set()
            self.expect(is_gone, Invariant.PROGRESS, f"the old '{model.spec.name}' never closed")

    def may_be_exempt(self, call: Call) -> bool:
        """Whether an ensemble's request may have skipped the ensemble's shared limits."""
        return bool(call.depth) or "sequence_id" in call.request.parameters

    def _admit(self, event: Event) -> None:
        models = [model for model in self.world.models if model.spec.name == event.model]
        [call] = [call for model in models for call in model.live if call.number == event.request]
        self.live[call.number], self._calls[call.number] = event, call
        self._bytes[call.number] = call.request.footprint
        if call.parent is not None and call.parent.model.spec.max_inflight:
            self._check_limit(call.model.spec.name, call.parent)

    def _check_limit(self, name: str, parent: Call) -> None:
        """A request that may be exempt is held to the limit by itself, and others together."""
        ensemble = parent.model.spec
        others = [other for other in parent.model.live if not self.may_be_exempt(other)]
        parents = [parent] if self.may_be_exempt(parent) else others
        held = sum(step.model.spec.name == name for each in parents for step in each.children)
        most = ensemble.max_inflight * sum(step.model == name for step in ensemble.steps)
        problem = f"'{ensemble.name}' has {held} requests at '{name}', over its limit"
        self.expect(held <= most, Invariant.BOUNDED_MEMORY, problem)

    def _was_cut_off(self, call: Call) -> bool:
        return call.number in self._instance_of and self._instance_of[call.number].cut_off

    def _check_submission(self, call: Call) -> None:
        """An instance that was cut off may have started all that it was sent."""
        if self._was_cut_off(call):
            problem = f"request {call.number} may run twice"
            self.expect(call.model.spec.retry, Invariant.ONE_OUTCOME, problem)
        if call.instance is not None:
            self._instance_of[call.number] = call.instance

    def _check_loss(self, call: Call) -> None:
        """Only a sequence is tied to its instance before it starts there."""
        is_tied = call.model.spec.sequencing or self._was_cut_off(call)
        if call.number in self._unstarted and not is_tied:
            problem = f"request {call.number} was lost with an instance that had not started it"
            self.expect(call.instance is not None, Invariant.ISOLATION, problem)

    def _check_window(self, call: Call) -> None:
        if call.parent is None:
            window = self._callers_window
        else:
            limit = call.parent.model.spec.max_inflight
            window = max(1, limit // 2) if limit else WINDOW
        name, unread = call.model.spec.name, len(call.responses.unread)
        problem = f"'{name}' sends with {unread} responses unread, in a window of {window}"
        self.expect(unread <= window or call.responses.spilled, Invariant.BOUNDED_MEMORY, problem)

    def _check_model(self, model: Model) -> None:
        name, roots = model.spec.name, own_requests(model)
        if model.closed.is_set():
            self.expect(
                not model.live, Invariant.OWNERSHIP, f"the old '{name}' was closed with work"
            )
        held = model.tokens.held, model.budget.held
        owed = len(roots), sum(self._bytes[call.number] for call in roots)
        if held != owed:
            problem = f"'{name}' holds (tokens, bytes) = {held}, and its live requests have {owed}"
            self.expect(False, Invariant.HONEST_CAPACITY, problem)

    def _check_instances(self) -> None:
        live = Counter((event.model, event.id) for event in self.live.values())
        calls = self._calls.values()
        cancelled = {c.request.id for c in calls if not c.parent and c.cancelled_at is not None}
        # A model is not told about a step that it has already answered.
        done = {
            (c.model.spec.name, c.request.id) for c in calls if c.cause and c.cancelled_at is None
        }
        for instance in self.world.serving:
            model = instance.spec.name
            for work in instance.works.values():
                name = work.request.id
                live[model, name] -= 1
                problem = f"'{model}' still has work of {name}, which was released"
                self.expect(live[model, name] >= 0, Invariant.HONEST_CAPACITY, problem)
                problem = f"'{model}' does not know that {name} was cancelled"
                knows = work.cancelled or name not in cancelled or (model, name) in done
                self.expect(knows, Invariant.REACH, problem)
