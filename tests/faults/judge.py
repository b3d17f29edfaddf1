"""Every invariant of docs/explanation/cancellation.md, for a `Stage`.

The event log is the scheduler's own account. So beside the log's checker this looks at what the
instances were really sent, what the callers really got, and the tokens that are really held.
"""

import math
import re
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

from tercet.scheduler.events import Kind
from tercet.scheduler.instance_state import MIN_UNWIND
from tercet.scheduler.statistics import Cause
from tercet.scheduler.window import WINDOW
from tercet.server.lab.trace.invariants import Checker, Invariant
from tercet.server.lab.trace.report import describe
from tests.faults.repositories import IDLE
from tests.support.sim import text_of

_NO_INSTANCE = SimpleNamespace(cut_off=False)


def own_requests(model):
    """The calls that hold one of the model's own tokens: all but the steps of ensembles."""
    return [call for call in model.live if not (call.parent and call.parent.model.spec.steps)]


class Judge:
    def __init__(self, setting, callers):
        self.world = None  # Once it is open.
        self.problems = []
        self.events = []
        self.live = {}  # Each live request's admission.
        self._repository = setting.repository
        self._callers = callers
        self._checker = Checker()
        self._bytes = {}
        self._instance_of = {}  # Where each request was last submitted.
        self._unstarted = set()  # Requests that an instance has, and has not started.

    def record(self, event):
        self.events.append(event)
        self.problems += map(describe, self._checker.feed(event))
        if event.event is Kind.ADMITTED:
            self.live[event.request] = event
            self._bytes[event.request] = self._call(event).request.footprint
            if event.parent in self.live and self.live[event.parent].ensemble:
                self._check_limit(self._call(event))
        elif event.event is Kind.RESPONSE:
            self._check_window(event)
        elif event.event is Kind.RELEASED:
            self.live.pop(event.request, None)
        elif event.event is Kind.CANCELLED and event.cause is Cause.ERROR:
            self._check_loss(self._call(event))
        elif event.event is Kind.SUBMITTED:
            self._check_submission(self._call(event))
        if event.event in (Kind.QUEUED, Kind.STARTED):
            self._unstarted.discard(event.request)
        elif event.event is Kind.SUBMITTED:
            self._unstarted.add(event.request)

    def check_admission(self, name, *, admitted, due):
        self._expect(admitted or not due, Invariant.HONEST_CAPACITY, f"{name} was refused")
        self._expect(due or not admitted, Invariant.BOUNDED_MEMORY, f"{name} was admitted")

    def check_state(self):
        for model in self.world.models:
            self._check_model(model)
        self._check_instances()
        for caller in self._callers:
            if caller.owed is None:
                continue
            call = caller.call
            found = [text_of(response) for response in caller.responses if response.outputs]
            problem = f"{call.request.id} got {found}, not {caller.owed}"
            self._expect(found == caller.owed[: len(found)], Invariant.ISOLATION, problem)

    def check_end(self):
        self.check_state()
        self.problems += map(describe, self._checker.finish())
        for model in self.world.engine.statistics().models:
            problem = f"'{model.name}' still holds {model.tokens_held} tokens"
            self._expect(not model.tokens_held, Invariant.HONEST_CAPACITY, problem)
        for model in self.world.models:
            is_gone = model.retired_at is None or model.closed.is_set()
            self._expect(is_gone, Invariant.PROGRESS, f"the old '{model.spec.name}' never closed")
        for caller in self._callers:
            if caller.owed is None:
                self._check_sequence(caller)
            self._check_outcome(caller)
        self._check_starts()
        for error in self.world.cleanups:
            problem = f"a clean-up call failed: {error}"
            self._expect("Request was cancelled" not in (error or ""), Invariant.ISOLATION, problem)
        self._check_enforcement()

    def _call(self, event):
        models = [model for model in self.world.models if model.spec.name == event.model]
        [call] = [call for model in models for call in model.live if call.number == event.request]
        return call

    def _check_limit(self, call):
        """A request that may be exempt is held to the limit by itself, and others together."""
        parent, model = call.parent, call.model.spec.name
        ensemble = parent.model.spec.name
        steps, limit = self._repository.ensembles[ensemble]

        def may_be_exempt(call):
            parameters = call.request.parameters
            return call.depth or ("sequence_id" in parameters and self._before(call))

        others = [other for other in parent.model.live if not may_be_exempt(other)]
        parents = [parent] if may_be_exempt(parent) else others
        held = sum(step.model.spec.name == model for p in parents for step in p.children)
        most = limit * sum(step[0] == model for step in steps)
        problem = f"'{ensemble}' has {held} requests at '{model}', over its limit"
        self._expect(not limit or held <= most, Invariant.BOUNDED_MEMORY, problem)

    def _before(self, call):
        """The earlier callers with this one's sequence id."""
        sequence = call.request.parameters["sequence_id"]
        earlier = [caller for caller in self._callers if caller.call.number < call.number]
        return [caller for caller in earlier if caller.parameters.get("sequence_id") == sequence]

    def _check_submission(self, call):
        """An instance that was cut off may have started all that it was sent."""
        if self._instance_of.get(call.number, _NO_INSTANCE).cut_off:
            problem = f"request {call.number} may run twice"
            self._expect(call.model.spec.retry, Invariant.ONE_OUTCOME, problem)
        self._instance_of[call.number] = call.instance
        models = [model for model in self.world.models if model.spec.rate_limits]
        running = [b for m in models for each in m._instances if each.limiter for b in each.batches]
        problem = f"{len(running)} batches hold the one resource"
        self._expect(len(running) <= 1, Invariant.HONEST_CAPACITY, problem)

    def _check_loss(self, call):
        """Only a sequence is tied to its instance before it starts there."""
        is_tied = (
            call.model.spec.sequencing or self._instance_of.get(call.number, _NO_INSTANCE).cut_off
        )
        if call.number in self._unstarted and not is_tied:
            problem = f"request {call.number} was lost with an instance that had not started it"
            self._expect(call.instance is not None, Invariant.ISOLATION, problem)

    def _check_model(self, model):
        name, roots = model.spec.name, [self.live[call.number] for call in own_requests(model)]
        has_work = name in self.world.closed_with_work or (model.closed.is_set() and model.live)
        self._expect(not has_work, Invariant.OWNERSHIP, f"the old '{name}' was closed with work")
        held, owed = (
            (model.tokens.held, model.budget.held),
            (len(roots), sum(self._bytes[e.request] for e in roots)),
        )
        problem = f"'{name}' holds (tokens, bytes) = {held}, and its live requests have {owed}"
        self._expect(held == owed, Invariant.HONEST_CAPACITY, problem)

    def _check_window(self, event):
        call = self._call(event)
        limit = call.parent and call.parent.model.spec.max_inflight
        window = max(1, limit // 2) if limit else WINDOW
        unread = len(call.responses.unread)
        problem = f"'{event.model}' sends with {unread} responses unread, in a window of {window}"
        self._expect(unread <= window or call.responses.spilled, Invariant.BOUNDED_MEMORY, problem)

    def _check_instances(self):
        live = Counter((event.model, event.id) for event in self.live.values())
        cancelled = {c.call.request.id for c in self._callers if c.call.cancelled_at is not None}
        for instance in self.world.serving:
            model = instance.spec.name
            for work in instance.works.values():
                name = work.request.id
                live[model, name] -= 1
                problem = f"'{model}' still has work of {name}, which was released"
                self._expect(live[model, name] >= 0, Invariant.HONEST_CAPACITY, problem)
                problem = f"'{model}' does not know that {name} was cancelled"
                self._expect(work.cancelled or name not in cancelled, Invariant.REACH, problem)

    def _check_outcome(self, caller):
        call, responses = caller.call, caller.responses
        name = call.request.id
        fair = caller.fair_causes | ({Cause.ERROR} if self.world.seen("crash") else set())
        errors = [r.error for r in (*responses, *call.responses.unread) if r.error is not None]
        is_fair = call.cause in fair or (call.cause is Cause.ERROR and self._excuses(errors))
        self._expect(is_fair, Invariant.ISOLATION, f"{name} ended as '{call.cause}' {errors}")
        in_time = call.cause is None or self._end(call) <= call.deadline
        self._expect(in_time, Invariant.PROGRESS, f"{name} was answered after its deadline")
        if caller.left:
            return
        finals = [response for response in (*responses, *call.responses.unread) if response.final]
        agrees = [response.error is None for response in finals] == [call.cause is Cause.DONE]
        self._expect(agrees, Invariant.ONE_OUTCOME, f"{name} is '{call.cause}', and got {finals}")
        owed = 1 if caller.owed is None else len(caller.owed)
        whole = sum(bool(response.outputs) for response in responses) == owed
        self._expect(whole or call.cause is not Cause.DONE, Invariant.ISOLATION, f"{name} is short")

    def _excuses(self, errors):
        """A model's call may meet a full model, or a cycle if the script has one."""
        calls = [
            (key.partition(".")[0], value)
            for caller in self._callers
            for key, value in caller.parameters.items()
            if key.endswith((".calls", ".cleans"))
        ]
        fair = ["(--max-requests)"] * bool(calls)
        fair += ["models wait for each other"] * self._repository.has_cycle(calls)
        return bool(fair) and all(any(words in error for words in fair) for error in errors)

    def _check_sequence(self, caller):
        """An answer holds all of its sequence so far, and a sequence ends only for a reason."""
        call, before = caller.call, self._before(caller.call)
        chain = _since_start([*before, caller])
        is_sound = (
            _starts(chain[0])
            and not any(c.parameters["sequence_end"] for c in chain[:-1])
            and all(self._end(b.call) - a.call.admitted_at < IDLE for a, b in pairwise(chain))
        )
        if not is_sound:
            caller.fair_causes.add(Cause.ERROR)
        if any(earlier.call.cause is not Cause.DONE for earlier in before):
            caller.fair_causes |= {Cause.SEQUENCE_ENDED, Cause.ERROR}  # Even a START behind it.
        for response in [response for response in caller.responses if response.outputs]:
            held = re.findall(r"r\d+", text_of(response))
            seen = [c for c in before if c.call.request.id in held or not _may_be_unseen(c)]
            seen = _since_start([*seen, caller])
            is_whole = (
                held == [c.call.request.id for c in seen]
                and _starts(seen[0])
                and all(c.call.cancelled_at is None for c in seen)
                and not any(c.parameters["sequence_end"] for c in seen[:-1])
            )
            problem = f"{call.request.id} went on with the state {held}"
            self._expect(is_whole, Invariant.ISOLATION, problem)

    def _end(self, call):
        answers = [e for e in self.events if e.request == call.number and e.event is Kind.ANSWERED]
        return answers[0].time if answers else math.inf

    def _check_starts(self):
        deadlines = {caller.call.request.id: caller.call.deadline for caller in self._callers}
        left = set()
        for time, kind, model, name in self.world.log:
            if kind == "left":
                left.add(name)
            elif kind in ("submit", "start") and name in deadlines:  # Not a call for a batch.
                late = name in left or (kind == "submit" and time >= deadlines[name])
                self._expect(not late, Invariant.NO_LATE_START, f"{name}: late {kind} at '{model}'")

    def _check_enforcement(self):
        """Without batching, work that has started has its instance to itself."""
        started, cancelled = set(), {}
        parents = {event.parent for event in self.events}  # They wait for their children too.
        for event in self.events:
            fields = self._repository.models.get(event.model, {})
            if "cancel_grace" not in fields or "batching" in fields or event.request in parents:
                continue
            if event.event is Kind.STARTED:
                started.add(event.request)
            elif event.event is Kind.REQUEUED:
                started.remove(event.request)
            elif event.event is Kind.CANCELLED and event.request in started:
                cancelled[event.request] = event.time
            elif event.event is Kind.RELEASED and event.request in cancelled:
                took = event.time - cancelled[event.request]
                problem = f"request {event.request} ran for {took} s after its cancel"
                most = 2 * fields["cancel_grace"] + MIN_UNWIND
                self._expect(took <= most, Invariant.ENFORCEMENT, problem)

    def _expect(self, holds, invariant, problem):
        if not holds:
            self.problems.append(f"{invariant}: {problem}")


def _starts(caller):
    return caller.parameters["sequence_start"]


def _since_start(callers):
    return callers[max((i for i, caller in enumerate(callers) if _starts(caller)), default=0) :]


def _may_be_unseen(caller):
    """An ensemble's request can fail before it gets to the sequence's model."""
    return bool(caller.call.model.spec.steps) and caller.call.cause is Cause.ERROR
