"""One request, from its admission to its release.

A call is first *answered*, exactly once, and then *released*, when its work has really stopped.

A cancel is synchronous. Before `Call.cancel` returns, the call is answered, it has left its queue,
and its instance and all its children have been told. So no other task can see a cancelled call that
might still start. A scope that is cancelled from elsewhere leads to the same `Call.cancel`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import trio
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

from tercet.scheduler.children import leave_children
from tercet.scheduler.desertion import desert
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.events import Event, Kind
from tercet.scheduler.limits import Tokens
from tercet.scheduler.messages import Response
from tercet.scheduler.responses import ResponseQueue
from tercet.scheduler.state import NEXT, State
from tercet.scheduler.statistics import Cause, Reason, RecentCancel
from tercet.scheduler.validation import Prepared, reshape_outputs
from tercet.scheduler.window import WINDOW_BYTES, Window

if TYPE_CHECKING:
    from tercet.scheduler.instance_state import InstanceState
    from tercet.scheduler.model import Model

_MAX_SHOWN_ID = 256
_CANCELS = {
    Cause.CLIENT_LEFT: ("Request was cancelled: its caller left", Code.CANCELLED),
    Cause.DEADLINE: ("Deadline exceeded", Code.DEADLINE_EXCEEDED),
    Cause.SLOW_READER: ("Request was cancelled: slow reader", Code.CANCELLED),
    Cause.SIBLING_FAILED: ("Request was cancelled: another step failed", Code.CANCELLED),
    Cause.STREAM_FAILED: ("Request was cancelled: its stream failed", Code.CANCELLED),
    Cause.SEQUENCE_ENDED: ("Request was cancelled: its sequence has ended", Code.CANCELLED),
    Cause.SHUTDOWN: ("Server is stopping", Code.UNAVAILABLE),
}


class Call:
    """A request, and its caller's handle on it. Leaving its `with` block cancels it.

    Read it with `result`, or with `async for`, whose last response is the final one.
    """

    # These are seldom read, so `__init__` need not set them. Python finds the others faster.
    cancelled_at: float | None = None
    in_callers_task = False
    deserted = False  # Nothing reads its responses, but its work goes on.
    left_at: float | None = None  # When its caller left, if the engine has a cancel policy.
    ask_at: float | None = None  # When that policy wants to be asked again.
    attempts = 1
    # A model made it to undo its work, so of its parent's cancels only a shutdown reaches it.
    cleanup = False
    depth = 0  # How many times a model has called a model, on the way from the root to this call.
    owners: Sequence[Call] = ()  # If a model made this call: the requests that it was made for.
    time_after = 0.0  # With a deadline: how long the steps after this one are likely to take.
    progress = 0  # On a root: this rises whenever a stream in its tree moves.
    cache_key: bytes | None = None  # Where the response cache is to keep its response.
    recent: RecentCancel | None = None  # Its entry in the console.
    on_cancel: tuple[Callable[[Call, float], None], ...] = ()  # Each gets the call and the time.

    def __init__(
        self,
        model: Model,
        prepared: Prepared,
        tokens: Tokens,
        footprint: int,
        parent: Call | None,
        deadline: float,
        window: int,
        ordered: bool,
    ) -> None:
        """Until its release it holds one of `tokens`, and `footprint` bytes of the budget."""
        self.runtime = runtime = model.runtime
        self.number = runtime.admitted = runtime.admitted + 1
        self.admitted_at = runtime.now()
        self.state = State.ADMITTED
        self.cause: Cause | None = None  # Why it was answered, once it has been.
        self.instance: InstanceState | None = None  # It is set while the call has work there.
        self.started_at: float | None = None
        self.has_task = False  # A task is running it, or is about to.
        self.model = model
        self.request = prepared.request
        self.batch_size = prepared.batch_size
        self.tokens = tokens
        self.footprint = footprint
        self.parent = parent
        self.children: dict[Call, None] = {}
        self.deadline = deadline
        self.scope = trio.CancelScope(deadline=deadline)
        # It is part of a sequence or a stream, so no queue order may move it.
        self.ordered = ordered or bool(self.request.parameters.get("sequence_id"))
        # An ensemble's steps have windows of their own, so its own holds just one response.
        self.responses = ResponseQueue(Window(1 if model.spec.steps else window, WINDOW_BYTES))
        self._waiters: list[Task] = []

    @property
    def root(self) -> Call:
        return self if self.parent is None else self.parent.root

    @property
    def deadline_owner(self) -> Call:
        """The highest unanswered request that has this one's deadline."""
        call = self
        while (up := call.parent) and up.cause is None and up.deadline <= call.deadline:
            call = up
        return call

    @property
    def overdue(self) -> bool:
        return self.deadline != math.inf and self.deadline <= trio.current_time()

    @property
    def wants_work(self) -> bool:
        """Whether an instance is working on it, and may call other models for it."""
        return self.instance is not None and not (self.scope.cancel_called or self.overdue)

    @property
    def in_sequence(self) -> bool:
        """Whether cancelling it would end a sequence that has other requests."""
        sequencing = self.model.spec.sequencing
        return sequencing is not None and not sequencing.iterative

    @property
    def full(self) -> bool:
        """Whether its model must wait for the caller to read before it sends more."""
        return self.cause is None and self.responses.window.full

    @property
    def shown_id(self) -> str:
        """The client's id, cut to the length that logs and pages keep."""
        return self.request.id[:_MAX_SHOWN_ID]

    def tree(self) -> Iterator[Call]:
        yield self
        for child in self.children:
            yield from child.tree()

    # Its state.

    def move(self, state: State, instance: int | None = None, batch: int | None = None) -> None:
        assert state in NEXT[self.state], f"a call cannot go from '{self.state}' to '{state}'"
        self.state = state
        if self.runtime.record is not None:
            self.record(Kind(state), instance=instance, batch=batch)

    def start(self, now: float) -> None:
        self.started_at = now
        self.move(State.STARTED)

    def requeue(self) -> None:
        """Its instance has let go of it, and it is to be submitted again."""
        self.started_at = None
        self.move(State.REQUEUED if self.state is State.STARTED else State.QUEUED)

    def record(self, kind: Kind, **details: Any) -> None:
        """Write an event to the event log, if there is one."""
        runtime = self.runtime
        if runtime.record is not None:
            time = round(runtime.now() - runtime.opened_at, 6)
            parent = None if self.parent is None else self.parent.number
            runtime.record(Event(time, kind, self.number, parent, self.model.spec.name, **details))

    def notify(self) -> None:
        """Wake the tasks that are in `wait_for_change`."""
        while self._waiters:
            reschedule(self._waiters.pop())

    async def wait_for_change(self) -> None:
        self._waiters.append(task := current_task())

        def abort(_: object) -> Abort:
            self._waiters.remove(task)
            return Abort.SUCCEEDED

        await wait_task_rescheduled(abort)

    async def wait_until_released(self) -> None:
        await trio.lowlevel.checkpoint()
        while self.state is not State.RELEASED:
            await self.wait_for_change()

    def start_task(self, nursery: trio.Nursery | None = None) -> None:
        """Run the call in a task of its own, by default in the engine's nursery."""
        if not self.has_task:
            self.has_task = True
            nursery = nursery or self.runtime.nursery
            nursery.start_soon(self.model.run, self, name=self.model.spec.name)

    # The caller's side.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self.cause is None:
            self.leave()

    def leave(self) -> None:
        """Its caller has left. Cancel it, unless a cancel policy lets its work go on."""
        if self.runtime.cancel_policy is None or self.parent is not None:
            self.cancel(Cause.CLIENT_LEFT)
        else:
            desert(self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Response:
        if self.responses.has_ended:
            await trio.lowlevel.checkpoint()
            raise StopAsyncIteration
        if self.has_task:
            await self.responses.wait()
        else:
            self.has_task = self.in_callers_task = True
            await self.model.run(self)
        response = self.responses.take()
        if self.cause is None:
            self.runtime.stalls.update(self)
            self.grant(1, response.size)
        return response

    async def result(self) -> Response:
        """Return the call's only response. Raises `InferenceError`, also if a stream has more."""
        response = await self.__anext__()
        if response.final and response.error is None and not self.model.spec.decoupled:
            return response
        response.raise_error()
        found = [] if response.empty else [response]
        while len(found) < 2 and not self.responses.has_ended:
            (response := await self.__anext__()).raise_error()
            found += [] if response.empty else [response]
        if len(found) != 1:
            raise InferenceError(
                f"model '{self.model.spec.name}' gave {'several' if found else 'no'} "
                "responses, and this call takes exactly one: read it as a stream"
            )
        return found[0]

    def grant(self, count: int, size: int) -> None:
        """Let the model send `count` more responses and `size` more bytes."""
        self.responses.window.grant(count, size)
        if self.instance is not None:
            self.instance.credit(self, count, size)
        else:
            self.model.resume_stream(self)

    def discard_responses(self) -> None:
        """Drop the unread responses and all later ones, so that the model never waits."""
        self.deserted = True
        while self.responses.unread:
            self.grant(1, self.responses.take().size)
        self.runtime.stalls.update(self)

    # Cancels.

    def cancel(self, cause: Cause, detail: str = "") -> None:
        if self.cause is None:
            message, code = _CANCELS[cause]
            self.cancelled_at = now = trio.current_time()
            self.responses.unread.clear()
            name = self.model.spec.name
            if self.parent is None:
                self.recent = RecentCancel(self.number, self.shown_id, name, cause, now)
                self.runtime.recent_cancels.append(self.recent)
            failure = Response.failure(f"{message}{detail} (model '{name}')", code)
            self._abort(failure, cause, Reason.CANCELED)
            for callback in self.on_cancel:
                callback(self, now)
        elif self.children or self.parent is not None:  # Its model may go on calling others.
            self.scope.cancel()
            leave_children(self, cause)

    def miss_deadline(self, detail: str = "") -> None:
        self.deadline_owner.cancel(Cause.DEADLINE, detail)

    def cancel_for_scope(self) -> None:
        """Trio has cancelled the call's scope, or one above it. Find the cause, and cancel."""
        # An ensemble cannot finish without its step, so the whole request is cancelled.
        call, is_own_scope = self, self.scope.cancel_called
        while (up := call.parent) and up.cause is None and up.model.spec.steps:
            call, is_own_scope = up, is_own_scope or up.scope.cancel_called
        if call.overdue:
            call.miss_deadline()
        elif is_own_scope or call.in_callers_task:
            call.cancel(Cause.CLIENT_LEFT)
        else:  # The only scopes above it are the engine's.
            call.root.cancel(Cause.SHUTDOWN)

    # The model's side.

    def respond(self, response: Response) -> None:
        """Pass a response on to the caller, unless the call has been answered."""
        if self.cause is not None:
            return
        runtime = self.runtime
        if response.error is not None:
            self.responses.has_failed = True
        elif self.model.reshapes and response.outputs and self.state is not State.CACHED:
            response.outputs = reshape_outputs(self.model.spec, response.outputs)
        if runtime.record is not None and not response.empty:
            self.record(Kind.RESPONSE, bytes=response.size)
        if response.final:
            cause = Cause.ERROR if self.responses.has_failed else Cause.DONE
            if self.cache_key is not None and cause is Cause.DONE:
                runtime.cache.put(self.cache_key, response)
            self._answer(response, cause, Reason.BACKEND)
            return
        responses = self.responses
        if not responses.has_streamed:
            responses.has_streamed = True
            self.model.counters.observe_first_response(runtime.now() - self.admitted_at)
        responses.put(response)
        if self.deserted:
            self.discard_responses()
        elif len(responses.unread) == 1:
            runtime.stalls.update(self)

    def fail(self, message: str, code: Code, reason: Reason = Reason.OTHER) -> None:
        """Answer with an error, after the responses so far, and stop the work."""
        if self.cause is None:
            self._abort(Response.failure(message, code), Cause.ERROR, reason)

    def _abort(self, response: Response, cause: Cause, reason: Reason) -> None:
        self.record(Kind.CANCELLED, cause=cause)
        self._answer(response, cause, reason)
        self.scope.cancel()
        self.model.withdraw(self)
        leave_children(self, Cause.SIBLING_FAILED if cause is Cause.ERROR else cause)

    def _answer(self, response: Response, cause: Cause, reason: Reason) -> None:
        self.cause = cause
        if self.runtime.record is not None:
            self.record(Kind.ANSWERED, cause=cause)
        if self.responses.has_streamed:
            self.runtime.stalls.update(self)
        self.responses.put(response)
        self.model.counters.observe_answer(self, cause, reason, self.runtime.now())
        self.notify()
        if not self.has_task:  # Its caller may never read it, and some task must release it.
            self.start_task()
