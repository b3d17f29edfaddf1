"""Follow a call's work into other threads, by wrapping the usual ways to hand it on and to wait."""

import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from functools import cache, partial, wraps
from typing import Any, TypeVar

from tercet.model_repo.host import inspection
from tercet.model_repo.host.calls import (
    ModelCall,
    Runner,
    Spawned,
    current_runner,
    holding,
    local,
    serving,
)
from tercet.model_repo.host.imports import when_imported
from tercet.model_repo.host.interrupts import Stopped
from tercet.model_repo.host.session import Session

T = TypeVar("T")

INTERRUPTIBLE = True  # An interrupt may break into these frames, which wrap the standard library's.
LINGER_SECONDS = 5.0  # A thread that outlives its requests is looked at this often.
_BUSY = 0.02  # A thread that uses less of a core than this is idle.
_POLL_SECONDS = 0.01  # Code that waits while its call has threads looks this often for a death.
_SPAWNED = "_tercet_spawned"  # A thread or a future has its `Spawned` in this attribute.

_start = threading.Thread.start
_join = threading.Thread.join
_submit = ThreadPoolExecutor.submit
_result = Future.result
_queue_get = queue.Queue.get
_event_wait = threading.Event.wait


@cache
def follow_threads() -> None:
    """Wrap the standard library and Trio, for the whole process."""
    for owner, name, wrapper in (
        (threading.Thread, "start", _start_thread),
        (threading.Thread, "join", _join_thread),
        (ThreadPoolExecutor, "submit", _submit_job),
        (Future, "result", _wait_for_result),
        (queue.Queue, "get", _get_item),
        (threading.Event, "wait", _wait_for_event),
    ):
        setattr(owner, name, wraps(getattr(owner, name))(wrapper))  # type: ignore[arg-type]
    queue.SimpleQueue = SimpleQueue  # type: ignore[misc]
    when_imported("trio.to_thread", _follow_trio)
    when_imported("multiprocessing.pool", _follow_thread_pools)
    os.register_at_fork(after_in_child=_leave_call)


def _leave_call() -> None:
    """Detach a forked process from its call, whose session it must neither lock nor write to."""
    serving.set(None)
    local.runner = None


def spawn(parent: Runner, function: object, *arguments: object) -> Spawned:
    _start_watching()
    return Spawned(parent, function, arguments)


def _run_as(runner: Runner | None, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    before, local.runner = local.runner, runner
    try:
        return function(*args, **kwargs)
    finally:
        local.runner = before


def _run_spawned(spawned: Spawned, function: Callable[[], T]) -> T:
    spawned.clock = time.pthread_getcpuclockid(threading.get_ident())
    try:
        return _run_as(spawned, function)
    except BaseException as error:
        if not isinstance(error, SystemExit):
            spawned.die(error)
        raise


def _unowned(function: Callable[..., T], /, *args: Any) -> T:
    """Call the standard library, whose own threads and waits are not the model's."""
    return Context().run(_run_as, None, function, *args)


def _start_thread(thread: Any) -> None:
    if (parent := current_runner()) is None or thread.ident is not None:
        return _start(thread)
    run = thread.run
    own = [value for name, value in vars(thread).items() if name not in _thread_fields()]
    spawned = spawn(parent, thread._target or run, *thread._args, *thread._kwargs.values(), *own)
    spawned.handle = thread

    def run_and_end() -> None:
        del thread.run
        try:
            with suppress(Stopped):
                _run_spawned(spawned, run)
        finally:
            spawned.end()

    vars(thread).update({"run": run_and_end, _SPAWNED: spawned})
    try:
        _unowned(_start, thread)
    except Exception:
        spawned.end()
        raise


@cache
def _thread_fields() -> set[str]:
    """Return the attributes that every thread has. A subclass keeps its arguments in others."""
    return set(vars(threading.Thread()))


def _submit_job(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    job = partial(function, *args, **kwargs)
    if (parent := current_runner()) is None:
        return _submit(pool, _run_as, None, job)
    spawned = spawn(parent, job)
    spawned.has_result = True
    asyncio = sys.modules.get("asyncio")
    spawned.for_asyncio = asyncio is not None and asyncio._get_running_loop() is not None
    try:
        future = spawned.handle = _unowned(_submit, pool, _run_spawned, spawned, job)
    except Exception:
        spawned.end()
        raise
    setattr(future, _SPAWNED, spawned)
    future.add_done_callback(lambda _: spawned.end())
    return future


def _follow_trio(to_thread: Any) -> None:
    original = to_thread.run_sync

    @wraps(original)
    async def run_sync(sync_fn: Callable[..., T], *args: Any, **options: Any) -> Any:
        if (parent := current_runner()) is None:
            return await original(sync_fn, *args, **options)
        if not (options.get("abandon_on_cancel") or parent.is_shielded()):
            return await original(_run_as, parent, sync_fn, *args, **options)
        spawned = spawn(parent, sync_fn)
        spawned.joined = spawned.has_result = True
        unclaimed = threading.Lock()  # A cancel may come before the thread has begun.

        def run() -> T | None:
            if not unclaimed.acquire(blocking=False):
                return None
            try:
                return _run_spawned(spawned, partial(sync_fn, *args))
            finally:
                spawned.end()

        try:
            return await original(run, **options)
        finally:
            if unclaimed.acquire(blocking=False):
                spawned.end()

    to_thread.run_sync = run_sync


class _StoppedJob(Stopped, Exception):
    """A `ThreadPool` passes on only an `Exception`. Any other would end the pool's thread."""


def _follow_thread_pools(module: Any) -> None:
    """Follow the jobs of `multiprocessing`'s `ThreadPool` whose results the caller waits for."""

    def run_job(parent: Runner, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        try:
            return _run_as(parent, function, *args, **kwargs)
        except Stopped:
            raise _StoppedJob from None

    def wrap(method: Callable[..., T]) -> Callable[..., T]:
        @wraps(method)
        def submit(pool: Any, func: Callable[..., Any], *args: Any, **kwargs: Any) -> T:
            if (parent := current_runner()) is not None:
                func = partial(run_job, parent, func)
            try:
                return method(pool, func, *args, **kwargs)
            except _StoppedJob:
                raise Stopped from None

        return submit

    for name in ("apply", "map", "starmap", "imap", "imap_unordered"):
        setattr(module.ThreadPool, name, wrap(getattr(module.ThreadPool, name)))


def _join_thread(thread: threading.Thread, timeout: float | None = None) -> None:
    _wait_for_end(thread, _join, timeout)


def _wait_for_result(future: Future[Any], timeout: float | None = None) -> Any:
    return _wait_for_end(future, _result, timeout)


def _wait_for_end(handle: Any, wait: Callable[[Any, float | None], T], timeout: float | None) -> T:
    if (runner := current_runner()) is None or (call := runner.model_call()) is None:
        return wait(handle, timeout)
    spawned = getattr(handle, _SPAWNED, None)
    if timeout is None and spawned is not None and spawned.call is call:
        spawned.joined = True
    runner.waiting += 1
    try:
        if call.cancelled:
            call.session.check_stops()
        return wait(handle, timeout)
    finally:
        runner.waiting -= 1


def _wait(source: object, attempt: Callable[[float | None], T], timeout: float | None) -> T:
    """Wait on a queue or an event, unless the thread that was to fill or set it has died.

    `attempt` waits for at most the given time, and raises `queue.Empty` if nothing came.
    """
    if (runner := current_runner()) is None or (timeout is not None and timeout < 0):
        return attempt(timeout)
    call = runner if isinstance(runner, ModelCall) else runner.call
    if call is None or not (call.spawned or call.death):
        return attempt(timeout)
    end = math.inf if timeout is None else time.monotonic() + timeout
    runner.waiting += 1
    try:
        while call.spawned or call.death:
            death, left = call.death, max(0, end - time.monotonic())
            if call.cancelled:
                call.session.check_stops()
            with suppress(queue.Empty):
                return attempt(
                    0 if death and _ends_wait(runner, source) else min(left, _POLL_SECONDS)
                )
            if death and _ends_wait(runner, source):
                raise death.error
            if left <= _POLL_SECONDS:
                raise queue.Empty
    finally:
        runner.waiting -= 1
    return attempt(None if timeout is None else max(0, end - time.monotonic()))


def _ends_wait(runner: Runner, source: object) -> bool:
    if (call := runner.model_call()) is None or (death := call.death) is None:
        return False
    return isinstance(death.error, Stopped) or any(source is c for c in death.channels)


def _wait_for_event(event: threading.Event, timeout: float | None = None) -> bool:
    def attempt(seconds: float | None) -> bool:
        if not _event_wait(event, seconds):
            raise queue.Empty
        return True

    if timeout is not None:  # This is often a way to sleep, and it ends by itself.
        return _event_wait(event, timeout)
    return _wait(event, attempt, None)


def _get_item(source: Any, block: bool = True, timeout: float | None = None) -> Any:
    return _take(source, partial(_queue_get, source), block, timeout)


class SimpleQueue(queue.SimpleQueue[Any]):  # The methods of a built-in type cannot be replaced.
    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        return _take(self, super().get, block, timeout)

    def get_nowait(self) -> Any:
        return self.get(block=False)


def _take(source: object, get: Callable[..., T], block: bool, timeout: float | None) -> T:
    runner = current_runner()
    # A `LifoQueue` is how libraries keep a pool of connections.
    if isinstance(runner, Spawned) and not isinstance(source, queue.LifoQueue):
        runner.take_from(source)
    item = _wait(source, partial(get, True), timeout) if block else get(False)
    # The main thread's tasks each have their own requests, so it takes on none for them all.
    if threading.current_thread() is not threading.main_thread():
        _adopt(runner, [work.job_id for work in inspection.works_in([item], 2)])
    return item


def _adopt(runner: Runner | None, job_ids: list[int]) -> None:
    """Make the thread's child calls those of the requests that it took. It is never stopped."""
    if not job_ids or Session.current is None:
        return
    earlier = runner.job_ids if runner else ()
    if runner is not None and (call := runner.model_call()) is not None:
        earlier = [work.job_id for work in call.works]
        if set(job_ids) <= set(earlier):
            return
    if isinstance(runner, Spawned):
        runner.let_go()
    # A thread that takes several requests may make one call for them all.
    worker = local.runner = Runner()
    worker.parent = serving.get()
    worker.job_ids = list({*Session.current.unreleased(earlier), *job_ids})


@cache
def _start_watching() -> None:
    _unowned(_start, threading.Thread(target=_watch, name="tercet threads", daemon=True))


def _watch() -> None:
    """Let go of what long outlives its requests, so that no thread keeps a token for ever."""
    used: dict[Spawned, float] = {}
    while True:
        time.sleep(LINGER_SECONDS)
        used = _let_go_of_lingering(used)


def _let_go_of_lingering(before: dict[Spawned, float]) -> dict[Spawned, float]:
    used = {}
    for spawned in list(holding):
        call = spawned.call
        if call is not None and call.ended and all(work.closed for work in call.works):
            with suppress(OSError):  # The thread has just ended.
                used[spawned] = 0 if spawned.clock is None else time.clock_gettime(spawned.clock)
                if spawned in before:
                    busy = used[spawned] - before[spawned] > _BUSY * LINGER_SECONDS
                    if not (busy and call.cancelled):
                        spawned.let_go()
    return used
