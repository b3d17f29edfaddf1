"""Faults to plant in the scheduler. Each patches it from outside, for the length of a block."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

from tercet.scheduler import call as call_module
from tercet.scheduler import stalls
from tercet.scheduler.call import Call
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.scheduler.engine import Engine
from tercet.scheduler.ensemble import Ensemble
from tercet.scheduler.events import Kind
from tercet.scheduler.instance_state import InstanceState
from tercet.scheduler.limits import ByteBudget
from tercet.scheduler.messages import Response
from tercet.scheduler.sequence_batcher import SequenceBatcher
from tercet.scheduler.state import State
from tercet.scheduler.statistics import Cause
from tercet.server.lab.trace.invariants import Invariant

FAULTS = {}


class Fault(NamedTuple):
    owner: object
    attribute: str
    replacement: object  # It gets the original, and then the original's arguments.
    breaks: Invariant
    theme: str  # Of the scripts in which it is hunted.

    @contextmanager
    def planted(self):
        original = getattr(self.owner, self.attribute)

        def faulty(*arguments, **keywords):
            return self.replacement(original, *arguments, **keywords)

        with patch.object(self.owner, self.attribute, faulty):
            yield


def fault(owner, attribute, breaks, theme="streams"):
    def register(replacement):
        FAULTS[replacement.__name__.replace("_", "-")] = Fault(
            owner, attribute, replacement, breaks, theme
        )

    return register


@fault(Ensemble, "_release", Invariant.HONEST_CAPACITY)
def leaked_token(release, ensemble, call):
    """A cancelled request keeps its token from the ensemble's gate."""
    release(ensemble, call)
    if call.cancelled_at is not None:
        ensemble._gate.try_take()


@fault(ByteBudget, "give_back", Invariant.HONEST_CAPACITY)
def leaked_bytes(give_back, budget, size):
    """Bytes are given back only by the last request to leave."""
    if budget.held == size:
        give_back(budget, size)


@fault(DynamicBatcher, "_release_later", Invariant.HONEST_CAPACITY)
async def early_release(release_later, batcher, call):
    """A cancelled request is released while its model still runs."""
    if call.cancelled_at is not None and call.state is State.STARTED and not call.children:
        batcher._release(call)
    else:
        await release_later(batcher, call)


@fault(DynamicBatcher, "_cancel_if_futile", Invariant.NO_LATE_START)
def late_start(drop, batcher, call, now):
    """A request is submitted in the instant of its deadline, before its own task has woken."""
    if call.deadline > now:
        drop(batcher, call, now)


@fault(Call, "respond", Invariant.ONE_OUTCOME)
def two_answers(respond, call, response):
    """The model's answer is passed on after a cancel has answered."""
    if call.cause is not None and response.final:
        call.cause = None
    respond(call, response)


@fault(DynamicBatcher, "withdraw", Invariant.REACH)
def untold_instance(withdraw, batcher, call):
    """The log says that the instance was told, and it was not."""
    if call.instance is not None and call not in batcher._in_order:
        call.record(Kind.TOLD)
    else:
        withdraw(batcher, call)


@fault(Call, "cancel", Invariant.REACH)
def cancel_stops_at_nesting(cancel, call, cause, detail=""):
    """A cancel reaches an ensemble's steps, but not the steps of those."""
    if call.parent is None or call.parent.parent is None:
        cancel(call, cause, detail)


@fault(DynamicBatcher, "withdraw", Invariant.ISOLATION)
def cancel_takes_the_batch(withdraw, batcher, call):
    """A cancel stops the other members of the request's batch too."""
    withdraw(batcher, call)
    if instance := call.instance:
        for other in list(instance.job_ids):
            other.root.cancel(Cause.CLIENT_LEFT)


@fault(InstanceState, "enforce", Invariant.ENFORCEMENT)
def never_killed(enforce, instance, call, grace):
    """Work that ignores the interrupt is left to run."""
    if instance._interrupted_at is None:
        enforce(instance, call, grace)


@fault(Call, "respond", Invariant.BOUNDED_MEMORY)
def credit_without_a_read(respond, call, response):
    """A stream's window opens again when a response arrives, not when it is read."""
    respond(call, response)
    if call.cause is None:
        call.grant(1, response.size)


@fault(Ensemble, "_release_later", Invariant.OWNERSHIP)
async def orphaned_step(release_later, ensemble, call):
    """A request is released while one of its steps is still stopping."""
    ensemble._release(call)


@fault(stalls, "_break_cycle", Invariant.PROGRESS)
def deadlock_between_requests(break_cycle, roots):
    """A cycle of streams is broken only if it lies within one request."""
    if len(roots) == 1:
        break_cycle(roots)


@fault(DynamicBatcher, "work_stopped", Invariant.ISOLATION)
def crash_looks_like_success(release, batcher, call, **how):
    """A stream whose instance dies is ended as if it were whole."""
    if batcher.spec.decoupled:
        call.respond(Response())
    release(batcher, call, **how)


@fault(call_module, "leave_children", Invariant.REACH, "calls")
def cancel_stops_at_a_model(leave_children, call, cause):
    """A cancel reaches an ensemble's steps, but not the calls that a model has made."""
    if call.model.spec.steps or cause is Cause.SHUTDOWN:
        leave_children(call, cause)


@fault(call_module, "leave_children", Invariant.ISOLATION, "calls")
def no_adoption(leave_children, call, cause):
    """A call that was made for a whole batch is cancelled with one of its requests."""
    for child in call.children:
        child.owners = ()
    leave_children(call, cause)


@fault(DynamicBatcher, "slot_holders", Invariant.PROGRESS, "calls")
def unseen_cycle(slot_holders, batcher):
    """A call waits for the instance that its own caller holds."""
    return []


@fault(SequenceBatcher, "_find_or_start", Invariant.ISOLATION, "sequences")
def forgotten_state(join, batcher, call):
    """A sequence that has ended early goes on, with empty state."""
    parameters = call.request.parameters
    if parameters["sequence_id"] in batcher._ended:
        call.request.parameters = parameters | {"sequence_start": True}
    try:
        return join(batcher, call)
    finally:
        call.request.parameters = parameters


@fault(Engine, "_callers_of", Invariant.OWNERSHIP, "everything")
def closed_too_soon(callers_of, engine, model):
    """A replaced model is closed while requests still need it."""
    model.closed.set()
    return callers_of(engine, model)


@fault(InstanceState, "check_drained", Invariant.ISOLATION, "everything")
def hasty_drain(check_drained, instance):
    """A worker that is leaving is let go before it has finished."""
    if instance.draining:
        instance._drained.set()


@fault(InstanceState, "may_have_started", Invariant.ONE_OUTCOME, "everything")
def resent_after_partition(may_have_started, instance, call):
    """Work whose start may have gone unreported is sent to another instance."""
    return call.started_at is not None


@fault(call_module, "leave_children", Invariant.ISOLATION, "calls")
def cancelled_cleanup(leave_children, call, cause):
    """A cancel reaches the call with which a model gives back what it had reserved."""
    for child in call.children:
        child.cleanup = False
    leave_children(call, cause)


@fault(DynamicBatcher, "_recover_work", Invariant.ISOLATION, "everything")
def lost_unstarted(recover_work, batcher, instance):
    """An instance that dies loses work that it is known not to have started."""
    with patch.object(instance, "may_have_started", lambda call: True):
        recover_work(batcher, instance)
