"""Lets a program's handlers run on Trio or on asyncio, while the link always runs on Trio.

With asyncio, each loop has its own thread. A cancel crosses from one to the other, and is waited
for.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import trio

from tercet.model_repo.backends.native.child_calls import is_shielded
from tercet.model_repo.host.cleanup import in_cleanup

T = TypeVar("T")


class Event(Protocol):
    def set(self) -> None: ...

    async def wait(self) -> object: ...


class TrioLoop:
    """The loop that a program's own code runs on, when that is Trio's.

    The link calls `call_in_program` and `run`, and the program calls `call_in_trio`.
    """

    def event(self) -> Event:
        return trio.Event()

    async def checkpoint(self) -> None:
        await trio.lowlevel.checkpoint()

    def is_cleaning_up(self, scope: trio.CancelScope) -> bool:
        """Whether the running code must go on even if its request, in `scope`, is cancelled."""
        return is_shielded(scope)

    def call_in_program(self, function: Callable[[], object]) -> None:
        function()

    def call_in_trio(self, function: Callable[..., object], *args: Any) -> None:
        function(*args)

    async def run(self, function: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        await function(*args)


class AsyncioLoop(TrioLoop):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        """Join the program's asyncio loop to the Trio loop that calls this."""
        self._loop = loop
        self._token = trio.lowlevel.current_trio_token()

    def event(self) -> Event:
        return asyncio.Event()

    async def checkpoint(self) -> None:
        await asyncio.sleep(0)

    def is_cleaning_up(self, scope: trio.CancelScope) -> bool:
        return in_cleanup(inspect.currentframe())

    def call_in_program(self, function: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(function)

    def call_in_trio(self, function: Callable[..., object], *args: Any) -> None:
        self._token.run_sync_soon(function, *args)

    async def run(self, function: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        """Run the function in an asyncio task. A cancel here cancels that task and waits for it."""
        waiter = trio.lowlevel.current_task()
        task: asyncio.Task[None] | None = None

        def start() -> None:
            nonlocal task
            task = self._loop.create_task(function(*args))
            task.add_done_callback(lambda _: self.call_in_trio(trio.lowlevel.reschedule, waiter))

        def pass_on_cancel(_: object) -> trio.lowlevel.Abort:
            # Trio calls this from within `cancel()`, so the cancel reaches the task ahead of any
            # failure that it causes. If it came second, it would interrupt the task's cleanup.
            self.call_in_program(lambda: task and task.cancel())
            return trio.lowlevel.Abort.FAILED

        self.call_in_program(start)
        await trio.lowlevel.wait_task_rescheduled(pass_on_cancel)
        # A cancel that began in asyncio does not become a Trio cancel.
        if task is not None and not task.cancelled():
            task.result()
        await trio.lowlevel.checkpoint_if_cancelled()


async def run_trio(function: Callable[[AsyncioLoop], Awaitable[T]]) -> T:
    """Run Trio in a thread, from asyncio. A cancel here cancels Trio's task and waits for it."""
    loop, scope = asyncio.get_running_loop(), trio.CancelScope()
    token = Future[trio.lowlevel.TrioToken]()

    async def main() -> Any:
        token.set_result(trio.lowlevel.current_trio_token())
        with scope:
            return await function(AsyncioLoop(loop))

    executor = ThreadPoolExecutor(1, "tercet")
    ending = loop.run_in_executor(executor, trio.run, main)
    executor.shutdown(wait=False)
    try:
        result: T = await asyncio.shield(ending)
    except asyncio.CancelledError:
        with suppress(trio.RunFinishedError):
            token.result().run_sync_soon(scope.cancel)
        while not ending.done():  # The handlers need this loop until they have ended.
            with suppress(asyncio.CancelledError):
                await asyncio.wait([ending])
        raise
    return result
