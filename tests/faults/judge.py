"""Every invariant of docs/cancellation.md, for a `Stage`.

The event log is the scheduler's own account. So beside the log's checker this looks at what the
instances were really sent, what the callers really got, and the tokens that are really held.
"""

from collections import Counter

from tercet.scheduler.call import WINDOW
from tercet.scheduler.events import Kind
from tercet.scheduler.seat import MIN_UNWIND
from tercet.scheduler.statistics import Cause
from tercet.server.tools.trace.invariants import Checker, Invariant
from tercet.server.tools.trace.report import describe
from tests.support.sim import text_of


class Judge:
    def __init__(self, setting, callers):
        self.world = None  # Once it is open.
        self.problems = []
        self.events = []
        self.live = {}  # Each live request's admission.
        self._repository = setting.repository
        self._callers = callers
        self._checker = Checker()

    def record(self, event):
        self.events.append(event)
        self.problems += map(describe, self._checker.feed(event))
        if event.event is Kind.ADMITTED:
            self.live[event.request] = event
            if event.parent in self.live:
                self._check_limit(self.live[event.parent].model, event.model)
        elif event.event is Kind.RESPONSE:
            self._check_window(event)
        elif event.event is Kind.RELEASED:
            self.live.pop(event.request, None)

    def live_roots(self, model):
        return sum(e.parent is None and e.model == model for e in self.live.values())

    def check_admission(self, name, *, admitted, due):
        self._expect(admitted or not due, Invariant.HONEST_CAPACITY, f"{name} was refused")
        self._expect(due or not admitted, Invariant.BOUNDED_MEMORY, f"{name} was admitted")

    def check_state(self):
        for name in (*self._repository.models, *self._repository.ensembles):
            if self.world.engine.versions(name):
                self._check_model(name, self.world.engine.model(name))
        self._check_instances()
        for caller in self._callers:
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
        for caller in self._callers:
            self._check_outcome(caller)
        self._check_starts()
        self._check_enforcement()

    def _check_limit(self, ensemble, model):
        steps, limit = self._repository.ensembles[ensemble]
        parents = {number for number, event in self.live.items() if event.model == ensemble}
        held = sum(e.model == model and e.parent in parents for e in self.live.values())
        most = limit * sum(step[0] == model for step in steps)
        problem = f"'{ensemble}' has {held} requests at '{model}', over its limit"
        self._expect(not limit or held <= most, Invariant.BOUNDED_MEMORY, problem)

    def _check_model(self, name, model):
        roots = [e for e in self.live.values() if e.parent is None and e.model == name]
        held, owed = (
            (model.tokens.held, model.budget.held),
            (len(roots), sum(e.bytes for e in roots)),
        )
        problem = f"'{name}' holds (tokens, bytes) = {held}, and its live requests have {owed}"
        self._expect(held == owed, Invariant.HONEST_CAPACITY, problem)

    def _check_window(self, event):
        [call] = [c for c in self.world.engine.model(event.model).live if c.number == event.request]
        limit = call.parent and self._repository.ensembles[call.parent.model.spec.name][1]
        window = max(1, limit // 2) if limit else WINDOW
        unread = len(call._responses)
        problem = f"'{event.model}' sends with {unread} responses unread, in a window of {window}"
        self._expect(unread <= window or call.spilled, Invariant.BOUNDED_MEMORY, problem)

    def _check_instances(self):
        live = Counter((event.model, event.id) for event in self.live.values())
        cancelled = {c.call.request.id for c in self._callers if c.call.cancelled_at is not None}
        for (model, _), instance in self.world.instances.items():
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
        self._expect(call.cause in fair, Invariant.ISOLATION, f"{name} ended as '{call.cause}'")
        answers = [e for e in self.events if e.request == call.number and e.event is Kind.ANSWERED]
        in_time = all(answer.time <= call.deadline for answer in answers)
        self._expect(in_time, Invariant.PROGRESS, f"{name} was answered after its deadline")
        if caller.left:
            return
        finals = [response for response in (*responses, *call._responses) if response.final]
        agrees = [response.error is None for response in finals] == [call.cause is Cause.DONE]
        self._expect(agrees, Invariant.ONE_OUTCOME, f"{name} is '{call.cause}', and got {finals}")
        whole = sum(bool(response.outputs) for response in responses) == len(caller.owed)
        self._expect(whole or call.cause is not Cause.DONE, Invariant.ISOLATION, f"{name} is short")

    def _check_starts(self):
        deadlines = {caller.call.request.id: caller.call.deadline for caller in self._callers}
        left = set()
        for time, kind, model, name in self.world.log:
            if kind == "left":
                left.add(name)
            elif kind in ("submit", "start"):
                late = name in left or (kind == "submit" and time >= deadlines[name])
                self._expect(not late, Invariant.NO_LATE_START, f"{name}: late {kind} at '{model}'")

    def _check_enforcement(self):
        """Without batching, work that has started has its instance to itself."""
        started, cancelled = set(), {}
        for event in self.events:
            fields = self._repository.models.get(event.model, {})
            if "cancel_grace" not in fields or "batching" in fields:
                continue
            if event.event is Kind.STARTED:
                started.add(event.request)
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
