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

_InstanceKey = tuple[
    str, int | None, int | None
]  # This is a model, its version and an instance's index.


class _Request:
    """What is known so far about one request."""

    state = Kind.ADMITTED
    instance: _InstanceKey | None = None
    cancel: Event | None = None
    answer: Event | None = None
    told = False
    broken: tuple[Invariant, ...] = ()

    def __init__(self, first: Event, parent: "_Request | None") -> None:
        self.first = first
        self.parent_number = first.parent
        self.parent = parent
        self.history = [first]
        self.steps: dict[_Request, None] = {}

    def remember(self, event: Event) -> None:
        history = self.history
        if len(history) == _HISTORY or event.event is history[-1].event is Kind.RESPONSE:
            history.pop()
        history.append(event)

    def cancel_above(self) -> Event | None:
        """Return its cancel, or that of the nearest ancestor whose cancel must reach it."""
        request = self
        while request.cancel is None and request.parent is not None and not request.is_spared():
            request = request.parent
        return request.cancel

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
        self._live: dict[int, _Request] = {}
        self._released: OrderedDict[int, _Request] = OrderedDict()
        # For each instance, this has the running requests that someone still waits for.
        self._running: defaultdict[_InstanceKey, dict[_Request, None]] = defaultdict(dict)
        self._just_cancelled: list[_Request] = []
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
        for request in self._live.values():
            self._report(Invariant.PROGRESS, request, "was never released")
        return self._take_found()

    def _is_fresh_response(self, event: Event) -> bool:
        request = self._live.get(event.request)
        return (
            event.event is Kind.RESPONSE and request is not None and request.state is Kind.STARTED
        )

    def _apply(self, event: Event) -> None:
        kind = event.event
        request = self._live.get(event.request)
        if request is None:
            self._follow_unknown(event)
            return
        request.remember(event)
        first = request.first
        if event.time < self._time:
            self._report_time(request, event)
        if kind is Kind.ADOPTED:
            self._adopt(request, event)
            return
        if event.model != first.model or event.parent != request.parent_number:
            self._report(Invariant.OWNERSHIP, request, "changed its model or its parent")
        if kind is Kind.RELEASED:
            self._release(request)
        elif first.event is not Kind.ADMITTED:
            pass  # That is reported, and all else would follow from it.
        elif kind is Kind.RESPONSE:
            self._respond(request)
        elif kind is Kind.ANSWERED:
            self._answer(request, event)
        elif kind is Kind.CANCELLED:
            self._cancel(request, event)
        elif kind is Kind.TOLD:
            if request.cancel is None or request.told or request.state not in _ON_INSTANCE:
                self._report(Invariant.LIFECYCLE, request, "was told with no cancel to pass on")
            request.told = True
        elif kind in (Kind.INTERRUPTED, Kind.KILLED):
            self._enforce(request, event)
        elif kind is Kind.DESERTED:
            if request.answer or first.parent is not None:
                self._report(Invariant.LIFECYCLE, request, "was deserted with no caller waiting")
        else:
            self._move(request, event)

    def _adopt(self, request: _Request, event: Event) -> None:
        old, new_parent = request.parent, self._live.get(event.parent or 0)
        above = new_parent
        while above is not None and above is not request:
            above = above.parent
        if above is request:  # A damaged log must not make a request its own ancestor.
            new_parent = None
        if old is not None:
            old.steps.pop(request, None)
        request.parent, request.parent_number = new_parent, event.parent
        if new_parent is not None:
            new_parent.steps[request] = None
        if old is not None and new_parent is not None:
            if old.first.ensemble or old.instance != new_parent.instance or new_parent.answer:
                problem = (
                    f"was adopted by request {event.parent}, which is not running beside its parent"
                )
                self._report(Invariant.OWNERSHIP, request, problem, new_parent.first)
        elif new_parent is None and (event.parent or 0) >= self._known_from:
            problem = f"was adopted by request {event.parent}, which is not live outside it"
            self._report(Invariant.OWNERSHIP, request, problem)

    def _follow_unknown(self, event: Event) -> None:
        """Handle an event whose request is not live."""
        kind = event.event
        if (request := self._released.get(event.request)) is not None:
            request.remember(event)
            if kind in (Kind.ADMITTED, Kind.RELEASED):
                invariant = Invariant.LIFECYCLE
            elif kind in (Kind.ANSWERED, Kind.CANCELLED):
                invariant = Invariant.ONE_OUTCOME
            else:
                invariant = Invariant.HONEST_CAPACITY
            self._report(invariant, request, f"has the event '{kind}' after its release")
            return
        parent = None if event.parent is None else self._live.get(event.parent)
        request = self._live[event.request] = _Request(event, parent)
        if kind is not Kind.ADMITTED:
            self._report(
                Invariant.LIFECYCLE, request, f"has the event '{kind}' but is not admitted"
            )
            if kind is Kind.RELEASED:
                self._release(request)
            return
        if event.time < self._time:
            self._report_time(request, event)
        if parent is not None:
            parent.steps[request] = None
            if event.cleanup and parent.first.ensemble:
                self._report(Invariant.OWNERSHIP, request, "is an ensemble's step, not a clean-up")
            elif cancel := None if event.cleanup else parent.cancel_above():
                self._report(
                    Invariant.NO_LATE_START, request, "was admitted after a cancel", cancel
                )
            elif parent.first.event is Kind.ADMITTED and parent.state not in _RUNNING:
                problem = f"is a step of request {event.parent}, which has not started"
                self._report(Invariant.OWNERSHIP, request, problem, parent.first)
        elif event.parent is not None and event.parent >= self._known_from:
            problem = f"is a step of request {event.parent}, which is not live"
            self._report(Invariant.OWNERSHIP, request, problem)

    def _move(self, request: _Request, event: Event) -> None:
        kind, first = event.event, request.first
        allowed = kind in (_NEXT_IN_ENSEMBLE if first.ensemble else _NEXT).get(request.state, ())
        # A host's report of a start may have crossed the cancel on its way.
        crossed = kind is Kind.STARTED and request.state is Kind.SUBMITTED
        if not crossed and kind is not Kind.ADMITTED and (cancel := request.cancel_above()):
            self._report(Invariant.NO_LATE_START, request, f"was {kind} after a cancel", cancel)
        elif not allowed or (request.answer and not request.cancel):
            last = Kind.ANSWERED if allowed else request.state
            self._report(Invariant.LIFECYCLE, request, f"went from '{last}' to '{kind}'")
        if kind is Kind.ADMITTED:
            return
        request.state = kind
        self._stop_running(request)
        if kind is Kind.SUBMITTED:
            request.instance = (first.model, first.version, event.instance)
        elif kind is Kind.STARTED and request.instance is not None and not request.answer:
            self._running[request.instance][request] = None

    def _respond(self, request: _Request) -> None:
        if request.answer:
            self._report(Invariant.ONE_OUTCOME, request, "had a response after its answer")
        elif request.state not in _RUNNING:
            self._report(Invariant.LIFECYCLE, request, "had a response before it started")

    def _answer(self, request: _Request, event: Event) -> None:
        if request.answer:
            self._report(Invariant.ONE_OUTCOME, request, "was answered twice")
        elif request.cancel and request.cancel.cause != event.cause:
            problem = f"was cancelled for '{request.cancel.cause}' but answered '{event.cause}'"
            self._report(Invariant.ONE_OUTCOME, request, problem)
        elif not request.cancel and event.cause not in _OWN_CAUSES:
            self._report(
                Invariant.REACH, request, f"was answered '{event.cause}' but not cancelled"
            )
        elif event.cause is Cause.DONE and request.state not in _RUNNING:
            self._report(Invariant.LIFECYCLE, request, "was done before it started")
        request.answer = event
        self._stop_running(request)

    def _cancel(self, request: _Request, event: Event) -> None:
        if request.answer or request.cancel:
            self._report(Invariant.ONE_OUTCOME, request, "was cancelled when it had an outcome")
            return
        request.cancel = event
        self._just_cancelled.append(request)
        if event.cause is Cause.ERROR:
            return
        if event.cause is Cause.SEQUENCE_ENDED:
            justified = request.first.sequence is not None
        elif request.first.cleanup:  # Its model may give it up, and it may have its own deadline.
            justified = event.cause is not Cause.SIBLING_FAILED
        elif request.is_spared() and event.cause in (Cause.DEADLINE, Cause.SHUTDOWN):
            justified = True
        elif request.parent is not None and request.parent.first.ensemble:
            above = request.parent.cancel and request.parent.cancel.cause
            justified = event.cause == (Cause.SIBLING_FAILED if above is Cause.ERROR else above)
        elif request.parent is not None:  # A model may give up on its own call.
            justified = event.cause is not Cause.SIBLING_FAILED or bool(
                request.parent.cancel_above()
            )
        else:
            justified = event.parent is not None or event.cause is not Cause.SIBLING_FAILED
        if not justified:
            problem = f"was cancelled for '{event.cause}', which did not come from its parent"
            self._report(Invariant.ISOLATION, request, problem)

    def _check_cancels(self) -> None:
        for request in self._just_cancelled:
            assert request.cancel is not None
            if not request.answer:
                self._report(
                    Invariant.ONE_OUTCOME, request, "was cancelled but not answered at once"
                )
            # An error may be the death of its instance, and then there is nobody to tell.
            running = request.instance is not None and request.state in _ON_INSTANCE
            if running and not request.told and request.cancel.cause is not Cause.ERROR:
                self._report(
                    Invariant.REACH, request, "was cancelled, but its instance was not told"
                )
            for step in request.steps:
                if not (step.answer or step.cancel or step.is_spared()):
                    problem = "went on after its parent was cancelled"
                    self._report(Invariant.REACH, step, problem, request.cancel)
        self._just_cancelled.clear()

    def _enforce(self, request: _Request, event: Event) -> None:
        if not request.answer:
            self._report(Invariant.ENFORCEMENT, request, f"was {event.event} with no cancel")
        elif request.instance and (running := self._running.get(request.instance)):
            other = next(iter(running))
            problem = f"was {event.event} while its instance ran request {other.first.request}"
            self._report(Invariant.ENFORCEMENT, request, problem, other.history[-1])

    def _release(self, request: _Request) -> None:
        if not request.answer and request.first.event is Kind.ADMITTED:
            self._report(Invariant.ONE_OUTCOME, request, "was released with no answer")
        if request.steps:
            step = next(iter(request.steps))
            problem = f"was released before its step, request {step.first.request}"
            self._report(Invariant.OWNERSHIP, request, problem, step.history[-1])
        if request.parent is not None:
            request.parent.steps.pop(request, None)
        self._stop_running(request)
        self._released[request.first.request] = self._live.pop(request.first.request)
        if len(self._released) > _REMEMBERED:
            self._released.popitem(last=False)

    def _stop_running(self, request: _Request) -> None:
        if request.instance and (running := self._running.get(request.instance)):
            running.pop(request, None)
            if not running:
                del self._running[request.instance]

    def _report_time(self, request: _Request, event: Event) -> None:
        problem = f"has the event '{event.event}' at {event.time}, after one at {self._time}"
        self._report(Invariant.LIFECYCLE, request, problem)

    def _report(
        self, invariant: Invariant, request: _Request, problem: str, *others: Event
    ) -> None:
        if invariant not in request.broken:
            request.broken += (invariant,)
            foreign = (other for other in others if other.request != request.first.request)
            events = (*foreign, *request.history)
            self._found.append(Violation(invariant, request.first.request, problem, events))

    def _take_found(self) -> list[Violation]:
        found, self._found = self._found, []
        return found
