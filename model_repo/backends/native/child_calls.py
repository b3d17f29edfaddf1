"""A native model's calls to other models: they are awaited on Trio, and cancelled with it."""

import math
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import trio

from tercet.model_repo.backends.arrays import Arrays
from tercet.model_repo.host.child_calls import Child, ChildCalls
from tercet.model_repo.host.session import Work
from tercet.scheduler.messages import Request


class Caller:
    def __init__(self, works: Sequence[Work], scope: trio.CancelScope) -> None:
        self._works = works
        self._scope = scope

    async def checkpoint(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()

    @contextmanager
    def call(
        self, model: str, version: int | None, request: Request, *, stream: bool
    ) -> Iterator[AsyncIterator[Arrays]]:
        assert ChildCalls.current is not None
        job_ids, cleanup = [work.job_id for work in self._works], is_shielded(self._scope)
        child = ChildCalls.current.invoke(
            job_ids, model, version, request, stream=stream, cleanup=cleanup
        )
        try:
            yield _Responses(child)
        finally:
            child.close()


def is_shielded(scope: trio.CancelScope) -> bool:
    """Whether cancelling `scope` would leave the current task alone. The task is not cancelled.

    Trio has no call that says so, but a shield hides outer deadlines too. So this gives the scope
    the earliest deadline for an instant, and sees whether the task notices.
    """
    before, own = trio.current_effective_deadline(), scope.deadline
    scope.deadline = math.nextafter(before, -math.inf)
    shielded = trio.current_effective_deadline() == before
    scope.deadline = own
    return shielded


class _Responses:
    def __init__(self, child: Child) -> None:
        self._child = child

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Arrays:
        while not self._child.ended:
            await self._wait()
            response = self._child.take()
            if response.error is not None:
                await trio.lowlevel.checkpoint()  # Its parent's own cancel comes first.
                response.raise_error()
            if response.outputs is not None:
                return {tensor.name: tensor.to_numpy() for tensor in response.outputs}
        await trio.lowlevel.checkpoint()
        raise StopAsyncIteration

    async def _wait(self) -> None:
        arrived, token = trio.Event(), trio.lowlevel.current_trio_token()
        self._child.peek().add_done_callback(lambda _: token.run_sync_soon(arrived.set))
        await arrived.wait()
