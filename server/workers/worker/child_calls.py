"""A worker program's child calls: a native model's, on whichever loop the program runs."""

import trio

from tercet.model_repo.backends.native.child_calls import TrioCaller
from tercet.model_repo.host.child_calls import ChildCall, ChildCallClient
from tercet.server.workers.worker.loops import TrioLoop


class ProgramCaller(TrioCaller):
    def __init__(
        self, client: ChildCallClient, job_id: int, scope: trio.CancelScope, loop: TrioLoop
    ) -> None:
        super().__init__(client, [job_id], scope)
        self._loop = loop

    async def checkpoint(self) -> None:
        await self._loop.checkpoint()

    def is_cleaning_up(self) -> bool:
        return self._loop.is_cleaning_up(self._scope)

    async def wait_for_response(self, call: ChildCall) -> None:
        arrived = self._loop.event()
        call.peek().add_done_callback(lambda _: self._loop.call_in_program(arrived.set))
        await arrived.wait()
