"""A Python program's calls to other models, through `context.infer` and `context.stream`."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Self

import trio

from tercet.model_repo.backends.arrays import Arrays
from tercet.model_repo.ipc import link
from tercet.scheduler.messages import Request, Response
from tercet.server.workers.worker.loops import TrioLoop


class Calls:
    """Those of one instance. Only `reply` runs on Trio; the rest is on the program's loop."""

    def __init__(self, loop: TrioLoop, send: Callable[[link.ChildCallMessage], None]) -> None:
        self.loop = loop
        self.open: dict[int, _Responses] = {}
        self.numbers = count(1)
        self._send = send

    def send(self, child_call: link.ChildCallMessage) -> None:
        self.loop.call_back(self._send, child_call)

    def reply(self, reply: link.Reply) -> None:
        if (responses := self.open.get(reply.number)) is not None:
            self.loop.call_there(lambda: responses.put(reply.response))


class Caller:
    def __init__(self, calls: Calls, job_id: int, scope: trio.CancelScope) -> None:
        self._calls = calls
        self._job_id = job_id
        self._scope = scope

    async def checkpoint(self) -> None:
        await self._calls.loop.checkpoint()

    @contextmanager
    def call(
        self, model: str, version: int | None, request: Request, *, stream: bool
    ) -> Iterator[AsyncIterator[Arrays]]:
        calls, number = self._calls, next(self._calls.numbers)
        invoke = link.Invoke(number, [self._job_id], model, version, request, stream, False)
        invoke.cleanup = calls.loop.is_cleaning_up(self._scope)
        link.check(invoke)
        responses = calls.open[number] = _Responses(calls, number)
        calls.send(invoke)
        try:
            yield responses
        finally:
            del calls.open[number]
            if not responses.ended:
                responses.ended = True
                calls.send(link.Abandon(number, for_good=True))


class _Responses:
    def __init__(self, calls: Calls, number: int) -> None:
        self.ended = False
        self._calls = calls
        self._number = number
        self._is_asked = True
        self._arrived = calls.loop.event()

    def put(self, response: Response) -> None:
        self._response = response
        self._arrived.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Arrays:
        while not self.ended:
            if not self._is_asked:
                self._is_asked, self._arrived = True, self._calls.loop.event()
                self._calls.send(link.Read(self._number))
            await self._arrived.wait()
            response = self._response
            self._is_asked, self.ended = False, response.final
            if response.error is not None:
                await self._calls.loop.checkpoint()  # Its parent's own cancel comes first.
                response.raise_error()
            if response.outputs is not None:
                return {tensor.name: tensor.to_numpy() for tensor in response.outputs}
        await self._calls.loop.checkpoint()
        raise StopAsyncIteration
