"""Fail a child call at once if it could only ever wait for its own caller."""

from __future__ import annotations

from collections.abc import Container
from typing import TYPE_CHECKING

from tercet.scheduler.call import Call
from tercet.scheduler.errors import Code

if TYPE_CHECKING:
    from tercet.scheduler.model import Model


def fail_if_deadlocked(call: Call) -> None:
    """Fail a call that has begun to wait, if everything that it waits for waits in turn for it."""
    # Each slot of each model, with the models that the slot's child calls are waiting for.
    slots: dict[Model, list[list[Model]]] = {}
    wanted = call.model.waits_for(call)
    unseen = list(wanted)
    while unseen:
        if (model := unseen.pop()) not in slots:
            slots[model] = [_awaited_models(children) for children in model.slot_holders()]
            unseen += [other for waits in slots[model] for other in waits]
    stuck = {model for model in slots if slots[model]}
    while free := {m for m in stuck if any(stuck.isdisjoint(waits) for waits in slots[m])}:
        stuck -= free
    if (first := next((model for model in wanted if model in stuck), None)) is None:
        return
    path = [first]
    while path[-1] not in path[:-1]:
        path.append(next(model for model in slots[path[-1]][0] if model in stuck))
    problem = (
        f"Every instance of '{first.spec.name}' is busy with a request that waits for such a call. "
        "Give it more instances, or break the cycle"
    )
    if first.spec.rate_limits and first.runtime.rate_limiter is not None:
        path = _path_from_ancestor(call, call.root.model) or path
        problem = (
            f"Requests that wait for such a call hold every instance of '{first.spec.name}', or "
            "the resources that it needs. Raise --rate-limit-resource, or break the cycle"
        )
    _fail(call, _path_from_ancestor(call, first) or path, problem)


def fail_if_behind_ancestor(call: Call, ahead: Container[Call]) -> None:
    """Fail a call of a sequence, if it can run only after a request that it is a part of."""
    up = call.parent
    while up is not None and (up not in ahead or up.cause is not None):
        up = up.parent
    if up is not None:
        problem = (
            "The call's sequence cannot go on until the request that made the call has finished"
        )
        _fail(call, _path_from_ancestor(call, call.model), problem)


def _fail(call: Call, path: list[Model], problem: str) -> None:
    cycle = " -> ".join(f"'{model.spec.name}'" for model in path)
    call.fail(f"models wait for each other: {cycle}. {problem}", Code.INTERNAL)


def _awaited_models(children: list[Call]) -> list[Model]:
    calls = (call for child in children for call in child.tree() if call.cause is None)
    return list(dict.fromkeys(model for call in calls for model in call.model.waits_for(call)))


def _path_from_ancestor(call: Call, model: Model) -> list[Model]:
    """The models from the call's nearest ancestor in `model` down to the call, if it has one."""
    path, up = [call.model] if call.model is model else [model, call.model], call.parent
    while up is not None:
        path.append(up.model)
        if up.model is model:
            return path[::-1]
        up = up.parent
    return []
