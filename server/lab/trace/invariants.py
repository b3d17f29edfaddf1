"""The invariants of docs/cancellation.md, checked over a stream of events.

Only requests that are live, and the last few released, are remembered. No check needs a tolerance
in time: a cancel is carried out within one turn of the scheduler, so "at once" means before the
next admission, start or release of any request, or its next response that was not held.
"""

from collections import OrderedDict
from dataclasses import dataclass
from enum import StrEnum

from tercet.scheduler.events import Event, Kind
from tercet.scheduler.statistics import Cause

_REMEMBERED = 1024  # Released requests, so that an event that comes too late can be explained.
_HISTORY = 16  # Events for each request.


class Invariant(StrEnum):
    LIFECYCLE = "lifecycle"
    OWNERSHIP = "ownership"
    NO_LATE_START = "no-late-start"
    REACH = "reach"
    ENFORCEMENT = "enforcement"
    ONE_OUTCOME = "one-outcome"
    HONEST_CAPACITY = "honest-capacity"
    ISOLATION = "isolation"
    BOUNDED_MEMORY = "bounded-memory"
    PROGRESS = "progress"


@dataclass(frozen=True, slots=True)
class Violation:
    invariant: Invariant
    request: int
    message: str
    events: tuple[Event, ...]  # The request's own, and any other's that bears on it.

    def __str__(self) -> str:
        return f"{self.invariant}: request {self.request} {self.message}"


# Where a request's work is, by the last event that moved it, and what may move it next.
_NEXT = {
    Kind.ADMITTED: {Kind.QUEUED, Kind.CACHED},
    Kind.QUEUED: {Kind.SUBMITTED},
    Kind.SUBMITTED: {Kind.STARTED, Kind.QUEUED},
    Kind.STARTED: {Kind.HELD, Kind.REQUEUED},
    Kind.REQUEUED: {Kind.SUBMITTED},
}
_NEXT_IN_ENSEMBLE = {
    Kind.ADMITTED: {Kind.QUEUED, Kind.STARTED, Kind.CACHED},
    Kind.QUEUED: {Kind.STARTED},
}
_ON_INSTANCE = (Kind.SUBMITTED, Kind.STARTED)
_RUNNING = (Kind.STARTED, Kind.HELD, Kind.CACHED)
_NEW_TURN = (Kind.ADMITTED, Kind.STARTED, Kind.RELEASED)
_OWN_CAUSES = (Cause.DONE, Cause.ERROR)

_Seat = tuple[str, int | None, int | None]


class _Life:
    place = Kind.ADMITTED
    instance_state: _Seat | None = None
    cancel: Event | None = None
    answer: Event | None = None
    told = False
    broken: tuple[Invariant, ...] = ()

    def __init__(self, first: Event, parent: "_Life | None") -> None:
        self.first = first
        self.parent_number = first.parent
        self.parent = parent
        self.history = [first]
        self.steps: dict[_Life, None] = {}

    def remember(self, event: Event) -> None:
        history = self.history
        if len(history) == _HISTORY or event.event is history[-1].event is Kind.RESPONSE:
            history.pop()
        history.append(event)

    def cancel_above(self) -> Event | None:
        """Its own cancel, or that of the nearest request above it whose cancel must reach it."""
        life = self
        while life.cancel is None and life.parent is not None and not life.is_spared():
            life = life.parent
        return life.cancel

    def is_spared(self) -> bool:
        """Whether it may go on although its parent is cancelled."""
        cancel = None if self.parent is None else self.parent.cancel
        if cancel is not None and cancel.cause is Cause.SHUTDOWN:
            return False
        failed = cancel is not None and cancel.cause in (Cause.ERROR, Cause.SIBLING_FAILED)
        return self.first.cleanup or (failed and self.first.sequence is not None)


class Checker:
    """Feed it every event of one engine, in order. A request breaks each invariant at most once."""

    def __init__(self) -> None:
        self._live: dict[int, _Life] = {}
        self._released: OrderedDict[int, _Life] = OrderedDict()
        self._instance_states: dict[_Seat, dict[_Life, None]] = {}  # What each instance is running.
        self._just_cancelled: list[_Life] = []
        self._known_from: float = 0  # Requests with lower numbers began before a gap.
        self._time = 0.0
        self._found: list[Violation] = []

    @property
    def live(self) -> int:
        return len(self._live)

    def feed(self, event: Event) -> list[Violation]:
        kind = event.event
        if self._just_cancelled and (kind in _NEW_TURN or self._is_fresh_response(event)):
            self._check_cancels()
        if kind is Kind.ADMITTED and self._known_from == float("inf"):
            self._known_from = event.request
        if event.request >= self._known_from:
            self._follow(event)
        self._time = event.time
        return self._take_found()

    def skip_gap(self) -> None:
        """Events are missing here, so judge only the requests that are admitted from now on."""
        self._live.clear()
        self._instance_states.clear()
        self._just_cancelled.clear()
        self._known_from = float("inf")

    def finish(self) -> list[Violation]:
        """Call it once the engine has closed, or all its work should have stopped."""
        self._check_cancels()
        for life in self._live.values():
            self._report(Invariant.PROGRESS, life, "was never released")
        return self._take_found()

    def _is_fresh_response(self, event: Event) -> bool:
        life = self._live.get(event.request)
        return event.event is Kind.RESPONSE and life is not None and life.place is Kind.STARTED

    def _follow(self, event: Event) -> None:
        kind = event.event
        life = self._live.get(event.request)
        if life is None:
            self._meet(event)
            return
        life.remember(event)
        first = life.first
        if event.time < self._time:
            self._report_time(life, event)
        if kind is Kind.ADOPTED:
            self._adopt(life, event)
            return
        if event.model != first.model or event.parent != life.parent_number:
            self._report(Invariant.OWNERSHIP, life, "changed its model or its parent")
        if kind is Kind.RELEASED:
            self._release(life)
        elif first.event is not Kind.ADMITTED:
            pass  # That is reported, and all else would follow from it.
        elif kind is Kind.RESPONSE:
            self._respond(life)
        elif kind is Kind.ANSWERED:
            self._answer(life, event)
        elif kind is Kind.CANCELLED:
            self._cancel(life, event)
        elif kind is Kind.TOLD:
            if life.cancel is None or life.told or life.place not in _ON_INSTANCE:
                self._report(Invariant.LIFECYCLE, life, "was told with no cancel to pass on")
            life.told = True
        elif kind in (Kind.INTERRUPTED, Kind.KILLED):
            self._enforce(life, event)
        elif kind is Kind.DESERTED:
            if life.answer or first.parent is not None:
                self._report(Invariant.LIFECYCLE, life, "was deserted with no caller waiting")
        else:
            self._move(life, event)

    def _adopt(self, life: _Life, event: Event) -> None:
        old, heir = life.parent, self._live.get(event.parent or 0)
        above = heir
        while above is not None and above is not life:
            above = above.parent
        if above is life:  # A damaged log must not make a request its own ancestor.
            heir = None
        if old is not None:
            old.steps.pop(life, None)
        life.parent, life.parent_number = heir, event.parent
        if heir is not None:
            heir.steps[life] = None
        if old is not None and heir is not None:
            if old.first.ensemble or old.instance_state != heir.instance_state or heir.answer:
                problem = (
                    f"was adopted by request {event.parent}, which is not running beside its parent"
                )
                self._report(Invariant.OWNERSHIP, life, problem, heir.first)
        elif heir is None and (event.parent or 0) >= self._known_from:
            problem = f"was adopted by request {event.parent}, which is not live outside it"
            self._report(Invariant.OWNERSHIP, life, problem)

    def _meet(self, event: Event) -> None:
        """The event's request is not live."""
        kind = event.event
        if (life := self._released.get(event.request)) is not None:
            life.remember(event)
            if kind in (Kind.ADMITTED, Kind.RELEASED):
                invariant = Invariant.LIFECYCLE
            elif kind in (Kind.ANSWERED, Kind.CANCELLED):
                invariant = Invariant.ONE_OUTCOME
            else:
                invariant = Invariant.HONEST_CAPACITY
            self._report(invariant, life, f"has the event '{kind}' after its release")
            return
        parent = None if event.parent is None else self._live.get(event.parent)
        life = self._live[event.request] = _Life(event, parent)
        if kind is not Kind.ADMITTED:
            self._report(Invariant.LIFECYCLE, life, f"has the event '{kind}' but is not admitted")
            if kind is Kind.RELEASED:
                self._release(life)
            return
        if event.time < self._time:
            self._report_time(life, event)
        if parent is not None:
            parent.steps[life] = None
            if event.cleanup and parent.first.ensemble:
                self._report(Invariant.OWNERSHIP, life, "is an ensemble's step, not a clean-up")
            elif cancel := None if event.cleanup else parent.cancel_above():
                self._report(Invariant.NO_LATE_START, life, "was admitted after a cancel", cancel)
            elif parent.first.event is Kind.ADMITTED and parent.place not in _RUNNING:
                problem = f"is a step of request {event.parent}, which has not started"
                self._report(Invariant.OWNERSHIP, life, problem, parent.first)
        elif event.parent is not None and event.parent >= self._known_from:
            problem = f"is a step of request {event.parent}, which is not live"
            self._report(Invariant.OWNERSHIP, life, problem)

    def _move(self, life: _Life, event: Event) -> None:
        kind, first = event.event, life.first
        allowed = kind in (_NEXT_IN_ENSEMBLE if first.ensemble else _NEXT).get(life.place, ())
        # A host's report of a start may have crossed the cancel on its way.
        crossed = kind is Kind.STARTED and life.place is Kind.SUBMITTED
        if not crossed and kind is not Kind.ADMITTED and (cancel := life.cancel_above()):
            self._report(Invariant.NO_LATE_START, life, f"was {kind} after a cancel", cancel)
        elif not allowed or (life.answer and not life.cancel):
            last = Kind.ANSWERED if allowed else life.place
            self._report(Invariant.LIFECYCLE, life, f"went from '{last}' to '{kind}'")
        if kind is Kind.ADMITTED:
            return
        life.place = kind
        self._leave_instance_state(life)
        if kind is Kind.SUBMITTED:
            life.instance_state = (first.model, first.version, event.instance)
        elif kind is Kind.STARTED and life.instance_state is not None and not life.answer:
            self._instance_states.setdefault(life.instance_state, {})[life] = None

    def _respond(self, life: _Life) -> None:
        if life.answer:
            self._report(Invariant.ONE_OUTCOME, life, "had a response after its answer")
        elif life.place not in _RUNNING:
            self._report(Invariant.LIFECYCLE, life, "had a response before it started")

    def _answer(self, life: _Life, event: Event) -> None:
        if life.answer:
            self._report(Invariant.ONE_OUTCOME, life, "was answered twice")
        elif life.cancel and life.cancel.cause != event.cause:
            problem = f"was cancelled for '{life.cancel.cause}' but answered '{event.cause}'"
            self._report(Invariant.ONE_OUTCOME, life, problem)
        elif not life.cancel and event.cause not in _OWN_CAUSES:
            self._report(Invariant.REACH, life, f"was answered '{event.cause}' but not cancelled")
        elif event.cause is Cause.DONE and life.place not in _RUNNING:
            self._report(Invariant.LIFECYCLE, life, "was done before it started")
        life.answer = event
        self._leave_instance_state(life)

    def _cancel(self, life: _Life, event: Event) -> None:
        if life.answer or life.cancel:
            self._report(Invariant.ONE_OUTCOME, life, "was cancelled when it had an outcome")
            return
        life.cancel = event
        self._just_cancelled.append(life)
        if event.cause is Cause.ERROR:
            return
        if event.cause is Cause.SEQUENCE_ENDED:
            justified = life.first.sequence is not None
        elif life.first.cleanup:  # Its model may give it up, and it may have its own deadline.
            justified = event.cause is not Cause.SIBLING_FAILED
        elif life.is_spared() and event.cause in (Cause.DEADLINE, Cause.SHUTDOWN):
            justified = True
        elif life.parent is not None and life.parent.first.ensemble:
            above = life.parent.cancel and life.parent.cancel.cause
            justified = event.cause == (Cause.SIBLING_FAILED if above is Cause.ERROR else above)
        elif life.parent is not None:  # A model may give up on its own call.
            justified = event.cause is not Cause.SIBLING_FAILED or bool(life.parent.cancel_above())
        else:
            justified = event.parent is not None or event.cause is not Cause.SIBLING_FAILED
        if not justified:
            problem = f"was cancelled for '{event.cause}', which did not come from its parent"
            self._report(Invariant.ISOLATION, life, problem)

    def _check_cancels(self) -> None:
        for life in self._just_cancelled:
            assert life.cancel is not None
            if not life.answer:
                self._report(Invariant.ONE_OUTCOME, life, "was cancelled but not answered at once")
            # An error may be the death of its instance, and then there is nobody to tell.
            running = life.instance_state is not None and life.place in _ON_INSTANCE
            if running and not life.told and life.cancel.cause is not Cause.ERROR:
                self._report(Invariant.REACH, life, "was cancelled, but its instance was not told")
            for step in life.steps:
                if not (step.answer or step.cancel or step.is_spared()):
                    problem = "went on after its parent was cancelled"
                    self._report(Invariant.REACH, step, problem, life.cancel)
        self._just_cancelled.clear()

    def _enforce(self, life: _Life, event: Event) -> None:
        if not life.answer:
            self._report(Invariant.ENFORCEMENT, life, f"was {event.event} with no cancel")
        elif life.instance_state is not None and (
            running := self._instance_states.get(life.instance_state)
        ):
            other = next(iter(running))
            problem = f"was {event.event} while its instance ran request {other.first.request}"
            self._report(Invariant.ENFORCEMENT, life, problem, other.history[-1])

    def _release(self, life: _Life) -> None:
        if not life.answer and life.first.event is Kind.ADMITTED:
            self._report(Invariant.ONE_OUTCOME, life, "was released with no answer")
        if life.steps:
            step = next(iter(life.steps))
            problem = f"was released before its step, request {step.first.request}"
            self._report(Invariant.OWNERSHIP, life, problem, step.history[-1])
        if life.parent is not None:
            life.parent.steps.pop(life, None)
        self._leave_instance_state(life)
        self._released[life.first.request] = self._live.pop(life.first.request)
        if len(self._released) > _REMEMBERED:
            self._released.popitem(last=False)

    def _leave_instance_state(self, life: _Life) -> None:
        """Only work that someone still waits for is kept there."""
        if life.instance_state is not None and (
            running := self._instance_states.get(life.instance_state)
        ):
            running.pop(life, None)
            if not running:
                del self._instance_states[life.instance_state]

    def _report_time(self, life: _Life, event: Event) -> None:
        problem = f"has the event '{event.event}' at {event.time}, after one at {self._time}"
        self._report(Invariant.LIFECYCLE, life, problem)

    def _report(self, invariant: Invariant, life: _Life, problem: str, *others: Event) -> None:
        if invariant not in life.broken:
            life.broken += (invariant,)
            foreign = (other for other in others if other.request != life.first.request)
            events = (*foreign, *life.history)
            self._found.append(Violation(invariant, life.first.request, problem, events))

    def _take_found(self) -> list[Violation]:
        found, self._found = self._found, []
        return found
