"""Make the test's process stop threads and frameworks as a host does, and undo that afterwards."""

import queue
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import trio

from tercet.model_repo.backends.triton import custom_metrics
from tercet.model_repo.host import frameworks, imports, inspection, threads
from tercet.model_repo.host.session import Session

_WRAPPED = (
    threading.Thread,
    threading.Event,
    ThreadPoolExecutor,
    Future,
    queue,
    queue.Queue,
    trio.to_thread,
)


@contextmanager
def as_a_host(session: Session) -> Iterator[None]:
    """A model that loads inside this block finds a current session, and so wraps its threads."""
    with ExitStack() as undo:
        undo.enter_context(patch.object(Session, "current", session))
        undo.enter_context(patch.object(inspection, "_models", []))
        # The thread that reports a model's metrics would outlive the session.
        undo.enter_context(patch.object(custom_metrics, "_unstarted", threading.Semaphore(0)))
        undo.callback(threads.follow_threads.cache_clear)
        for owner in _WRAPPED:
            undo.callback(_restore, owner, dict(vars(owner)))
        undo.callback(_release_frameworks, session)
        yield


def _restore(owner: object, before: dict[str, Any]) -> None:
    for name, value in before.items():
        if vars(owner).get(name) is not value:
            setattr(owner, name, value)


def _release_frameworks(session: Session) -> None:
    on_stopping, session.on_stopping = session.on_stopping, None
    if on_stopping is None:
        return
    on_stopping(False)
    sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, imports._Finder)]
    if (owner := getattr(sys.modules.get("onnxruntime"), "InferenceSession", None)) is not None:
        for name in frameworks._RUN_METHODS:
            method = getattr(owner, name)
            setattr(owner, name, getattr(method, "__wrapped__", method))
