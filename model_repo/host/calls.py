"""Track which call of the model the running code works for, and decide whether it must stop.

Code is stopped only if every request of its call was cancelled, and if it surely works for that
call alone. Leaving a request's thread running wastes time, but stopping a background loop would
break the model for every later caller, so a thread that may be one is left alone.
"""

import sys
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple

from tercet.model_repo.host import inspection
from tercet.model_repo.host.backend import Backend
from tercet.model_repo.host.cleanup import in_cleanup
from tercet.model_repo.host.interrupts import Stopped
from tercet.model_repo.host.session import Session, Work


class Runner:
    """Code that works for requests: a call of the model, or a thread or task that one started."""

    call: "ModelCall | None" = None  # It is None on the call itself, which would be a cycle.
    parent: "Runner | None" = None
    job_ids: Sequence[int] = ()
    thread = 0  # The id of the thread that it runs in.
    cleanup = False  # Clean-up code started it.
    ended = False
    waiting = 0  # It is in this many waits that end when a thread of its call is stopped.
    wake: Callable[[], object] | None = None  # Any thread may call this to cancel its task.
    on_asyncio = False

    def model_call(self) -> "ModelCall | None":
        """Return the call that this works for, unless it looks like a background loop."""
        return None

    def is_awaited(self) -> bool:
        return False

    def is_shielded(self) -> bool:
        """Whether the running code is under a Trio shield."""
        return False

    def may_stop(self) -> bool:
        """Whether its call is cancelled, and a stop would leave no one waiting for it."""
        return False


class _Local(threading.local):
    runner: Runner | None = None


serving: ContextVar[Runner | None] = ContextVar("serving", default=None)
local = _Local()
holding: set["Spawned"] = set()  # Each of these holds back the release of its call's works.


def current_runner() -> Runner | None:
    # A thread's own runner comes before the context that it inherited from its parent.
    found, own = serving.get(), local.runner
    return own if own is not None and (found is None or found is own.parent) else found


class Death(NamedTuple):
    """The exception that ended one of a call's threads, and what others may be waiting on."""

    error: BaseException
    channels: list[object]
    works: list[Work]  # No one else will answer these.


class ModelCall(Runner):
    """One call of the model. The code in its `with` block works for these works."""

    spawned: Collection["Spawned"] = ()
    death: Death | None = None
    shared_queues: Collection[int] = ()  # Threads that are left alone take from these queues.

    def __init__(self, backend: Backend, session: Session, works: list[Work]) -> None:
        self.backend = backend
        self.session = session
        self.works = works

    def __enter__(self) -> None:
        self.ended = False
        self.thread = threading.get_ident()
        self._token = serving.set(self)
        for work in self.works:
            if not work.filler:
                work.call = self
                if work.cancelled:
                    self.session.check_stops()

    def __exit__(self, *exc_info: object) -> None:
        serving.reset(self._token)
        self.ended, self.wake = True, None
        if self.spawned or self.death:
            for spawned in self.spawned:
                if spawned.model_call() is None:
                    spawned.let_go()
            self.settle()

    @property
    def cancelled(self) -> bool:
        return all(work.cancelled for work in self.works)

    def model_call(self) -> "ModelCall":
        return self

    def is_awaited(self) -> bool:
        return True

    def may_stop(self) -> bool:
        # A decoupled `execute` may also be working for requests that an earlier one left open.
        return not self.ended and self.cancelled and not self.session.has_unattended_work

    def settle(self) -> None:
        """Act on the end of the call or of one of its threads."""
        with self.session.lock:
            if self.ended and not self.spawned and (death := self.death):
                self.death = None
                if unanswered := [work for work in death.works if not work.closed]:
                    self.backend.fail(self.session, unanswered, death.error)
            if self.cancelled:
                self.session.check_stops()


class Spawned(Runner):
    """A thread, a job in a thread pool or an asyncio task, which a call's code started."""

    call: ModelCall | None
    parent: Runner
    handle: Any = None  # This is its thread, future or task.
    joined = False  # Its call waits for it to end, so it is no background loop.
    has_result = False  # A future or a task passes its exception to whoever waits for it.
    for_asyncio = False  # Code on an asyncio loop submitted it, as `asyncio.to_thread` does.
    _source: object = None  # It last took from this queue.
    clock: int | None = None  # This clock counts its thread's CPU time.

    def __init__(self, parent: Runner, function: object, arguments: Iterable[object] = ()) -> None:
        self.parent = parent
        self.cleanup = is_cleaning_up(parent, sys._getframe(1))
        self._function = function
        self._code, self._given = inspection.split_call(function, arguments)
        self.call = call = parent if isinstance(parent, ModelCall) else parent.call
        if call is None:
            # A timer that starts the next would otherwise keep all those before it.
            self.parent, self.job_ids = Runner(), parent.job_ids
            return
        with call.session.lock:
            if call.death and not call.cancelled:  # The model has dealt with it, and tries again.
                call.death = None
            call.spawned = {*call.spawned, self}
            call.session.hold(call.works)
            holding.add(self)

    def model_call(self) -> ModelCall | None:
        if self.call is None or self.cleanup or self._works():
            return self.call
        if not self.parent.ended and self.parent.model_call() is None:
            return None
        if self.joined or self._has_data():
            return self.call
        is_kept = self.handle is not None and id(self.handle) in inspection.kept_by_model(1)
        if is_kept or getattr(self.handle, "daemon", False):
            return None
        loops = self._code is not None and inspection.has_while_loop(self._code)
        return None if loops and not self.is_awaited() else self.call

    def is_awaited(self) -> bool:
        # Tercet adds one callback of its own. asyncio offers no public way to count them.
        callbacks = getattr(self.handle, "_callbacks", getattr(self.handle, "_done_callbacks", ()))
        return self.joined or (len(callbacks or ()) > 1 and self.parent.is_awaited())

    def may_stop(self) -> bool:
        call, parent = self.call, self.parent
        if call is None or not call.cancelled:
            return False
        # A parent that polls for this thread's result would wait for ever.
        noticed = self.joined or parent.ended or parent.waiting or parent.on_asyncio
        noticed = noticed or (self.for_asyncio and self.is_awaited())
        feeds_others = any(id(item) in call.shared_queues for item in self._given)
        return bool(noticed) and not feeds_others and self.model_call() is not None

    def take_from(self, source: object) -> None:
        """Note that it takes from a queue, as a loop does that serves one request after another."""
        if (call := self.call) is None or self.joined or self.cleanup or source is self._source:
            return
        self._source = source
        if works := self._works():
            self.job_ids = [work.job_id for work in works]  # Its child calls stay theirs.
        is_calls_own = works or any(map(inspection.is_streamer, self._given))
        if not is_calls_own or id(source) in inspection.kept_by_model(1):
            call.shared_queues = {*call.shared_queues, id(source)}
            self.let_go()

    def die(self, error: BaseException) -> None:
        """Note the exception that ends it, and wake the code that would wait for it for ever."""
        if (call := self.model_call()) is None:
            return
        stopped = isinstance(error, Stopped)
        channels = inspection.in_use_at(error, _is_channel)
        works = call.works if stopped else [] if self.has_result else self._works()
        with call.session.lock:
            earlier = call.death or Death(error, [], [])
            call.death = Death(error, earlier.channels + channels, earlier.works + works)
        is_async = any(not isinstance(c, (*inspection.QUEUES, threading.Event)) for c in channels)
        if (is_async or (stopped and not self.has_result)) and not self.is_awaited():
            runner: Runner | None = self.parent
            while runner is not None:
                if (wake := runner.wake) is not None:
                    if unanswered := [work for work in call.works if not work.closed]:
                        call.backend.fail(call.session, unanswered, error)
                    wake()
                runner = runner.parent

    def end(self) -> None:
        self.ended = self.call is not None  # What a background loop started is not the call's.
        self.let_go()

    def let_go(self) -> None:
        """Stop counting it as its call's work."""
        if (call := self.call) is None:
            return
        with call.session.lock:
            if self.call is None:
                return
            self.call = self.handle = self._function = self._source = self.wake = None
            self._given = []
            call.spawned = {*call.spawned} - {self}
            holding.remove(self)
            call.settle()
            call.session.unhold(call.works)
        call.session.flush()

    def _works(self) -> list[Work]:
        """Return the works whose requests or senders it was handed."""
        kept = inspection.kept_by_model(0)
        return inspection.works_in([self._function, *self._given], 3, kept)

    def _has_data(self) -> bool:
        data = set(map(id, filter(inspection.is_data, self._given)))
        return bool(data and data - inspection.kept_by_model(1))


def _is_channel(kind: type) -> bool:
    """Whether it is a queue or an event, or one of asyncio's queues or Trio's channels."""
    is_async = hasattr(kind, "send_nowait") or kind.__module__ == "asyncio.queues"
    return is_async or issubclass(kind, (*inspection.QUEUES, threading.Event))


class Origin(NamedTuple):
    job_ids: Sequence[int] = ()
    cleanup: bool = False


def current_origin() -> Origin:
    """Return the jobs that the running code works for, and whether it is cleaning up after them."""
    if (runner := current_runner()) is None:
        return Origin()
    call = runner.model_call()
    job_ids = runner.job_ids if call is None else [work.job_id for work in call.works]
    return Origin(job_ids, bool(job_ids) and is_cleaning_up(runner, sys._getframe()))


def is_cleaning_up(runner: Runner, frame: FrameType | None) -> bool:
    return runner.cleanup or in_cleanup(frame) or runner.is_shielded()


def raise_if_cancelled() -> None:
    """Stop the calling code if every request that it works for has been cancelled.

    It raises a `BaseException`, which the model should let pass. It does nothing in a `finally`
    block, under a Trio shield, in a background thread, or outside a model.
    """
    runner = current_runner()
    if runner is not None and runner.may_stop() and not is_cleaning_up(runner, sys._getframe()):
        raise Stopped
