"""Watch a model for the points at which a cancel can reach it, and cancel it at a chosen one.

A point is a place in the model's own files, and a count of the visits there. So it means the same
in every run, in whatever order the model's tasks and threads happen to be scheduled.
"""

import asyncio
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NamedTuple
from unittest.mock import patch

import trio

from tercet.model_repo.backends.native.backend import NativeBackend
from tercet.model_repo.backends.native.calling import Send
from tercet.model_repo.backends.triton.backend import TritonBackend
from tercet.model_repo.backends.triton.response_sender import InferenceResponseSender
from tercet.model_repo.host import threads
from tercet.model_repo.host.backend import model_file
from tercet.model_repo.host.calls import ModelCall, Spawned, current_runner, serving
from tercet.model_repo.host.child_calls import ChildCallClient
from tercet.server.testing.hosting import as_a_host
from tercet.server.testing.model_thread import ModelThread
from tercet.server.testing.places import Line, Place, Places

_PARENT_DELAY = 0.1  # A thread waits this long for the code that started it to wait for it.


class Point(NamedTuple):
    place: Place
    kind: str
    visit: int  # The first is 1.

    def __str__(self) -> str:
        return f"{self.place[-1]}" + (f" (visit {self.visit})" if self.visit > 1 else "")


class Alive(NamedTuple):
    """A thread or a task. Each run that starts one like it gives it the same name."""

    name: str
    place: Place

    def __str__(self) -> str:
        return self.name + (f", now at {self.place[-1]}" if self.place else "")


class Watcher(trio.abc.Instrument):
    """Open it around a model's whole life. `begin` and `end` go around each of its requests."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.cancelled = False
        self.others: list[Place] = []  # The request's other tasks were here when it was cancelled.
        self._target: Point | None = None
        self._watching = False
        self._visits: Counter[tuple[Place, str]] = Counter()
        self._lock = threading.Lock()
        self._tasks: dict[trio.lowlevel.Task, Place] = {}
        self._threads: dict[threading.Thread, Place] = {}  # This says where each was started.

    @contextmanager
    def open(self, thread: ModelThread) -> Iterator[None]:
        self._thread, self._places = thread, Places(thread.is_own)
        hooks: list[tuple[object, str, Callable[[], object]]] = [
            (trio.lowlevel, "checkpoint_if_cancelled", self._before_checkpoint),
            (trio.from_thread, "check_cancelled", self._before_entering_trio),
            (trio.from_thread, "run", self._before_entering_trio),
            (InferenceResponseSender, "is_cancelled", lambda: self._reach_here("is_cancelled")),
            (InferenceResponseSender, "send", lambda: self._reach_here("send")),
            (ChildCallClient, "request", self._before_child_call),
        ]
        wrappers: list[tuple[object, str, Callable[[Any], object]]] = [
            (NativeBackend, "_serve", self._wrap_serve),
            (ModelCall, "may_stop", self._wrap_may_stop),
            (Spawned, "may_stop", self._wrap_may_stop),
            (threads, "_start", self._wrap_start),
        ]
        with as_a_host(thread.session), ExitStack() as undo:
            for owner, name, hook in hooks:
                undo.enter_context(patch.object(owner, name, _after(hook, getattr(owner, name))))
            for owner, name, wrap in wrappers:
                undo.enter_context(patch.object(owner, name, wrap(getattr(owner, name))))
            yield

    def begin(self, target: Point | None) -> None:
        """Count points afresh, and cancel the request when it reaches the target."""
        self.points, self.cancelled, self._target = [], False, target
        self._visits.clear()
        self._watching = True
        # A host hooks PyTorch's modules only once a call has been cancelled.
        with self._thread.session.lock:
            if (on_stopping := self._thread.session.on_stopping) is not None:
                on_stopping(True)

    def end(self) -> None:
        self._watching = False

    def alive(self) -> dict[object, Alive]:
        """Return the model's threads and tasks. An idle thread of a pool is not the model's."""
        found: dict[object, Alive] = {}
        stacks = {i: self._places.of_stack(frame) for i, frame in sys._current_frames().items()}
        for thread, origin in list(self._threads.items()):
            if thread.is_alive():
                place = stacks.pop(thread.ident or 0, ())
                found[thread] = Alive(f"the thread that was started at {origin[-1]}", place)
            elif thread.ident is not None:
                del self._threads[thread]
        del stacks[threading.get_ident()]
        found |= {ident: Alive("a thread", place) for ident, place in stacks.items() if place}
        for task, place in list(self._tasks.items()):
            if not task.name.startswith(("tercet.", "<")):
                found[task] = Alive(f"the task {task.name.rpartition('.')[2]!r}", place)
            elif place:
                found[task] = Alive("the request's task", place)
        if (loop := getattr(self._thread.backend, "_loop", None)) is not None:
            for each in asyncio.all_tasks(loop._loop):
                if place := self._places.of_suspended(coroutine := each.get_coro()):
                    found[each] = Alive(f"the task {getattr(coroutine, '__name__', '')!r}", place)
        return found

    def task_spawned(self, task: trio.lowlevel.Task) -> None:
        self._tasks[task] = ()

    def task_exited(self, task: trio.lowlevel.Task) -> None:
        self._tasks.pop(task, None)

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        if task in self._tasks:
            place = self._tasks[task] = self._places.among(task.iter_await_frames())
            if _is_current(call := task.context.get(serving)) and self._reach(place, "await"):
                call.scope.cancel()  # type: ignore[union-attr]

    def _reach(self, place: Place, kind: str) -> bool:
        """Note a point, and return whether the request has now been cancelled there."""
        with self._lock:
            if not (place and self._watching):
                return False
            self._visits[place, kind] += 1
            self.points.append(point := Point(place, kind, self._visits[place, kind]))
            if point != self._target:
                return False
            self._watching, self.cancelled = False, True
        mine = trio.lowlevel.current_task() if trio.lowlevel.in_trio_task() else None
        self.others = [
            waiting
            for task, waiting in list(self._tasks.items())
            if waiting and task is not mine and _is_current(task.context.get(serving))
        ]
        self._thread.cancel()
        return True

    def _reach_here(self, kind: str) -> bool:
        return self._watching and self._reach(self._places.of_stack(sys._getframe()), kind)

    def _before_checkpoint(self) -> None:
        """Taking a free lock, for one, looks for a cancel before its task ever waits."""
        if _is_current(call := serving.get()) and self._reach_here("checkpoint"):
            call.scope.cancel()  # type: ignore[union-attr]

    def _before_entering_trio(self) -> None:
        if _is_current(call := serving.get()) and self._reach_here("from_thread"):
            trio.from_thread.run_sync(call.scope.cancel)  # type: ignore[union-attr]

    def _before_child_call(self) -> None:
        if isinstance(self._thread.backend, TritonBackend):  # A native model awaits its calls.
            self._reach_here("call")

    def _wrap_may_stop(self, may_stop: Callable[[Any], bool]) -> Callable[[Any], bool]:
        """`raise_if_cancelled`, PyTorch's hook and ONNX Runtime's wrapper all ask this."""

        def wrapper(runner: Any) -> bool:
            is_ours = self._watching and runner.model_call() and runner is current_runner()
            if is_ours and self._reach_here("stop"):
                end = time.monotonic() + _PARENT_DELAY
                while not may_stop(runner) and time.monotonic() < end:
                    time.sleep(0.001)
            return may_stop(runner)

        return wrapper

    def _wrap_serve(self, serve: Callable[[NativeBackend], Any]) -> Callable[[NativeBackend], Any]:
        async def wrapper(backend: NativeBackend) -> None:
            trio.lowlevel.add_instrument(self)
            self._tasks[trio.lowlevel.current_task()] = ()
            self._watch_yields(backend)
            await serve(backend)

        return wrapper

    def _watch_yields(self, backend: NativeBackend) -> None:
        """A generator is on no stack while its item is sent, so the instrument cannot place it."""
        infer: Any = backend._infer
        function, stream = infer._function, infer.stream
        latest: list[object] = []

        def keep_generator(**arguments: object) -> object:
            latest[:] = [function(**arguments)]
            return latest[0]

        async def watched(arguments: dict[str, Any], send: Send) -> None:
            async def send_watched(item: object) -> bool:
                place = self._places.of_suspended(latest[0])
                self._reach(place or (Line(str(model_file(backend.load)), 1),), "yield")
                return await send(item)

            try:
                await stream(arguments, send_watched)
            finally:
                latest.clear()

        if backend._signature.streams:
            infer._function, infer.stream = keep_generator, watched

    def _wrap_start(self, start: Callable[[Any], None]) -> Callable[[Any], None]:
        """Note the model's threads, and let none that it leaves keep the test's process alive.

        Python reads `daemon` as a thread starts. The host reads it later, to tell background loops.
        """

        def wrapper(thread: Any) -> None:
            origin = self._places.of_stack(sys._getframe())
            if not origin or thread.ident is not None:
                start(thread)
                return
            if hasattr(thread, threads._SPAWNED):
                self._threads[thread] = origin
            run, declared = thread.run, thread.daemon

            def run_as_declared() -> None:
                thread._daemonic = declared
                run()

            thread.run, thread._daemonic = run_as_declared, True
            start(thread)
            thread._daemonic = declared

        return wrapper


def _is_current(call: object) -> bool:
    """Whether it is a native model's call that still runs, and so has a scope to cancel."""
    return isinstance(call, ModelCall) and not call.ended and hasattr(call, "scope")


def _after(hook: Callable[[], object], function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        hook()
        return function(*args, **kwargs)

    return wrapper
