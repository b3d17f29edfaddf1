"""Streams that have stopped moving: slow readers, and requests that wait for themselves.

Bounded windows can deadlock. A model that blocks in `send` holds its instance, and the step that
would read the stream may need that same instance, in this request or by way of another. Whether it
does depends on how the model is written, so it shows only at run time. Such a stream is first let
run further ahead, once and within a bound, which ends most cycles. If that is not enough its
request fails, and the error names the models.
"""

import trio

from tercet.scheduler.call import SPILL_BYTES, Call
from tercet.scheduler.errors import Code
from tercet.scheduler.statistics import Cause

_SWEEP = 0.025


class Stalls:
    def __init__(self, slow_reader_timeout: float) -> None:
        self._timeout = slow_reader_timeout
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
            stuck = self._stuck()
            for root in stuck:
                if suspects.get(root) == root.moves:
                    _break_cycle(root)
                    stuck = []  # That may have freed the others.
                    break
            suspects = {root: root.moves for root in stuck}

    def _cancel_slow_readers(self) -> None:
        limit = trio.current_time() - self._timeout
        for call in list(self._backlogged):
            if call.parent is None and call.unread_since is not None and call.unread_since <= limit:
                call.cancel(Cause.SLOW_READER)

    def _stuck(self) -> list[Call]:
        """The requests whose callers are waiting, and whose work waits only for each other."""
        roots = dict.fromkeys(call.root for call in self._backlogged if call.full)
        waits: dict[Call, list[Call]] = {}
        for root in roots:
            if root.unread_since is None and (streams := _obstacles(root)) is not None:
                waits[root] = [stream.root for stream in streams]
        while free := [root for root in waits if any(other not in waits for other in waits[root])]:
            for root in free:
                del waits[root]
        return list(waits)


def _obstacles(root: Call) -> list[Call] | None:
    streams = []
    for call in root.tree():
        if (found := call.model.obstacles(call)) is None:
            return None
        streams += found
    return streams


def _break_cycle(root: Call) -> None:
    full = [call for call in root.tree() if call.full]
    if fresh := [call for call in full if not call.spilled]:
        fresh[0].spill()
        return
    waiting = [call for call in root.tree() if not call.full and not call.children]
    cycle = " -> ".join(f"'{call.model.spec.name}'" for call in full + waiting)
    root.fail(
        f"in ensemble '{root.model.spec.name}', streams wait for each other: {cycle}. The reader "
        f"cannot start until the stream ends, and over {SPILL_BYTES >> 20} MiB or 65,536 responses "
        "are waiting. Give the model more instances, or raise max_inflight_requests",
        Code.INTERNAL,
    )
