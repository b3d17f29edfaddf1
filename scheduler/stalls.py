"""Streams that have stopped moving: slow readers, and requests that wait for themselves.

A stream whose reader has stalled may hold an instance that others wait for. It is then let run
ahead of its reader into a bounded spill, so that it can end and free the instance.

Bounded windows can also deadlock. A model that blocks in `send` holds its instance, and the step
that would read the stream may need that same instance, in this request or by way of another.
Whether it does depends on how the model is written, so it shows only at run time. Such a stream
gets a spill too, which ends most cycles. If that is not enough its request fails, and the error
names the models.
"""

from weakref import WeakSet

import trio

from tercet.scheduler.call import SPILL_BYTES, Call
from tercet.scheduler.errors import Code
from tercet.scheduler.statistics import Cause

_SWEEP = 0.025


class Stalls:
    def __init__(self, slow_reader_timeout: float, spill_bytes: int) -> None:
        self._timeout = slow_reader_timeout
        self._spill_bytes = spill_bytes
        self._spilled: WeakSet[Call] = WeakSet()  # Their responses last as long as they do.
        self._were_behind: set[int] = set()
        self._backlogged: dict[Call, None] = {}
        self._has_backlog = trio.Event()

    def watch(self, call: Call) -> None:
        self._backlogged[call] = None
        self._has_backlog.set()

    def forget(self, call: Call) -> None:
        self._backlogged.pop(call, None)

    async def sweep(self) -> None:
        # Between two turns of its tasks a healthy request can look stuck, so it takes two looks.
        suspects: dict[Call, int] = {}
        while True:
            if not self._backlogged:
                self._has_backlog = trio.Event()
                await self._has_backlog.wait()
            await trio.sleep(_SWEEP)
            self._cancel_slow_readers()
            self._spill_for_others()
            stuck = self._stuck()
            if stuck and all(suspects.get(root) == root.moves for root in stuck):
                _break_cycle(stuck)
            suspects = {root: root.moves for root in stuck}

    def _cancel_slow_readers(self) -> None:
        limit = trio.current_time() - self._timeout
        for call in list(self._backlogged):
            # A parent that is still running reads at its own pace.
            is_read_outside = call.parent is None or (call.owners and call.parent.cause)
            if is_read_outside and call.unread_since is not None and call.unread_since <= limit:
                call.cancel(Cause.SLOW_READER)

    def _spill_for_others(self) -> None:
        # A healthy reader is behind for an instant too, so it takes two looks.
        behind = [c for c in self._backlogged if c.parent is None and c.full and not c.spilled]
        stalled = [call for call in behind if call.number in self._were_behind]
        self._were_behind = {call.number for call in behind}
        models = dict.fromkeys(call.model for root in stalled for call in root.tree())
        blocking = {call.root for model in models for call in model.blockers()}
        for root in stalled:
            if root in blocking:
                held = sum(c.unread_bytes if c.cause else SPILL_BYTES for c in self._spilled)
                if held and held + SPILL_BYTES > self._spill_bytes:
                    return
                self._spilled.add(root)
                root.spill()

    def _stuck(self) -> list[Call]:
        """Requests whose callers are waiting, and whose work waits only for each other, if any."""
        waits: dict[Call, list[Call] | None] = {}
        unseen = [call.root for call in self._backlogged if call.full]
        while unseen:
            if (root := unseen.pop()) not in waits:
                waits[root] = _obstacles(root)
                unseen += waits[root] or ()
        # Those that merely wait for a cycle are not to blame, so take the smallest closed group.
        groups = [group for root in waits if (group := _closure(root, waits))]
        return min(groups, key=len, default=[])


def _closure(root: Call, waits: dict[Call, list[Call] | None]) -> list[Call]:
    """The request and all that it waits for, or nothing if one of them can move."""
    group, members = [root], {root}
    for member in group:
        if (others := waits[member]) is None:
            return []
        group += [other for other in others if other not in members]
        members.update(others)
    return sorted(group, key=lambda call: call.number)


def _obstacles(root: Call) -> list[Call] | None:
    """The requests that must move before this one can, or None if it can by itself."""
    if root.unread_since is not None:
        return None
    roots: dict[Call, None] = {}
    for call in root.tree():
        if (streams := call.model.obstacles(call)) is None:
            return None
        roots.update(dict.fromkeys(stream.root for stream in streams))
    return list(roots)


def _break_cycle(roots: list[Call]) -> None:
    full = [call for root in roots for call in root.tree() if call.full]
    if fresh := [call for call in full if not call.spilled]:
        fresh[0].spill()
    elif full:
        _fail(full[0].root)


def _fail(root: Call) -> None:
    full = [call for call in root.tree() if call.full]
    waiting = [call for call in root.tree() if not call.full and not call.children]
    cycle = " -> ".join(f"'{call.model.spec.name}'" for call in full + waiting)
    kind = "ensemble" if root.model.spec.steps else "model"
    root.fail(
        f"in {kind} '{root.model.spec.name}', streams wait for each other: {cycle}. The reader "
        f"cannot start until the stream ends, and over {SPILL_BYTES >> 20} MiB or 65,536 responses "
        "are waiting. Give the model more instances, or raise max_inflight_requests",
        Code.INTERNAL,
    )
