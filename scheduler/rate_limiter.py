"""Triton's rate limiter: an instance executes a batch only while it holds its resources.

Each resource of each device is a bounded memory channel of tokens. An execution takes all of its
tokens at once or none, so two executions never hold half of what the other needs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from tercet.scheduler.limits import Tokens
from tercet.scheduler.spec import Resource

if TYPE_CHECKING:
    from tercet.scheduler.call import Call
    from tercet.scheduler.instance_state import InstanceState
    from tercet.scheduler.model import Model

_MAX_TOKENS = 1024  # A resource may count megabytes, and each token costs a channel operation.


class ResourceError(Exception):
    """A model asks for resources that it could never get."""


class _Pool:
    """The copies of one resource. A token stands for as many copies as every count allows."""

    def __init__(self, copies: int, counts: Iterable[int]) -> None:
        self._unit = max(math.gcd(copies, *counts), math.ceil(copies / _MAX_TOKENS))
        self._tokens = Tokens(copies // self._unit)

    def has(self, count: int) -> bool:
        return self._tokens.held + self._size(count) <= self._tokens.limit

    def take(self, count: int) -> bool:
        return all(self._tokens.try_take() for _ in range(self._size(count)))

    def give_back(self, count: int) -> None:
        for _ in range(self._size(count)):
            self._tokens.give_back()

    def _size(self, count: int) -> int:
        return min(math.ceil(count / self._unit), self._tokens.limit)


class RateLimiter:
    def __init__(self, copies: Mapping[Resource, int]) -> None:
        """`copies` has the counts that the operator set. With no device, one is for each device."""
        self._given = copies
        self._wanted: dict[Model, list[tuple[Resource, int]]] = {}  # By all of its instances.
        # Each execution adds the instance's priority to its rank, and the lowest rank goes first.
        self._ranks: dict[InstanceState, float] = {}
        self._now = 0.0  # The rank of the instance that went last.
        self._waiting: dict[InstanceState, None] = {}
        self._running: dict[tuple[InstanceState, int], list[Call]] = {}  # By first job's id.
        self._pools: dict[Resource, _Pool] = {}
        self._overdrawn = False  # A pool has shrunk below what is running.

    def add_model(self, model: Model) -> None:
        """Count a model's needs, or raise `ResourceError` if they could never be met."""
        wanted = [item for limit in model.spec.rate_limits for item in limit.resources.items()]
        others = [items for m, items in self._wanted.items() if m.spec.name != model.spec.name]
        known = {resource for items in (wanted, *others) for resource, _ in items}
        for resource, count in wanted:
            if len({other.device is None for other in known if other.name == resource.name}) > 1:
                raise ResourceError(
                    f'Resource "{resource.name}" is present as both global and device-specific '
                    "resource in the model configuration."
                )
            if (given := self._given_count(resource)) is not None and given < count:
                raise ResourceError(
                    f'Resource count for "{resource.name}" is limited to {given} which will '
                    "prevent scheduling of one or more model instances, the minimum required "
                    f"count is {count}: raise --rate-limit-resource"
                )
        self._wanted[model] = wanted
        self._resize()

    def remove_model(self, model: Model) -> None:
        """Forget a closed model, whose instances may still be finishing work."""
        del self._wanted[model]
        self._resize()

    def add(self, instance: InstanceState) -> None:
        self._ranks[instance] = self._now
        self._resize()

    def remove(self, instance: InstanceState) -> None:
        del self._ranks[instance]
        self._waiting.pop(instance, None)
        self._running = {
            key: batch for key, batch in self._running.items() if key[0] is not instance
        }
        self._resize()

    def rank(self, instance: InstanceState) -> tuple[float, int]:
        """An instance that has been idle gains nothing by it, so it cannot starve the others."""
        return max(self._ranks[instance], self._now), instance.rate_limit.priority

    def allows(self, instance: InstanceState) -> bool:
        """If the instance may not execute now, its model dispatches again when it may."""
        if self._has_tokens(instance) and not self._is_outranked(instance):
            return True
        self._waiting[instance] = None
        return False

    def holders(self, instance: InstanceState) -> list[list[Call]]:
        """The batches that hold a resource of which too little is left for the instance."""
        short = {r for r, n in instance.rate_limit.resources.items() if not self._pools[r].has(n)}
        running = self._running.items()
        return [batch for (other, _), batch in running if short & other.rate_limit.resources.keys()]

    def take(self, instance: InstanceState, job_id: int, batch: list[Call]) -> None:
        self._waiting.pop(instance, None)
        self._now, priority = self.rank(instance)
        self._ranks[instance] = self._now + priority
        self._running[instance, job_id] = batch
        for resource, count in instance.rate_limit.resources.items():
            self._pools[resource].take(count)

    def give_back(self, instance: InstanceState, job_id: int) -> None:
        del self._running[instance, job_id]
        if self._overdrawn:
            self._resize()
            return
        for resource, count in instance.rate_limit.resources.items():
            self._pools[resource].give_back(count)
        self.wake()

    def wake(self) -> None:
        """Let the waiting instances try again, in the order of their rank."""
        for instance in sorted(self._waiting, key=self.rank):
            if instance in self._waiting and self.allows(instance):
                before = self._ranks[instance]
                instance.batcher.dispatch()
                if self._ranks[instance] == before:  # It had nothing to run after all.
                    self._waiting.pop(instance, None)
        for instance in list(self._waiting):
            instance.batcher.fail_deadlocked_calls()

    def _has_tokens(self, instance: InstanceState) -> bool:
        resources = instance.rate_limit.resources.items()
        return all(self._pools[resource].has(count) for resource, count in resources)

    def _is_outranked(self, instance: InstanceState) -> bool:
        # A holder that has called another model may be waiting for this very instance.
        if any(call.children for batch in self._running.values() for call in batch):
            return False
        resources = instance.rate_limit.resources.keys()
        return any(
            self.rank(other) < self.rank(instance) and resources & other.rate_limit.resources.keys()
            for other in self._waiting
            if other.batcher.waiting
        )

    def _given_count(self, resource: Resource) -> int | None:
        counts = [
            count
            for given, count in self._given.items()
            if given.name == resource.name
            and (None in (given.device, resource.device) or given.device == resource.device)
        ]
        return max(counts, default=None)

    def _resize(self) -> None:
        """A resource has as many copies as were given, or as its largest user needs."""
        counts: dict[Resource, list[int]] = {}
        for items in (
            *self._wanted.values(),
            *(s.rate_limit.resources.items() for s in self._ranks),
        ):
            for resource, count in items:
                counts.setdefault(resource, []).append(count)
        self._pools = {
            resource: _Pool(self._given_count(resource) or max(wanted), wanted)
            for resource, wanted in counts.items()
        }
        self._overdrawn = False
        for instance, _ in self._running:
            for resource, count in instance.rate_limit.resources.items():
                self._overdrawn |= not self._pools[resource].take(count)
        self.wake()
