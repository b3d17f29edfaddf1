"""Faults to plant in the scheduler. Each patches it from outside, for the length of a block."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

from tercet.scheduler import stalls
from tercet.scheduler.call import Call
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.scheduler.engine import Engine
from tercet.scheduler.ensemble import Ensemble
from tercet.scheduler.events import Kind
from tercet.scheduler.instance_state import InstanceState
from tercet.scheduler.limits import ByteBudget
from tercet.scheduler.messages import Response
from tercet.scheduler.model import Model
from tercet.scheduler.sequence_batcher import SequenceBatcher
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


@fault(Ensemble, "_stop", Invariant.HONEST_CAPACITY)
async def leaked_token(stop, ensemble, call):
    """A cancelled request keeps its token from the ensemble's gate."""
    await stop(ensemble, call)
    if call.cancelled_at is not None:
        ensemble._gate.try_take()


@fault(ByteBudget, "give_back", Invariant.HONEST_CAPACITY)
def leaked_bytes(give_back, budget, size):
    """Bytes are given back only by the last request to leave."""
    if budget.held == size:
        give_back(budget, size)


@fault(DynamicBatcher, "_stop", Invariant.HONEST_CAPACITY)
async def early_release(stop, dispatcher, call):
    """A cancelled request is released while its model still runs."""


@fault(DynamicBatcher, "_drop_if_futile", Invariant.NO_LATE_START)
def late_start(drop, dispatcher, call, now):
    """A request is submitted in the instant of its deadline, before its own task has woken."""
    if call.deadline > now:
        drop(dispatcher, call, now)


@fault(Call, "respond", Invariant.ONE_OUTCOME)
def two_answers(respond, call, response):
    """The model's answer is passed on after a cancel has answered."""
    if call.cause is not None and response.final:
        call.cause = None
    respond(call, response)


@fault(DynamicBatcher, "withdraw", Invariant.REACH)
def untold_instance(withdraw, dispatcher, call):
    """The log says that the instance was told, and it was not."""
    if call in dispatcher._instance_state_of and call not in dispatcher._turns:
        call.note(Kind.TOLD)
    else:
        withdraw(dispatcher, call)


@fault(Call, "cancel", Invariant.REACH)
def cancel_stops_at_nesting(cancel, call, cause, detail=""):
    """A cancel reaches an ensemble's steps, but not the steps of those."""
    if call.parent is None or call.parent.parent is None:
        cancel(call, cause, detail)


@fault(DynamicBatcher, "withdraw", Invariant.ISOLATION)
def cancel_takes_the_batch(withdraw, dispatcher, call):
    """A cancel stops the other members of the request's batch too."""
    withdraw(dispatcher, call)
    if instance_state := dispatcher._instance_state_of.get(call):
        for other in list(instance_state.job_ids):
            other.root.cancel(Cause.CLIENT_LEFT)


@fault(InstanceState, "enforce", Invariant.ENFORCEMENT)
def never_killed(enforce, instance_state, call, grace):
    """Work that ignores the interrupt is left to run."""
    if instance_state._interrupted_at is None:
        enforce(instance_state, call, grace)


@fault(Call, "respond", Invariant.BOUNDED_MEMORY)
def credit_without_a_read(respond, call, response):
    """A stream's window opens again when a response arrives, not when it is read."""
    respond(call, response)
    if call.cause is None:
        call._grant(1, response.size)


@fault(Model, "launch", Invariant.OWNERSHIP)
def orphaned_step(launch, model, call, nursery, on_release):
    """A step's task is started in the engine's nursery, not in its request's."""
    if call.parent is None:
        model.runtime.nursery = nursery
    launch(model, call, model.runtime.nursery, on_release)


@fault(stalls, "_break_cycle", Invariant.PROGRESS)
def deadlock_between_requests(break_cycle, roots):
    """A cycle of streams is broken only if it lies within one request."""
    if len(roots) == 1:
        break_cycle(roots)


@fault(DynamicBatcher, "release", Invariant.ISOLATION)
def crash_looks_like_success(release, dispatcher, call, **how):
    """A stream whose instance dies is ended as if it were whole."""
    if dispatcher.spec.decoupled:
        call.respond(Response())
    release(dispatcher, call, **how)


@fault(Call, "leave_children", Invariant.REACH, "calls")
def cancel_stops_at_a_model(leave_children, call, cause):
    """A cancel reaches an ensemble's steps, but not the calls that a model has made."""
    if call.brood is None or cause is Cause.SHUTDOWN:
        leave_children(call, cause)


@fault(Call, "leave_children", Invariant.ISOLATION, "calls")
def no_adoption(leave_children, call, cause):
    """A call that was made for a whole batch is cancelled with one of its requests."""
    for child in call.children:
        child.owners = ()
    leave_children(call, cause)


@fault(DynamicBatcher, "slot_holders", Invariant.PROGRESS, "calls")
def unseen_cycle(slot_holders, dispatcher):
    """A call waits for the instance that its own caller holds."""
    return []


@fault(SequenceBatcher, "_join", Invariant.ISOLATION, "sequences")
def forgotten_state(join, sequencer, call):
    """A sequence that has ended early goes on, with empty state."""
    parameters = call.request.parameters
    if parameters["sequence_id"] in sequencer._ended:
        call.request.parameters = parameters | {"sequence_start": True}
    try:
        return join(sequencer, call)
    finally:
        call.request.parameters = parameters


@fault(Engine, "_callers_of", Invariant.OWNERSHIP, "everything")
def closed_too_soon(callers_of, engine, model):
    """A replaced model is closed while requests still need it."""
    model.closed.set()
    return callers_of(engine, model)


@fault(InstanceState, "check_drained", Invariant.ISOLATION, "everything")
def hasty_drain(check_drained, instance_state):
    """A worker that is leaving is let go before it has finished."""
    if instance_state.draining:
        instance_state._drained.set()


@fault(InstanceState, "may_have_started", Invariant.ONE_OUTCOME, "everything")
def resent_after_partition(may_have_started, instance_state, call):
    """Work whose start may have gone unreported is sent to another instance."""
    return call.started_at is not None


@fault(Call, "leave_children", Invariant.ISOLATION, "calls")
def cancelled_cleanup(leave_children, call, cause):
    """A cancel reaches the call with which a model gives back what it had reserved."""
    for child in call.children:
        child.cleanup = False
    leave_children(call, cause)


@fault(DynamicBatcher, "_vacate", Invariant.ISOLATION, "everything")
def lost_unstarted(vacate, dispatcher, instance_state):
    """An instance that dies loses work that it is known not to have started."""
    for call in instance_state.job_ids:
        call.started_at = call.started_at or 0
    vacate(dispatcher, instance_state)
