"""Calls that a running model makes: the nursery that holds them, and waits that could never end.

A child is made for every request of the batch that its model is running, and is cancelled when the
last of them has gone. So its task is shielded from the one request whose nursery it is in, and
cancels reach it through `Call.leave_children` alone.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Container, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.errors import Code

if TYPE_CHECKING:
    from tercet.scheduler.model import Model

MAX_DEPTH = 64

_Task = Callable[[], Coroutine[Any, Any, None]]


class Brood:
    """A request's nursery. Few requests need one, so its task opens it at the first child."""

    def __init__(self) -> None:
        self._nursery: trio.Nursery | None = None
        self._early: list[tuple[_Task, object]] = []

    def start_soon(
        self, task: Callable[..., Coroutine[Any, Any, None]], /, *args: Any, name: object
    ) -> None:
        if self._nursery is None:
            self._early.append((partial(task, *args), name))
        else:
            self._nursery.start_soon(_shielded, partial(task, *args), name=name)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        async with trio.open_nursery() as self._nursery:
            for task, name in self._early:
                self._nursery.start_soon(_shielded, task, name=name)
            self._early.clear()
            yield


async def _shielded(task: _Task) -> None:
    with trio.CancelScope(shield=True):
        await task()


def refuse_cycle(call: Call) -> None:
    """Fail a call that has begun to wait, if all that it waits for waits in turn for it."""
    # For each model: for each of its slots, the models that the holder's children wait for.
    slots: dict[Model, list[list[Model]]] = {}
    wanted = call.model.waits_for(call)
    unseen = list(wanted)
    while unseen:
        if (model := unseen.pop()) not in slots:
            slots[model] = [_waits(children) for children in model.slot_holders()]
            unseen += [other for waits in slots[model] for other in waits]
    stuck = {model for model in slots if slots[model]}
    while free := {m for m in stuck if any(stuck.isdisjoint(waits) for waits in slots[m])}:
        stuck -= free
    if (first := next((model for model in wanted if model in stuck), None)) is None:
        return
    path = [first]
    while path[-1] not in path[:-1]:
        path.append(next(model for model in slots[path[-1]][0] if model in stuck))
    cycle = " -> ".join(f"'{name}'" for name in _ancestry(call, first) or _names(path))
    problem = (
        f"Every instance of '{first.spec.name}' is busy with a request that waits for such a call. "
        "Give it more instances, or break the cycle"
    )
    if first.spec.rate_limits and first.runtime.rate_limiter is not None:
        problem += ". If they wait for a resource of the rate limiter, raise --rate-limit-resource"
    call.fail(f"models wait for each other: {cycle}. {problem}", Code.INTERNAL)


def refuse_own_turn(call: Call, ahead: Container[Call]) -> None:
    """Fail a call of a sequence, if it can run only after a request that it is a part of."""
    up = call.parent
    while up is not None and (up not in ahead or up.cause is not None):
        up = up.parent
    if up is not None:
        cycle = " -> ".join(f"'{name}'" for name in _ancestry(call, call.model))
        call.fail(
            f"models wait for each other: {cycle}. The call's sequence cannot go on until the "
            "request that made the call has finished",
            Code.INTERNAL,
        )


def _waits(children: list[Call]) -> list[Model]:
    calls = (call for child in children for call in child.tree() if call.cause is None)
    return list(dict.fromkeys(model for call in calls for model in call.model.waits_for(call)))


def _ancestry(call: Call, model: Model) -> list[str]:
    """The way from the nearest ancestor in this model down to the call, if there is one."""
    path, up = [call.model] if call.model is model else [model, call.model], call.parent
    while up is not None:
        path.append(up.model)
        if up.model is model:
            return _names(path[::-1])
        up = up.parent
    return []


def _names(models: list[Model]) -> list[str]:
    return [model.spec.name for model in models]
