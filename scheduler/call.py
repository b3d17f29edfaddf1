"""One request, from admission to release.

A call is first *answered*, exactly once, and then *released*, when its work has really stopped.
A cancel answers at once, and reaches the waiting line, the instance and every child before it
returns. So no other task can see a cancelled call that might still be submitted.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import trio

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.events import Event, Kind
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.policies import Moment
from tercet.scheduler.spec import QueuePolicy
from tercet.scheduler.statistics import Cause, Reason, RecentCancel
from tercet.scheduler.validation import reshape_outputs

if TYPE_CHECKING:
    from tercet.scheduler.deadlocks import Brood
    from tercet.scheduler.model import Model

# How far a stream may run ahead of its reader. One oversized response always passes.
WINDOW = 16
WINDOW_BYTES = 4 << 20
# What is added, once, when a stream would otherwise wait for itself: see `stalls`.
SPILL = 65536
SPILL_BYTES = 32 << 20

_SHOWN_ID = 256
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
    """The caller's handle: leaving its `with` block cancels whatever is unfinished.

    Read it with `result`, or with `async for`, whose last response is the final one.
    """

    # What few calls set stands here, so that most pay nothing for it.
    cause: Cause | None = None
    started_at: float | None = None
    cancelled_at: float | None = None
    unread_since: float | None = None
    recent: RecentCancel | None = None
    time_after = 0.0  # With a deadline: how long the steps after this one are likely to take.
    spilled = False
    deserted = False  # Its caller has left, but the cancel policy has not stopped it.
    moves = 0  # On a root: goes up whenever anything in its tree does.
    cache_key: bytes | None = None  # Where its response is to be kept.
    attempts = 1
    has_streamed = False
    depth = 0  # How many times a model has called a model, on the way from the root to here.
    brood: Brood | None = None  # The calls that its model has made for it.
    owners: Sequence[Call] = ()  # On a model's call: the requests that it was made for.
    on_cancel: tuple[Callable[[Call, float], None], ...] = ()  # Each gets the call and the time.
    on_response: Callable[[Response], None] | None = None  # Sees each one before it is read.
    _is_released = False
    _on_release: trio.Event | None = None
    _has_failed = False
    _has_ended = False
    _has_response: trio.Event | None = None
    _has_room: trio.Event | None = None

    def __init__(
        self,
        model: Model,
        request: Request,
        batch_size: int,
        parent: Call | None = None,
        deadline: float = math.inf,
        window: int = WINDOW,
        ordered: bool = False,
        cleanup: bool = False,
    ) -> None:
        self.number = model.runtime.admitted = model.runtime.admitted + 1
        self.model = model
        self.request = request
        self.batch_size = batch_size
        self.parent = parent
        # Part of a sequence or a stream, so that no queue order may move it.
        self.ordered = ordered or bool(request.parameters.get("sequence_id"))
        self.children: dict[Call, None] = {}
        self.admitted_at = model.runtime.now()
        self.deadline = deadline
        # A model made it to undo its work, so of its parent's cancels only a shutdown reaches it.
        self.cleanup = cleanup
        if parent is not None:
            self.deadline = deadline if cleanup else min(deadline, parent.deadline)
            self.depth = parent.depth
        self._own_deadline = deadline
        # An ensemble's steps have windows of their own, and its credit needs no round trip.
        self.room = 1 if model.spec.steps else window
        self.room_bytes = WINDOW_BYTES
        self._responses: deque[Response] = deque()  # Bounded by the room that it has granted.

    @cached_property
    def scope(self) -> trio.CancelScope:
        """Most calls never need one."""
        if self.in_sequence:  # It may outlive its parent's scope, as `leave_children` decides.
            return trio.CancelScope(deadline=self.deadline, shield=self.parent is not None)
        return trio.CancelScope(deadline=self._own_deadline)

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
    def in_sequence(self) -> bool:
        """Whether to cancel it would end a sequence that has other requests."""
        sequencing = self.model.spec.sequencing
        return sequencing is not None and not sequencing.iterative

    @property
    def ends_sequence(self) -> bool:
        """A cancel ends the request's sequence, but another step's error does not."""
        return self.cancelled_at is not None and self.cause is not Cause.SIBLING_FAILED

    @property
    def exhausted(self) -> bool:
        """Whether it has succeeded, and has at most the end of its stream left to read."""
        return self.cause is Cause.DONE and all(response.empty for response in self._responses)

    @property
    def unread_bytes(self) -> int:
        return sum(response.size for response in self._responses)

    @property
    def full(self) -> bool:
        """Whether the model has to wait before it sends more."""
        return self.cause is None and (self.room <= 0 or self.room_bytes <= 0)

    @property
    def overdue(self) -> bool:
        return self.deadline != math.inf and self.deadline <= trio.current_time()

    @property
    def awaited(self) -> bool:
        """Whether its caller is waiting for its next response."""
        return self._has_response is not None and not self._has_response.is_set()

    @property
    def shown_id(self) -> str:
        """The client's id, which may be of any length, as logs and pages keep it."""
        return self.request.id[:_SHOWN_ID]

    @property
    def priority(self) -> int:
        return int(self.request.parameters.get("priority", 0))

    def queue_timeout(self, policy: QueuePolicy) -> float:
        asked = int(self.request.parameters.get("timeout", 0)) / 1e6 if policy.allow_override else 0
        return min(policy.timeout, asked or math.inf) or math.inf

    def tree(self) -> Iterator[Call]:
        yield self
        for child in self.children:
            yield from child.tree()

    def note(self, kind: Kind, **details: Any) -> None:
        """Record an event. Callers on the common path check first that anyone is listening."""
        runtime = self.model.runtime
        if runtime.record is not None:
            time = round(trio.current_time() - runtime.opened_at, 6)
            parent = None if self.parent is None else self.parent.number
            runtime.record(Event(time, kind, self.number, parent, self.model.spec.name, **details))

    def reconsider(self, moment: Moment) -> None:
        """If the caller has left, cancel this request now, should the policy say so."""
        policy = self.model.runtime.cancel_policy
        if self.deserted and (policy is None or policy.stops(moment, self, trio.current_time())):
            self.cancel(Cause.CLIENT_LEFT)

    # The caller's side.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self.cause is not None:
            return
        self.deserted = True
        self.reconsider(Moment.LEFT)
        if self.cause is None:
            self.note(Kind.DESERTED)
            self._discard_responses()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Response:
        if self._has_ended:
            await trio.lowlevel.checkpoint()
            raise StopAsyncIteration
        if self._responses:
            await trio.lowlevel.checkpoint()
        while not self._responses:
            self._has_response = trio.Event()
            await self._has_response.wait()
        response = self._responses.popleft()
        if response.final:
            self._has_ended = True
        elif self.cause is None:
            self._note_backlog()
            self._grant(1, response.size)
        return response

    async def result(self) -> Response:
        """The one response of a model that is not decoupled. Raises `InferenceError`."""
        response = await self.__anext__()
        if response.error is not None:
            response.raise_error()
        return response

    async def sole_result(self) -> Response:
        """The response of a stream that turns out to have just one. Raises `InferenceError`."""
        responses: list[Response] = []
        while len(responses) < 2 and not self._has_ended:
            if not (response := await self.result()).empty:
                responses.append(response)
        if len(responses) != 1:
            raise InferenceError(
                f"model '{self.model.spec.name}' gave {'several' if responses else 'no'} "
                "responses, and this call takes exactly one: read it as a stream"
            )
        return responses[0]

    def cancel(self, cause: Cause, detail: str = "") -> None:
        if self.cause is None:
            message, code = _CANCELS[cause]
            self.cancelled_at = trio.current_time()
            self._responses.clear()
            if self.parent is None:
                self.recent = RecentCancel(
                    self.number, self.shown_id, self.model.spec.name, cause, self.cancelled_at
                )
                self.model.runtime.recent_cancels.append(self.recent)
            failure = Response.failure(f"{message}{detail} (model '{self.model.spec.name}')", code)
            self._abandon(failure, cause, Reason.CANCELED)
            for callback in self.on_cancel:
                callback(self, self.cancelled_at)
        elif self.children or self.parent is not None:  # Its model may go on calling others.
            self.scope.cancel()
            self.leave_children(cause)

    def miss_deadline(self, detail: str = "") -> None:
        self.deadline_owner.cancel(Cause.DEADLINE, detail)

    async def wait_until_released(self) -> None:
        if self._is_released:
            await trio.lowlevel.checkpoint()
        else:
            if self._on_release is None:
                self._on_release = trio.Event()
            await self._on_release.wait()

    # The model's side.

    def respond(self, response: Response) -> None:
        """Pass a response on, unless the call has been answered."""
        if self.cause is not None:
            return
        if response.error is not None:
            self._has_failed = True
        elif self.model.reshapes and response.outputs:
            response.outputs = reshape_outputs(self.model.spec, response.outputs)
        if self.model.runtime.record is not None and not response.empty:
            self.note(Kind.RESPONSE, bytes=response.size)
        if response.final:
            cause = Cause.ERROR if self._has_failed else Cause.DONE
            if self.cache_key is not None and cause is Cause.DONE:
                self.model.runtime.cache.put(self.cache_key, response)
            self._answer(response, cause, Reason.BACKEND)
            return
        self.has_streamed = True
        self.room -= 1
        self.room_bytes -= response.size
        self._deliver(response)
        if self.deserted:
            self._discard_responses()
        elif self.unread_since is None:
            self._note_backlog()

    def recall(self, response: Response) -> None:
        """Answer with what the cache holds, in place of starting."""
        self.note(Kind.CACHED)
        self.note(Kind.RESPONSE, bytes=response.size)
        self.batch_size = 0  # As in Triton, it counts as no inference.
        self._answer(response, Cause.DONE, Reason.BACKEND)

    def fail(self, message: str, code: Code, reason: Reason = Reason.OTHER) -> None:
        """Answer with an error, after the responses so far, and stop the work."""
        if self.cause is None:
            self._abandon(Response.failure(message, code), Cause.ERROR, reason)

    def expire(self, model: str) -> None:
        message = f"Request timeout expired in the queue of model '{model}'"
        self.fail(message, Code.UNAVAILABLE, Reason.REJECTED)

    async def wait_for_room(self) -> None:
        while self.full:
            self._has_room = trio.Event()
            await self._has_room.wait()

    def mark_released(self) -> None:
        self._is_released = True
        if self._on_release is not None:
            self._on_release.set()

    def leave_children(self, cause: Cause | None) -> None:
        """Hand each child to another request that it was made for, or else cancel it."""
        # A caller who leaves after reading the error changes nothing.
        has_failed = self.cause in (Cause.ERROR, Cause.SIBLING_FAILED)
        has_failed = has_failed and cause is not Cause.SHUTDOWN
        for child in list(self.children):
            present = [s for s in child.owners if s.cause is None and s.model.can_owner(s)]
            if child.cleanup and cause is not Cause.SHUTDOWN:
                continue
            if present and child.cause is None:
                del self.children[child]
                child.parent = heir = max(present, key=lambda owner: owner.deadline)
                heir.children[child] = None
                child.owners = present
                child.note(Kind.ADOPTED)
            elif has_failed and child.in_sequence and child.cause is None:
                # The child runs to its end, because to cancel it would end its sequence.
                if not child.owners:  # It is a step, and nothing reads it any more.
                    child.deserted = True
                    child._discard_responses()
            elif cause is not None:
                child.cancel(cause)

    def open_window(self) -> None:
        """For a call that was admitted with none."""
        self._grant(WINDOW, 0)

    def spill(self) -> None:
        self.spilled = True
        self.root.moves += 1
        self._grant(SPILL, SPILL_BYTES)

    def _deliver(self, response: Response) -> None:
        self._responses.append(response)
        if self.on_response is not None:
            self.on_response(response)
        if self._has_response is not None:
            self._has_response.set()

    def _discard_responses(self) -> None:
        while self._responses:
            self._grant(1, self._responses.popleft().size)
        self._note_backlog()

    def _grant(self, count: int, size: int) -> None:
        self.room += count
        self.room_bytes += size
        self.model.credit(self, count, size)
        if self._has_room is not None:
            self._has_room.set()

    def _note_backlog(self) -> None:
        self.root.moves += 1
        if self._responses and self.cause is None:
            self.unread_since = trio.current_time()
            self.model.runtime.stalls.watch(self)
        else:
            self.unread_since = None
            self.model.runtime.stalls.forget(self)

    def _abandon(self, response: Response, cause: Cause, reason: Reason) -> None:
        self.note(Kind.CANCELLED, cause=cause)
        self._answer(response, cause, reason)
        self.scope.cancel()
        self.model.withdraw(self)
        self.leave_children(Cause.SIBLING_FAILED if cause is Cause.ERROR else cause)

    def _answer(self, response: Response, cause: Cause, reason: Reason) -> None:
        self.cause = cause
        if self.model.runtime.record is not None:
            self.note(Kind.ANSWERED, cause=cause)
        if self.unread_since is not None:
            self._note_backlog()
        self._deliver(response)
        counters = self.model.counters
        counters.outcomes[cause] += 1
        counters.last_answer = now = self.model.runtime.now()
        if cause is Cause.DONE:
            started_at = now if self.started_at is None else self.started_at
            counters.inferences += self.batch_size
            counters.request_seconds += now - self.admitted_at
            counters.queue_seconds += started_at - self.admitted_at
            counters.compute_seconds += now - started_at
        else:
            counters.failures[reason] += 1
            counters.failure_seconds += now - self.admitted_at
