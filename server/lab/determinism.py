"""Makes Trio's scheduling a function of a seed, and holds all our uses of Trio's internals.

Trio shuffles runnable tasks on purpose. It has a private switch, which its Hypothesis plugin uses,
that sorts them by creation first and shuffles with one generator. A test fails if Trio changes
anything that this module touches.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from random import Random
from typing import Any

import trio
from trio._core import _run
from trio.lowlevel import Task


def deterministic(seed: int) -> AbstractContextManager[None]:
    """Wrap `trio.run` in this. The switch is the whole process's, so run one loop at a time."""
    return _shuffled_by(Random(seed))


def fixed_order(seed: int) -> AbstractContextManager[None]:
    """Like `deterministic`, but the order in a turn does not depend on the turns before it.

    The oldest runnable task runs last. Under seed 0 the others run oldest first, under seed 1
    newest first, and under any other in an order that the seed and their number decide.
    """
    return _shuffled_by(_FixedOrder(seed))


def tasks_under(nursery: trio.Nursery) -> list[Task]:
    """Return the nursery's tasks and all their descendants, oldest first."""
    tasks = list(nursery.child_tasks)
    for task in tasks:
        tasks += [child for inner in task.child_nurseries for child in inner.child_tasks]
    return sorted(tasks, key=lambda task: task._counter)


def cancel_through_shields(nursery: trio.Nursery) -> None:
    """Cancel all that runs under the nursery, and lower each shield that is in the way now."""
    nursery.cancel_scope.cancel()
    for task in tasks_under(nursery):
        status: Any = task._cancel_status
        while not status.effectively_cancelled:
            status._scope.shield = False
            status = status.parent


@contextmanager
def _shuffled_by(shuffler: Random) -> Iterator[None]:
    internals: Any = _run
    before = internals._ALLOW_DETERMINISTIC_SCHEDULING, internals._r
    internals._ALLOW_DETERMINISTIC_SCHEDULING, internals._r = True, shuffler
    try:
        yield
    finally:
        internals._ALLOW_DETERMINISTIC_SCHEDULING, internals._r = before


class _FixedOrder(Random):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._seed = seed

    def shuffle(self, batch: Any) -> None:
        """Trio passes the tasks oldest first, and then runs them from the end of the list."""
        if len(batch) > 2:
            batch[1:] = [batch[index] for index in _permutation(self._seed, len(batch))]


@cache
def _permutation(seed: int, length: int) -> list[int]:
    indices = list(range(1, length))
    if seed == 0:
        indices.reverse()
    elif seed > 1:
        Random(f"{seed}/{length}").shuffle(indices)
    return indices
