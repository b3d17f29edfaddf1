"""Requests whose callers have left, while a cancel policy lets their work go on.

Such a request keeps its token and its bytes until its release, so the limits still bound memory.
Its responses are dropped as they come. Its deadline still cancels it, and so does the retirement of
its model, which would otherwise wait for work that no caller can end.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import trio

from tercet.scheduler.events import Kind
from tercet.scheduler.policies import AskAgain, Moment, view_of
from tercet.scheduler.statistics import Cause

if TYPE_CHECKING:
    from tercet.scheduler.call import Call

_SOONEST = 0.001  # A policy that names the present, as rounding can make it do, must not spin.


def desert(call: Call) -> None:
    """The call's caller has left, and the engine has a cancel policy."""
    if call.cause is None and call.left_at is None:
        call.left_at = call.runtime.now()
        ask_policy(call, Moment.LEFT)
        if call.cause is None:
            call.record(Kind.DESERTED)
            call.discard_responses()


def ask_policy(call: Call, moment: Moment) -> None:
    """If the caller has left, cancel its request now, unless the policy says no."""
    if call.left_at is None or call.cancelled_at is not None:
        return
    runtime = call.runtime
    answer: bool | AskAgain = True
    now = runtime.now()
    if runtime.cancel_policy is not None and call.model.retired_at is None:
        answer = runtime.cancel_policy.stops(moment, view_of(call), now - runtime.opened_at)
    if isinstance(answer, AskAgain):
        if call.ask_at is None:
            runtime.nursery.start_soon(_ask_when_due, call, name=call.model.spec.name)
        call.ask_at = max(answer.at + runtime.opened_at, now + _SOONEST)
        call.notify()
    elif answer:
        call.cancel(Cause.CLIENT_LEFT)


def cancel_deserted(calls: Iterable[Call]) -> None:
    """Cancel the requests of these calls whose callers have left, whatever the policy says."""
    for root in [call.root for call in calls if call.root.left_at is not None]:
        root.cancel(Cause.CLIENT_LEFT)


async def _ask_when_due(call: Call) -> None:
    while call.cause is None and call.ask_at is not None:
        if call.runtime.now() >= call.ask_at:
            call.ask_at = math.inf
            ask_policy(call, Moment.TIMER)
        else:
            with trio.move_on_at(call.ask_at):
                await call.wait_for_change()
