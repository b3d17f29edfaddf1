"""Run a Triton model's `async def execute` on asyncio, as Triton does."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from tercet.model_repo import link
from tercet.model_repo.host.interrupts import Interrupted
from tercet.model_repo.host.session import Batch, Session, Work

Execute = Callable[[list[Work]], Awaitable[None]]
Fail = Callable[[Session, list[Work], BaseException], None]


class Loop:
    """One event loop for a model's whole life, so its coroutines can share connections."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner()
        self._loop = self._runner.get_loop()
        self.run = self._runner.run
        self.close = self._runner.close

    def serve(self, session: Session, execute: Execute, fail: Fail, concurrency: int) -> None:
        self.run(_serve(session, execute, fail, concurrency))

    def run_during(self, blocking: Callable[[], object]) -> None:
        self.run(asyncio.to_thread(blocking))

    def call_from_thread(self, function: Callable[[], Coroutine[Any, Any, object]]) -> object:
        return asyncio.run_coroutine_threadsafe(function(), self._loop).result()


async def _serve(session: Session, execute: Execute, fail: Fail, concurrency: int) -> None:
    loop = asyncio.get_running_loop()
    slots = asyncio.Semaphore(concurrency)
    running: dict[asyncio.Task[None], Batch] = {}

    async def run(submit: link.Submit) -> None:
        task = asyncio.current_task()
        assert task is not None
        if batch := session.begin(submit):
            running[task] = batch
            try:
                await execute(batch.works)
            except asyncio.CancelledError as error:
                fail(session, batch.works, Interrupted().with_traceback(error.__traceback__))
            except BaseException as error:
                fail(session, batch.works, error)
            del running[task]
            session.end(batch)
        session.flush()
        slots.release()

    def interrupt() -> None:
        for task, batch in running.items():
            if all(work.cancelled for work in batch.works):
                task.cancel()

    async def receive() -> link.Order:
        while (order := session.poll()) is None:
            readable = asyncio.Event()
            loop.add_reader(session.work_lane, readable.set)
            await readable.wait()
            loop.remove_reader(session.work_lane)
        return order

    session.on_interrupt = lambda: loop.call_soon_threadsafe(interrupt)
    async with asyncio.TaskGroup() as tasks:
        while await slots.acquire() and isinstance(order := await receive(), link.Submit):
            tasks.create_task(run(order))
            del order
    session.on_interrupt = None
