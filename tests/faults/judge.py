"""What the state machine checks beyond the explorer's judge, such as what callers really got."""

import math
import re
from itertools import pairwise

from tercet.scheduler.events import Kind
from tercet.scheduler.instance_state import MIN_UNWIND
from tercet.scheduler.statistics import Cause
from tercet.server.lab.explore.judge import Judge
from tercet.server.lab.trace.invariants import Invariant
from tests.faults.repositories import IDLE
from tests.support.sim import text_of


class ScriptJudge(Judge):
    def __init__(self, setting, callers):
        super().__init__()
        self._repository = setting.repository
        self._callers = callers

    def record(self, event):
        super().record(event)
        if event.event is Kind.SUBMITTED:
            self._check_resource()

    def may_be_exempt(self, call):
        return call.depth or ("sequence_id" in call.request.parameters and self._before(call))

    def check_admission(self, name, *, admitted, due):
        self.expect(admitted or not due, Invariant.HONEST_CAPACITY, f"{name} was refused")
        self.expect(due or not admitted, Invariant.BOUNDED_MEMORY, f"{name} was admitted")

    def check_state(self):
        super().check_state()
        for name in self.world.closed_with_work:
            self.expect(False, Invariant.OWNERSHIP, f"the old '{name}' was closed with work")
        for caller in self._callers:
            if caller.owed is None:
                continue
            call = caller.call
            found = [text_of(response) for response in caller.responses if response.outputs]
            problem = f"{call.request.id} got {found}, not {caller.owed}"
            self.expect(found == caller.owed[: len(found)], Invariant.ISOLATION, problem)

    def check_end(self):
        super().check_end()
        for caller in self._callers:
            if caller.owed is None:
                self._check_sequence(caller)
            self._check_outcome(caller)
        self._check_starts()
        for error in self.world.cleanups:
            problem = f"a clean-up call failed: {error}"
            self.expect("Request was cancelled" not in (error or ""), Invariant.ISOLATION, problem)
        self._check_enforcement()

    def _check_resource(self):
        models = [model for model in self.world.models if model.spec.rate_limits]
        running = [b for m in models for each in m._instances if each.limiter for b in each.batches]
        problem = f"{len(running)} batches hold the one resource"
        self.expect(len(running) <= 1, Invariant.HONEST_CAPACITY, problem)

    def _before(self, call):
        """The earlier callers with this one's sequence id."""
        sequence = call.request.parameters["sequence_id"]
        earlier = [caller for caller in self._callers if caller.call.number < call.number]
        return [caller for caller in earlier if caller.parameters.get("sequence_id") == sequence]

    def _check_outcome(self, caller):
        call, responses = caller.call, caller.responses
        name = call.request.id
        fair = caller.fair_causes | ({Cause.ERROR} if self.world.seen("crash") else set())
        errors = [r.error for r in (*responses, *call.responses.unread) if r.error is not None]
        is_fair = call.cause in fair or (call.cause is Cause.ERROR and self._excuses(errors))
        self.expect(is_fair, Invariant.ISOLATION, f"{name} ended as '{call.cause}' {errors}")
        in_time = call.cause is None or self._end(call) <= call.deadline
        self.expect(in_time, Invariant.PROGRESS, f"{name} was answered after its deadline")
        if caller.left:
            return
        finals = [response for response in (*responses, *call.responses.unread) if response.final]
        agrees = [response.error is None for response in finals] == [call.cause is Cause.DONE]
        self.expect(agrees, Invariant.ONE_OUTCOME, f"{name} is '{call.cause}', and got {finals}")
        owed = 1 if caller.owed is None else len(caller.owed)
        whole = sum(bool(response.outputs) for response in responses) == owed
        self.expect(whole or call.cause is not Cause.DONE, Invariant.ISOLATION, f"{name} is short")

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
            self.expect(is_whole, Invariant.ISOLATION, problem)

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
                self.expect(not late, Invariant.NO_LATE_START, f"{name}: late {kind} at '{model}'")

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
                self.expect(took <= most, Invariant.ENFORCEMENT, problem)


def _starts(caller):
    return caller.parameters["sequence_start"]


def _since_start(callers):
    return callers[max((i for i, caller in enumerate(callers) if _starts(caller)), default=0) :]


def _may_be_unseen(caller):
    """An ensemble's request can fail before it gets to the sequence's model."""
    return bool(caller.call.model.spec.steps) and caller.call.cause is Cause.ERROR
