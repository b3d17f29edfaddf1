"""Track which requests a Triton model's code works for, in whichever thread or task it runs.

`InferenceRequest.exec` does not say, so the answer follows the work as the model hands it on. A
thread that was handed nothing works for no request, and no cancel reaches its calls. Nor does one
reach a thread or task that the model keeps for itself, although a request happened to start it.
"""

import queue
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial, wraps
from types import CoroutineType, FunctionType, MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tercet.model_repo.backends.triton.binding import WorkHolder
from tercet.model_repo.host.cleanup import in_cleanup
from tercet.model_repo.host.session import Session

INTERRUPTIBLE = True  # An interrupt may break into these frames, which wrap the standard library's.
_MAX_FIELDS = 1024  # At most this many objects at each depth are searched for requests.


class Origin(NamedTuple):
    job_ids: Sequence[int] = ()
    cleanup: bool = False


serving: ContextVar[Sequence[int]] = ContextVar("serving")  # Each `execute` sets this.
cleaning_up = ContextVar("cleaning_up", default=False)  # It is true in tasks that clean-up starts.
_NONE = Origin()
_of_threads: WeakKeyDictionary[threading.Thread, Origin] = WeakKeyDictionary()
_model: object = None


def current_origin() -> Origin:
    """Return the jobs that the running code works for, and whether it is cleaning up after them."""
    handed = _of_threads.get(threading.current_thread(), _NONE)
    if not (job_ids := serving.get(handed.job_ids)):
        return _NONE
    return Origin(job_ids, handed.cleanup or cleaning_up.get() or in_cleanup(sys._getframe()))


def follow_model(model: object) -> None:
    global _model
    _model = model


def is_background(runner: object, work: object) -> bool:
    """Whether a thread or task is meant to outlast requests, and its work was given none."""
    kept = list(getattr(_model, "__dict__", {}).values())
    lasts = getattr(runner, "daemon", False) or any(value is runner for value in kept)
    return lasts and not _job_ids_in(work, depth=4)


def follow_threads(session: Session) -> None:
    """Wrap the standard library's ways to hand work to a thread, for the whole process."""
    start, submit, get = threading.Thread.start, ThreadPoolExecutor.submit, queue.Queue.get

    @wraps(start)
    def start_thread(thread: threading.Thread) -> None:
        origin = current_origin()
        if origin.job_ids and (origin.cleanup or not is_background(thread, thread)):
            _of_threads[thread] = origin
        start(thread)

    @wraps(submit)  # type: ignore[arg-type]
    def submit_call(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        origin = current_origin()

        def run() -> Any:
            with _working_for(origin):
                return function(*args, **kwargs)

        return submit(pool, run)

    def adopt_requests(item: Any) -> Any:
        thread = threading.current_thread()
        # The main thread's tasks each have their own requests, so it takes on none for them all.
        if thread is not threading.main_thread() and (job_ids := _job_ids_in(item, depth=2)):
            # A thread that takes several requests may make one call for them all.
            earlier = session.unreleased(_of_threads.get(thread, _NONE).job_ids)
            _of_threads[thread] = Origin(list({*earlier, *job_ids}))
        return item

    @wraps(get)
    def get_item(source: Any, block: bool = True, timeout: float | None = None) -> Any:
        return adopt_requests(get(source, block, timeout))

    class SimpleQueue(queue.SimpleQueue[Any]):  # The methods of a built-in type cannot be replaced.
        def get(self, block: bool = True, timeout: float | None = None) -> Any:
            return adopt_requests(super().get(block, timeout))

        def get_nowait(self) -> Any:
            return self.get(block=False)

    threading.Thread.start = start_thread  # type: ignore[assignment]
    ThreadPoolExecutor.submit = submit_call  # type: ignore[method-assign]
    queue.Queue.get = get_item  # type: ignore[assignment]
    queue.SimpleQueue = SimpleQueue  # type: ignore[misc]


@contextmanager
def _working_for(origin: Origin) -> Iterator[None]:
    _of_threads[threading.current_thread()] = origin
    try:
        yield
    finally:
        _of_threads[threading.current_thread()] = _NONE


def _job_ids_in(item: object, depth: int) -> list[int]:
    """Find the jobs of the requests and senders that the item is, or holds."""
    job_ids, level = [], [item]
    for left in range(depth, -1, -1):
        below: list[object] = []
        for value in level:
            if isinstance(value, WorkHolder):
                job_ids += [] if value._work is None else [value._work.job_id]
            elif left and len(below) + len(fields := _fields(value)) <= _MAX_FIELDS:
                below += fields
        level = below
    return job_ids


def _fields(item: object) -> Collection[object]:
    if item is _model:  # Every thread can reach the model, so what that holds says nothing.
        return ()
    match item:
        case tuple() | list():
            return item
        case dict():
            return item.values()
        case MethodType():
            return [item.__self__]
        case partial():
            return [item.func, *item.args, *item.keywords.values()]
        case FunctionType():
            held = list(item.__defaults__ or ())
            for cell in item.__closure__ or ():
                with suppress(ValueError):  # The variable has no value yet.
                    held.append(cell.cell_contents)
            return held
        case CoroutineType() if item.cr_frame is not None:
            return item.cr_frame.f_locals.values()
    return getattr(item, "__dict__", {}).values()
