"""Await a function in another thread's Trio run, as if it were in this one.

A cancel is passed across, and the caller wakes only once the function has ended. So a call either
raises `Cancelled` or returns its result, and never does its work and loses the result.
`trio.from_thread.run` cannot do this: it passes on cancels only within one run.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import outcome
import trio
from trio.lowlevel import Abort, RaiseCancelT, TrioToken

T = TypeVar("T")

_CLOSED = "the server has been closed"


@trio.lowlevel.enable_ki_protection
async def run_in(far: TrioToken, function: Callable[[], Awaitable[T]]) -> T:
    """Await the function in the far run, or raise `trio.ClosedResourceError` if that run ends."""
    await trio.lowlevel.checkpoint_if_cancelled()
    task, near = trio.lowlevel.current_task(), trio.lowlevel.current_trio_token()
    scope = trio.CancelScope()  # Only the far thread touches it.
    cancels: list[RaiseCancelT] = []

    def wake(result: outcome.Outcome[T] | None) -> None:
        if result is None:
            closed = outcome.Error(trio.ClosedResourceError(_CLOSED))
            result = outcome.capture(cancels[0]) if cancels else closed
        trio.lowlevel.reschedule(task, result)

    async def work() -> None:
        result: outcome.Outcome[T] | None = None
        try:
            with scope:
                result = outcome.Value(await function())
        except Exception as error:
            result = outcome.Error(error)
        finally:
            near.run_sync_soon(wake, result)

    def spawn() -> None:
        try:
            trio.lowlevel.spawn_system_task(work)
        except RuntimeError:  # Its main task has ended.
            near.run_sync_soon(wake, None)

    def abort(raise_cancel: RaiseCancelT) -> Abort:
        cancels.append(raise_cancel)
        with suppress(trio.RunFinishedError):
            far.run_sync_soon(scope.cancel)
        return Abort.FAILED

    try:
        far.run_sync_soon(spawn)
    except trio.RunFinishedError:
        raise trio.ClosedResourceError(_CLOSED) from None
    value: T = await trio.lowlevel.wait_task_rescheduled(abort)
    return value
