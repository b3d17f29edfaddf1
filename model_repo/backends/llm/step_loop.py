"""The loop of steps, which all the requests of an instance share."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

import trio

from tercet.model_repo.backends.llm.model_runner import ModelRunner
from tercet.model_repo.backends.llm.scheduler import Chunk, Scheduler, Sequence


class Callbacks(NamedTuple):
    on_token: Callable[[int], None]  # It must add the token to the sequence, or retire it.
    on_error: Callable[[Exception], None]


class StepLoop:
    def __init__(
        self, runner: ModelRunner, scheduler: Scheduler, report: Callable[[bool], None]
    ) -> None:
        """`report` gets true before each step, and false before a wait or as a sequence leaves."""
        self.prefilled = 0
        self.generated = 0
        self._runner = runner
        self._scheduler = scheduler
        self._report = report
        self._callbacks: dict[Sequence, Callbacks] = {}
        self._stepping: set[Sequence] = set()
        self._step_ended = trio.Event()
        self._changed = trio.Event()

    @asynccontextmanager
    async def join(self, sequence: Sequence, callbacks: Callbacks) -> AsyncIterator[None]:
        """Run a sequence within the block. Leaving frees its blocks, then waits for its step."""
        self._callbacks[sequence] = callbacks
        self._scheduler.add(sequence)
        self.wake()
        try:
            yield
        finally:
            del self._callbacks[sequence]
            self._scheduler.remove(sequence)
            self._report(False)
            self.wake()
            if sequence in self._stepping:
                self._runner.drop(sequence)
                with trio.CancelScope(shield=True):
                    await self._step_ended.wait()

    def wake(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        while True:
            self._changed = trio.Event()
            chunks = self._scheduler.schedule()
            self._report(bool(chunks))
            if not chunks:
                await self._changed.wait()
                continue
            self._stepping, self._step_ended = {chunk.sequence for chunk in chunks}, trio.Event()
            try:
                for chunk, token in await self._runner.step(chunks):
                    self._advance(chunk, token)
            except Exception as error:  # A step may run out of memory, and later ones may fit.
                for sequence in self._stepping & self._callbacks.keys():
                    self._scheduler.finish(sequence)
                    self._callbacks[sequence].on_error(error)
            finally:
                self._stepping = set()
                self._step_ended.set()

    def _advance(self, chunk: Chunk, token: int | None) -> None:
        if self._scheduler.update(chunk):
            self.prefilled += max(0, min(chunk.end, chunk.sequence.prompt_length) - chunk.start)
            if token is not None:
                self.generated += 1
                self._callbacks[chunk.sequence].on_token(token)
