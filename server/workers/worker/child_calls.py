"""A worker program's child calls: a native model's, on whichever loop the program runs."""

from collections.abc import Callable
from functools import partial

import trio

from tercet.model_repo.backends.native.child_calls import TrioCaller
from tercet.model_repo.host.child_calls import ChildCall, ChildCallClient
from tercet.model_repo.ipc import link
from tercet.server.workers.worker.loops import TrioLoop


class Calls(ChildCallClient):
    """One instance's client. Only `reply` runs on Trio; the rest runs on the program's loop."""

    def __init__(self, loop: TrioLoop, send: Callable[[link.ChildCallMessage], None]) -> None:
        super().__init__(partial(loop.call_back, send))
        self.loop = loop


class Caller(TrioCaller):
    def __init__(self, calls: Calls, job_id: int, scope: trio.CancelScope) -> None:
        super().__init__(calls, [job_id], scope)
        self._loop = calls.loop

    async def checkpoint(self) -> None:
        await self._loop.checkpoint()

    def is_cleaning_up(self) -> bool:
        return self._loop.is_cleaning_up(self._scope)

    async def wait_for_response(self, call: ChildCall) -> None:
        arrived = self._loop.event()
        call.peek().add_done_callback(lambda _: self._loop.call_there(arrived.set))
        await arrived.wait()
