"""The loop of steps, which all the requests of an instance share."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple, Protocol

import trio

from tercet.model_repo.backends.llm.scheduler import Batcher, Chunk, Sequence


class Computer(Protocol):
    async def step(self, chunks: list[Chunk]) -> list[tuple[Chunk, int | None]]: ...

    def drop(self, sequence: Sequence) -> None:
        """The running step need not go on for this sequence."""


class Member(NamedTuple):
    on_token: Callable[[int], None]  # It must add the token to the sequence, or retire it.
    on_error: Callable[[Exception], None]


class Stepper:
    def __init__(self, computer: Computer, batcher: Batcher, report: Callable[[], None]) -> None:
        """`report` is called before each step or wait, and whenever a sequence leaves."""
        self.prefilled = 0
        self.generated = 0
        self._computer = computer
        self._batcher = batcher
        self._report = report
        self._members: dict[Sequence, Member] = {}
        self._stepping: set[Sequence] = set()
        self._step_ended = trio.Event()
        self._changed = trio.Event()

    @asynccontextmanager
    async def join(self, sequence: Sequence, member: Member) -> AsyncIterator[None]:
        """Leaving gives back the blocks at once, and returns when no step works for it."""
        self._members[sequence] = member
        self._batcher.add(sequence)
        self.wake()
        try:
            yield
        finally:
            del self._members[sequence]
            self._batcher.remove(sequence)
            self._report()
            self.wake()
            if sequence in self._stepping:
                self._computer.drop(sequence)
                with trio.CancelScope(shield=True):
                    await self._step_ended.wait()

    def wake(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        while True:
            self._changed = trio.Event()
            chunks = self._batcher.plan()
            self._report()
            if not chunks:
                await self._changed.wait()
                continue
            self._stepping, self._step_ended = {chunk.sequence for chunk in chunks}, trio.Event()
            try:
                for chunk, token in await self._computer.step(chunks):
                    self._advance(chunk, token)
            except Exception as error:  # Such as no memory for the step. Others may yet fit.
                for sequence in self._stepping & self._members.keys():
                    self._batcher.retire(sequence)
                    self._members[sequence].on_error(error)
            finally:
                self._stepping = set()
                self._step_ended.set()

    def _advance(self, chunk: Chunk, token: int | None) -> None:
        if self._batcher.advance(chunk):
            self.prefilled += max(0, min(chunk.end, chunk.sequence.prompt_length) - chunk.start)
            if token is not None:
                self.generated += 1
                self._members[chunk.sequence].on_token(token)
