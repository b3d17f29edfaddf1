"""Run a Triton model's `async def execute` on asyncio, as Triton does."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from functools import partial
from typing import Any

from tercet.model_repo.host.calls import Runner, Spawned, current_runner, serving
from tercet.model_repo.host.interrupts import Interrupted, Stopped
from tercet.model_repo.host.session import Batch, Session, Work
from tercet.model_repo.host.threads import spawn
from tercet.model_repo.ipc import link

Execute = Callable[[list[Work]], Awaitable[None] | None]
Begun = tuple[Batch, Awaitable[None]]  # The awaitable is what is left of the batch's `execute`.
Fail = Callable[[Session, list[Work], BaseException], None]


class Loop:
    """One event loop lasts for a model's whole life, so its coroutines can share connections."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner()
        self._loop = self._runner.get_loop()
        self._loop.set_task_factory(_new_task)
        self.run = self._runner.run
        self.close = self._runner.close

    def serve(
        self, session: Session, execute: Execute, fail: Fail, concurrency: int, begun: Begun | None
    ) -> None:
        self.run(_serve(session, execute, fail, concurrency, begun))

    def attach(self, runner: Runner) -> None:
        """Note that the runner is the current task."""
        task = asyncio.current_task()
        assert task is not None
        _attach(runner, task)

    def run_during(self, blocking: Callable[[], object]) -> None:
        self.run(asyncio.to_thread(blocking))

    def call_from_thread(self, coroutine: Coroutine[Any, Any, object]) -> object:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


def _attach(runner: Runner, task: asyncio.Task[Any]) -> None:
    runner.on_asyncio = True
    runner.wake = partial(task.get_loop().call_soon_threadsafe, task.cancel)


def _new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """Create a task, which works for the same call as the code that creates it."""
    if (parent := current_runner()) is None:
        return asyncio.Task(coroutine, loop=loop, **options)
    spawned = spawn(parent, coroutine)
    context = options["context"] = (options.get("context") or copy_context()).copy()
    context.run(serving.set, spawned)
    task = spawned.handle = asyncio.Task(coroutine, loop=loop, **options)
    spawned.thread, spawned.has_result = threading.get_ident(), True
    _attach(spawned, task)
    task.add_done_callback(partial(_end_task, spawned))
    return task


def _end_task(spawned: Spawned, task: asyncio.Task[Any]) -> None:
    if isinstance(error := task._exception, Stopped):
        task.exception()  # asyncio logs an exception that no one has asked for.
        spawned.die(error)
    spawned.end()


async def _serve(
    session: Session, execute: Execute, fail: Fail, concurrency: int, begun: Begun | None
) -> None:
    loop = asyncio.get_running_loop()
    slots = asyncio.Semaphore(concurrency)
    running: dict[asyncio.Task[None], Batch] = {}

    async def begin(submit: link.Submit) -> None:
        await run(session.begin(submit))

    async def run(batch: Batch | None, rest: Awaitable[None] | None = None) -> None:
        task = asyncio.current_task()
        assert task is not None
        if batch:
            running[task] = batch
            try:
                if rest := rest or execute(batch.works):
                    await rest
            except asyncio.CancelledError as error:
                kind = Stopped if all(work.closed for work in batch.works) else Interrupted
                fail(session, batch.works, kind().with_traceback(error.__traceback__))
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

    async def receive() -> link.Command:
        while (command := session.poll()) is None:
            readable = asyncio.Event()
            loop.add_reader(session.work_socket, readable.set)
            await readable.wait()
            loop.remove_reader(session.work_socket)
        return command

    session.on_interrupt = lambda: loop.call_soon_threadsafe(interrupt)
    async with asyncio.TaskGroup() as tasks:
        if begun is not None:
            await slots.acquire()
            first = tasks.create_task(run(*begun))
            first.add_done_callback(lambda _: begun[0].works.clear())  # Callers still hold it.
        while await slots.acquire() and isinstance(command := await receive(), link.Submit):
            tasks.create_task(begin(command))
            del command
    session.on_interrupt = None
