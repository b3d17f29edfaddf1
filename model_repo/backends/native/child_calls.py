"""A native model's calls to other models: they are awaited on Trio, and cancelled with it."""

import math
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import trio

from tercet.model_repo.backends.arrays import Arrays
from tercet.model_repo.host.child_calls import ChildCall, ChildCallClient
from tercet.scheduler.messages import Request


@dataclass
class TrioCaller:
    """A caller makes the child calls of one `Context`. A worker's subclass may use asyncio."""

    _client: ChildCallClient
    _job_ids: Sequence[int]
    _scope: trio.CancelScope

    @contextmanager
    def call(
        self, model: str, version: int | None, request: Request, *, stream: bool
    ) -> Iterator[AsyncIterator[Arrays]]:
        call = self._client.invoke(
            self._job_ids, model, version, request, stream=stream, cleanup=self.is_cleaning_up()
        )
        with closing(call):
            yield _Responses(self, call)

    async def checkpoint(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()

    def is_cleaning_up(self) -> bool:
        return is_shielded(self._scope)

    async def wait_for_response(self, call: ChildCall) -> None:
        arrived, token = trio.Event(), trio.lowlevel.current_trio_token()
        call.peek().add_done_callback(lambda _: token.run_sync_soon(arrived.set))
        await arrived.wait()


def is_shielded(scope: trio.CancelScope) -> bool:
    """Whether cancelling `scope` would leave the current task alone. This cancels nothing.

    Trio has no call that says so, but a shield hides outer deadlines too. So this gives the scope
    the earliest deadline for an instant, and sees whether the task notices.
    """
    before, own = trio.current_effective_deadline(), scope.deadline
    scope.deadline = math.nextafter(before, -math.inf)
    shielded = trio.current_effective_deadline() == before
    scope.deadline = own
    return shielded


@dataclass(eq=False)
class _Responses(AsyncIterator[Arrays]):
    _caller: TrioCaller
    _call: ChildCall

    async def __anext__(self) -> Arrays:
        while not self._call.ended:
            await self._caller.wait_for_response(self._call)
            response = self._call.take()
            if response.error is not None:
                await self._caller.checkpoint()  # A cancel of the parent is raised first.
                response.raise_error()
            if response.outputs is not None:
                return {tensor.name: tensor.to_numpy() for tensor in response.outputs}
        await self._caller.checkpoint()
        raise StopAsyncIteration
