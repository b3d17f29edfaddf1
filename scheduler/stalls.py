"""Streams that have stopped moving, because of a slow reader or because they wait for each other.

A stream whose reader has stalled may hold an instance that others wait for. It then gets a *spill*:
a wider window, so that it can end and free the instance.

Bounded windows can also deadlock. A model that blocks in `send` holds its instance, and the step
that would read the stream may need that same instance. Whether it does depends on how the model is
written, so it shows only at run time. Such a stream gets a spill too, which ends most cycles. If
that is not enough its request fails, and the error names the models.
"""

from weakref import WeakSet

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.errors import Code
from tercet.scheduler.statistics import Cause

SPILL = 65536
SPILL_BYTES = 32 << 20
_SWEEP_PERIOD = 0.025


class Stalls:
    def __init__(self, slow_reader_timeout: float, spill_bytes: int) -> None:
        self._timeout = slow_reader_timeout
        self._spill_bytes = spill_bytes
        self._spilled: WeakSet[Call] = WeakSet()  # Their responses last as long as they do.
        self._unread_since: dict[Call, float] = {}
        self._has_unread = trio.Event()

    def update(self, call: Call) -> None:
        """The call's stream has moved, so its reader's time starts again."""
        call.root.progress += 1
        if call.responses.unread and call.cause is None:
            self._unread_since[call] = trio.current_time()
            self._has_unread.set()
        else:
            self._unread_since.pop(call, None)

    async def sweep(self) -> None:
        # A healthy request can look stuck for an instant, so each finding takes two looks.
        was_full: set[int] = set()
        was_stuck: dict[int, int] = {}
        while True:
            if not self._unread_since:
                self._has_unread = trio.Event()
                await self._has_unread.wait()
            await trio.sleep(_SWEEP_PERIOD)
            self._cancel_slow_readers()
            full = [call for call in self._unread_since if call.parent is None and call.full]
            self._spill_for_others([c for c in full if c.number in was_full])
            was_full = {call.number for call in full}
            stuck = self._stuck_requests()
            if stuck and all(was_stuck.get(root.number) == root.progress for root in stuck):
                _break_cycle(stuck)
            was_stuck = {root.number: root.progress for root in stuck}

    def _cancel_slow_readers(self) -> None:
        limit = trio.current_time() - self._timeout
        for call in [call for call, since in self._unread_since.items() if since <= limit]:
            # A parent that is still running reads at its own pace.
            is_read_outside = call.parent is None or (call.owners and call.parent.cause)
            if is_read_outside and call.cause is None:
                call.cancel(Cause.SLOW_READER)

    def _spill_for_others(self, stalled: list[Call]) -> None:
        stalled = [root for root in stalled if not root.responses.spilled]
        models = dict.fromkeys(call.model for root in stalled for call in root.tree())
        blocking = {call.root for model in models for call in model.blockers()}
        for root in stalled:
            if root in blocking:
                held = sum(c.responses.size if c.cause else SPILL_BYTES for c in self._spilled)
                if held and held + SPILL_BYTES > self._spill_bytes:
                    return
                self._spilled.add(root)
                _spill(root)

    def _stuck_requests(self) -> list[Call]:
        """Return requests whose callers are waiting, and whose work waits only for each other."""
        waits: dict[Call, list[Call] | None] = {}
        unseen = [call.root for call in self._unread_since if call.full]
        while unseen:
            if (root := unseen.pop()) not in waits:
                waits[root] = None if root in self._unread_since else _obstacles(root)
                unseen += waits[root] or ()
        # Those that merely wait for a cycle are not to blame, so take the smallest closed group.
        groups = [group for root in waits if (group := _closure(root, waits))]
        return min(groups, key=len, default=[])


def _obstacles(root: Call) -> list[Call] | None:
    """The requests that must move before this one can, or None if it can move by itself."""
    roots: dict[Call, None] = {}
    for call in root.tree():
        if (streams := call.model.obstacles(call)) is None:
            return None
        roots.update(dict.fromkeys(stream.root for stream in streams))
    return list(roots)


def _closure(root: Call, waits: dict[Call, list[Call] | None]) -> list[Call]:
    """The request and all that it waits for, or nothing if one of them can move."""
    group, members = [root], {root}
    for member in group:
        if (others := waits[member]) is None:
            return []
        group += [other for other in others if other not in members]
        members.update(others)
    return sorted(group, key=lambda call: call.number)


def _spill(call: Call) -> None:
    call.responses.spilled = True
    call.root.progress += 1
    call.grant(SPILL, SPILL_BYTES)


def _break_cycle(roots: list[Call]) -> None:
    full = [call for root in roots for call in root.tree() if call.full]
    if fresh := [call for call in full if not call.responses.spilled]:
        _spill(fresh[0])
    elif full:
        root = full[0].root
        senders = [call for call in root.tree() if call.full]
        readers = [call for call in root.tree() if not call.full and not call.children]
        cycle = " -> ".join(f"'{call.model.spec.name}'" for call in senders + readers)
        kind = "ensemble" if root.model.spec.steps else "model"
        root.fail(
            f"in {kind} '{root.model.spec.name}', streams wait for each other: {cycle}. The reader "
            f"cannot start until the stream ends, and over {SPILL_BYTES >> 20} MiB or {SPILL:,} "
            "responses are waiting. Give the model more instances, or raise max_inflight_requests",
            Code.INTERNAL,
        )
