"""Which requests a Triton model's code is working for, in whichever thread or task it runs.

`InferenceRequest.exec` does not say, so the answer follows the work as the model hands it on. A
thread that was handed nothing works for no request, and no cancel reaches its calls.
"""

import queue
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tercet.model_repo.host.cleanup import in_cleanup
from tercet.model_repo.host.sender import InferenceResponseSender
from tercet.model_repo.host.session import Session
from tercet.model_repo.host.triton_python_backend_utils import InferenceRequest

_MOST_FIELDS = 1024  # A longer item of a queue is data, and is not searched for requests.


class Origin(NamedTuple):
    tickets: Sequence[int] = ()
    cleanup: bool = False


serving: ContextVar[Sequence[int]] = ContextVar("serving")  # Set for each `execute`.
cleaning_up = ContextVar("cleaning_up", default=False)  # Set for a task that clean-up starts.
_NONE = Origin()
_of_threads: WeakKeyDictionary[threading.Thread, Origin] = WeakKeyDictionary()


def current_origin() -> Origin:
    """Clean-up must be known before any cancel, which the server passes to a child at once."""
    handed = _of_threads.get(threading.current_thread(), _NONE)
    if not (tickets := serving.get(handed.tickets)):
        return _NONE
    return Origin(tickets, handed.cleanup or cleaning_up.get() or in_cleanup(sys._getframe()))


def follow_threads(session: Session) -> None:
    """Wrap the standard library's ways to hand work to a thread, for the whole process."""
    start, submit, get = threading.Thread.start, ThreadPoolExecutor.submit, queue.Queue.get

    @wraps(start)
    def start_thread(thread: threading.Thread) -> None:
        _of_threads[thread] = current_origin()
        start(thread)

    @wraps(submit)  # type: ignore[arg-type]
    def submit_call(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        origin = current_origin()

        def run() -> Any:
            with _working_for(origin):
                return function(*args, **kwargs)

        return submit(pool, run)

    @wraps(get)
    def get_item(source: Any, block: bool = True, timeout: float | None = None) -> Any:
        item = get(source, block, timeout)
        thread = threading.current_thread()
        # The main thread's tasks each have their own requests, so it takes on none for them all.
        if thread is not threading.main_thread() and (tickets := _tickets_in(item, depth=2)):
            # A thread that takes several requests may make one call for them all.
            earlier = session.unreleased(_of_threads.get(thread, _NONE).tickets)
            _of_threads[thread] = Origin(list({*earlier, *tickets}))
        return item

    threading.Thread.start = start_thread  # type: ignore[assignment]
    ThreadPoolExecutor.submit = submit_call  # type: ignore[method-assign]
    queue.Queue.get = get_item  # type: ignore[assignment]


@contextmanager
def _working_for(origin: Origin) -> Iterator[None]:
    _of_threads[threading.current_thread()] = origin
    try:
        yield
    finally:
        _of_threads[threading.current_thread()] = _NONE


def _tickets_in(item: object, depth: int) -> list[int]:
    """Of the requests and senders that the item is, or holds."""
    if isinstance(item, InferenceRequest | InferenceResponseSender):
        return [] if item._work is None else [item._work.ticket]
    if not depth:
        return []
    fields = item if isinstance(item, tuple | list | dict) else getattr(item, "__dict__", ())
    if len(fields) > _MOST_FIELDS:
        return []
    values = list(fields.values() if isinstance(fields, dict) else fields)
    return [ticket for value in values for ticket in _tickets_in(value, depth - 1)]
