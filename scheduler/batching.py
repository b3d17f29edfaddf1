"""The dynamic batcher's decision, as a function of the queue and the time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from tercet.scheduler.call import Call
from tercet.scheduler.spec import Batching, Sequencing
from tercet.scheduler.tensors import Shape

_name_and_shape = attrgetter("name", "shape")
_admitted_at = attrgetter("admitted_at")


@dataclass(frozen=True, slots=True)
class WaitUntil:
    time: float


def plan(
    queue: Iterable[Call], now: float, batching: Batching, max_size: int
) -> list[Call] | WaitUntil:
    """Choose the next batch from the head of a queue that is not empty, by Triton's rules.

    The largest preferred size goes at once. So does a batch that cannot grow, because it is full
    or the next request has other shapes. Any other waits until its oldest member's delay is over.
    """
    batch: list[Call] = []
    size = preferred_count = 0
    can_grow = True
    for call in queue:
        whole_shapes = [*map(_name_and_shape, call.request.inputs)]  # These are quick to compare.
        if not batch:
            first = whole_shapes
        elif size + call.batch_size > max_size or (
            whole_shapes != first and _shapes(call) != _shapes(batch[0])
        ):
            can_grow = False
            break
        batch.append(call)
        size += call.batch_size
        if size in batching.preferred_sizes:
            preferred_count = len(batch)

    due = min(map(_admitted_at, batch)) + batching.delay
    if batching.delay and due <= now:
        return batch
    if preferred_count:
        return batch[:preferred_count]
    if not can_grow or not batching.delay or size >= max(batching.preferred_sizes or [max_size]):
        return batch
    return WaitUntil(due)


def plan_rows(queue: Sequence[Call], now: float, rules: Sequencing) -> list[Call] | WaitUntil:
    """The direct strategy: of each sequence's next request, all that fit beside the oldest."""
    due = queue[0].admitted_at + rules.delay
    if now < due and len(queue) / rules.slots < rules.utilization:
        return WaitUntil(due)
    shapes = _shapes(queue[0])
    return [call for call in queue if _shapes(call) == shapes]


def _shapes(call: Call) -> dict[str, Shape]:
    """What two requests must have in common to share a batch."""
    ragged = call.model.ragged
    return {t.name: () if t.name in ragged else t.shape[1:] for t in call.request.inputs}
