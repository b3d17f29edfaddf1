"""Checks a stream of events against the invariants of docs/explanation/cancellation.md.

Only requests that are live, and the last few released, are remembered. No check needs a tolerance
in time: a cancel is carried out within one turn of the scheduler, so "at once" means before the
next admission, start or release of any request, or its next response that was not held.
"""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from enum import StrEnum

from tercet.scheduler.events import Event, Kind
from tercet.scheduler.statistics import Cause

_REMEMBERED = 1024  # This many released requests are kept, to explain an event that comes late.
_HISTORY = 16  # This many events are kept for each request.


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
    events: tuple[Event, ...]  # These are the request's own, and any others that bear on it.

    def __str__(self) -> str:
        return f"{self.invariant}: request {self.request} {self.message}"


# These tables say which events may follow the last one that moved a request. They repeat the
# scheduler's table on purpose, so that the checker stays an independent check.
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

_InstanceKey = tuple[str, int | None, int | None]  # It has a model, a version and an index.


class _Call:
    """What is known so far about one request."""

    state = Kind.ADMITTED
    instance: _InstanceKey | None = None
    cancel: Event | None = None
    answer: Event | None = None
    told = False
    broken: tuple[Invariant, ...] = ()

    def __init__(self, first: Event, parent: "_Call | None") -> None:
        self.first = first
        self.parent_number = first.parent
        self.parent = parent
        self.history = [first]
        self.steps: dict[_Call, None] = {}

    def remember(self, event: Event) -> None:
        history = self.history
        if len(history) == _HISTORY or event.event is history[-1].event is Kind.RESPONSE:
            history.pop()
        history.append(event)

    def cancel_above(self) -> Event | None:
        """Return its cancel, or that of the nearest ancestor whose cancel must reach it."""
        call = self
        while call.cancel is None and call.parent is not None and not call.is_spared():
            call = call.parent
        return call.cancel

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
        self._live: dict[int, _Call] = {}
        self._released: OrderedDict[int, _Call] = OrderedDict()
        # For each instance, this has the running requests that someone still waits for.
        self._running: defaultdict[_InstanceKey, dict[_Call, None]] = defaultdict(dict)
        self._just_cancelled: list[_Call] = []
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
            self._apply(event)
        self._time = event.time
        return self._take_found()

    def skip_gap(self) -> None:
        """Events are missing here, so judge only the requests that are admitted from now on."""
        self._live.clear()
        self._running.clear()
        self._just_cancelled.clear()
        self._known_from = float("inf")

    def finish(self) -> list[Violation]:
        """Call it once the engine has closed, or all its work should have stopped."""
        self._check_cancels()
        for call in self._live.values():
            self._report(Invariant.PROGRESS, call, "was never released")
        return self._take_found()

    def _is_fresh_response(self, event: Event) -> bool:
        call = self._live.get(event.request)
        return event.event is Kind.RESPONSE and call is not None and call.state is Kind.STARTED

    def _apply(self, event: Event) -> None:
        kind = event.event
        call = self._live.get(event.request)
        if call is None:
            self._follow_unknown(event)
            return
        call.remember(event)
        first = call.first
        if event.time < self._time:
            self._report_time(call, event)
        if kind is Kind.ADOPTED:
            self._adopt(call, event)
            return
        if event.model != first.model or event.parent != call.parent_number:
            self._report(Invariant.OWNERSHIP, call, "changed its model or its parent")
        if kind is Kind.RELEASED:
            self._release(call)
        elif first.event is not Kind.ADMITTED:
            pass  # That is reported, and all else would follow from it.
        elif kind is Kind.RESPONSE:
            self._respond(call)
        elif kind is Kind.ANSWERED:
            self._answer(call, event)
        elif kind is Kind.CANCELLED:
            self._cancel(call, event)
        elif kind is Kind.TOLD:
            if call.cancel is None or call.told or call.state not in _ON_INSTANCE:
                self._report(Invariant.LIFECYCLE, call, "was told with no cancel to pass on")
            call.told = True
        elif kind in (Kind.INTERRUPTED, Kind.KILLED):
            self._enforce(call, event)
        elif kind is Kind.DESERTED:
            if call.answer or first.parent is not None:
                self._report(Invariant.LIFECYCLE, call, "was deserted with no caller waiting")
        else:
            self._move(call, event)

    def _adopt(self, call: _Call, event: Event) -> None:
        old, new_parent = call.parent, self._live.get(event.parent or 0)
        above = new_parent
        while above is not None and above is not call:
            above = above.parent
        if above is call:  # A damaged log must not make a request its own ancestor.
            new_parent = None
        if old is not None:
            old.steps.pop(call, None)
        call.parent, call.parent_number = new_parent, event.parent
        if new_parent is not None:
            new_parent.steps[call] = None
        if old is not None and new_parent is not None:
            if old.first.ensemble or old.instance != new_parent.instance or new_parent.answer:
                problem = (
                    f"was adopted by request {event.parent}, which is not running beside its parent"
                )
                self._report(Invariant.OWNERSHIP, call, problem, new_parent.first)
        elif new_parent is None and (event.parent or 0) >= self._known_from:
            problem = f"was adopted by request {event.parent}, which is not live outside it"
            self._report(Invariant.OWNERSHIP, call, problem)

    def _follow_unknown(self, event: Event) -> None:
        """Handle an event whose request is not live."""
        kind = event.event
        if (call := self._released.get(event.request)) is not None:
            call.remember(event)
            if kind in (Kind.ADMITTED, Kind.RELEASED):
                invariant = Invariant.LIFECYCLE
            elif kind in (Kind.ANSWERED, Kind.CANCELLED):
                invariant = Invariant.ONE_OUTCOME
            else:
                invariant = Invariant.HONEST_CAPACITY
            self._report(invariant, call, f"has the event '{kind}' after its release")
            return
        parent = None if event.parent is None else self._live.get(event.parent)
        call = self._live[event.request] = _Call(event, parent)
        if kind is not Kind.ADMITTED:
            self._report(Invariant.LIFECYCLE, call, f"has the event '{kind}' but is not admitted")
            if kind is Kind.RELEASED:
                self._release(call)
            return
        if event.time < self._time:
            self._report_time(call, event)
        if parent is not None:
            parent.steps[call] = None
            if event.cleanup and parent.first.ensemble:
                self._report(Invariant.OWNERSHIP, call, "is an ensemble's step, not a clean-up")
            elif cancel := None if event.cleanup else parent.cancel_above():
                self._report(Invariant.NO_LATE_START, call, "was admitted after a cancel", cancel)
            elif parent.first.event is Kind.ADMITTED and parent.state not in _RUNNING:
                problem = f"is a step of request {event.parent}, which has not started"
                self._report(Invariant.OWNERSHIP, call, problem, parent.first)
        elif event.parent is not None and event.parent >= self._known_from:
            problem = f"is a step of request {event.parent}, which is not live"
            self._report(Invariant.OWNERSHIP, call, problem)

    def _move(self, call: _Call, event: Event) -> None:
        kind, first = event.event, call.first
        allowed = kind in (_NEXT_IN_ENSEMBLE if first.ensemble else _NEXT).get(call.state, ())
        # A host's report of a start may have crossed the cancel on its way.
        crossed = kind is Kind.STARTED and call.state is Kind.SUBMITTED
        if not crossed and kind is not Kind.ADMITTED and (cancel := call.cancel_above()):
            self._report(Invariant.NO_LATE_START, call, f"was {kind} after a cancel", cancel)
        elif not allowed or (call.answer and not call.cancel):
            last = Kind.ANSWERED if allowed else call.state
            self._report(Invariant.LIFECYCLE, call, f"went from '{last}' to '{kind}'")
        if kind is Kind.ADMITTED:
            return
        call.state = kind
        self._stop_running(call)
        if kind is Kind.SUBMITTED:
            call.instance = (first.model, first.version, event.instance)
        elif kind is Kind.STARTED and call.instance is not None and not call.answer:
            self._running[call.instance][call] = None

    def _respond(self, call: _Call) -> None:
        if call.answer:
            self._report(Invariant.ONE_OUTCOME, call, "had a response after its answer")
        elif call.state not in _RUNNING:
            self._report(Invariant.LIFECYCLE, call, "had a response before it started")

    def _answer(self, call: _Call, event: Event) -> None:
        if call.answer:
            self._report(Invariant.ONE_OUTCOME, call, "was answered twice")
        elif call.cancel and call.cancel.cause != event.cause:
            problem = f"was cancelled for '{call.cancel.cause}' but answered '{event.cause}'"
            self._report(Invariant.ONE_OUTCOME, call, problem)
        elif not call.cancel and event.cause not in _OWN_CAUSES:
            self._report(Invariant.REACH, call, f"was answered '{event.cause}' but not cancelled")
        elif event.cause is Cause.DONE and call.state not in _RUNNING:
            self._report(Invariant.LIFECYCLE, call, "was done before it started")
        call.answer = event
        self._stop_running(call)

    def _cancel(self, call: _Call, event: Event) -> None:
        if call.answer or call.cancel:
            self._report(Invariant.ONE_OUTCOME, call, "was cancelled when it had an outcome")
            return
        call.cancel = event
        self._just_cancelled.append(call)
        if event.cause is Cause.ERROR:
            return
        if event.cause is Cause.SEQUENCE_ENDED:
            justified = call.first.sequence is not None
        elif call.first.cleanup:  # Its model may give it up, and it may have its own deadline.
            justified = event.cause is not Cause.SIBLING_FAILED
        elif call.is_spared() and event.cause in (Cause.DEADLINE, Cause.SHUTDOWN):
            justified = True
        elif call.parent is not None and call.parent.first.ensemble:
            above = call.parent.cancel and call.parent.cancel.cause
            justified = event.cause == (Cause.SIBLING_FAILED if above is Cause.ERROR else above)
        elif call.parent is not None:  # A model may give up on its own call.
            justified = event.cause is not Cause.SIBLING_FAILED or bool(call.parent.cancel_above())
        else:
            justified = event.parent is not None or event.cause is not Cause.SIBLING_FAILED
        if not justified:
            problem = f"was cancelled for '{event.cause}', which did not come from its parent"
            self._report(Invariant.ISOLATION, call, problem)

    def _check_cancels(self) -> None:
        for call in self._just_cancelled:
            assert call.cancel is not None
            if not call.answer:
                self._report(Invariant.ONE_OUTCOME, call, "was cancelled but not answered at once")
            # An error may be the death of its instance, and then there is nobody to tell.
            running = call.instance is not None and call.state in _ON_INSTANCE
            if running and not call.told and call.cancel.cause is not Cause.ERROR:
                self._report(Invariant.REACH, call, "was cancelled, but its instance was not told")
            for step in call.steps:
                if not (step.answer or step.cancel or step.is_spared()):
                    problem = "went on after its parent was cancelled"
                    self._report(Invariant.REACH, step, problem, call.cancel)
        self._just_cancelled.clear()

    def _enforce(self, call: _Call, event: Event) -> None:
        if not call.answer:
            self._report(Invariant.ENFORCEMENT, call, f"was {event.event} with no cancel")
        elif call.instance and (running := self._running.get(call.instance)):
            other = next(iter(running))
            problem = f"was {event.event} while its instance ran request {other.first.request}"
            self._report(Invariant.ENFORCEMENT, call, problem, other.history[-1])

    def _release(self, call: _Call) -> None:
        if not call.answer and call.first.event is Kind.ADMITTED:
            self._report(Invariant.ONE_OUTCOME, call, "was released with no answer")
        if call.steps:
            step = next(iter(call.steps))
            problem = f"was released before its step, request {step.first.request}"
            self._report(Invariant.OWNERSHIP, call, problem, step.history[-1])
        if call.parent is not None:
            call.parent.steps.pop(call, None)
        self._stop_running(call)
        self._released[call.first.request] = self._live.pop(call.first.request)
        if len(self._released) > _REMEMBERED:
            self._released.popitem(last=False)

    def _stop_running(self, call: _Call) -> None:
        if call.instance and (running := self._running.get(call.instance)):
            running.pop(call, None)
            if not running:
                del self._running[call.instance]

    def _report_time(self, call: _Call, event: Event) -> None:
        problem = f"has the event '{event.event}' at {event.time}, after one at {self._time}"
        self._report(Invariant.LIFECYCLE, call, problem)

    def _report(self, invariant: Invariant, call: _Call, problem: str, *others: Event) -> None:
        if invariant not in call.broken:
            call.broken += (invariant,)
            foreign = (other for other in others if other.request != call.first.request)
            events = (*foreign, *call.history)
            self._found.append(Violation(invariant, call.first.request, problem, events))

    def _take_found(self) -> list[Violation]:
        found, self._found = self._found, []
        return found
