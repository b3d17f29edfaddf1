"""The account of the memory that the ports hold for their clients.

A request's bytes are in `requests` from their arrival until a model admits them, and then in that
model's own budget. A response's are in `responses` until they are written or dropped. A request
that does not fit is refused. A response exists already, so it always fits, but its model is paused.
Only the event loop's thread may use the account.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import trio

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.model import Model

LEAST_BUDGET = 64 << 20
_SMALL = 64 << 10
_RESERVE = 8 << 20  # Small requests may pass the limit by this, so large ones cannot shut them out.
_STALLED = 1  # A reader has stalled if it has taken nothing for this many seconds.
_STRICT_TIMEOUTS = 10  # How long the budget stays strict, in slow-reader timeouts.


class Memory:
    def __init__(
        self,
        limit: int = LEAST_BUDGET,
        response_limit: int | None = None,
        slow_reader_timeout: float = math.inf,
    ) -> None:
        self.requests = RequestBudget(limit)
        self.responses = ResponseBudget(response_limit or limit, slow_reader_timeout)


def http_share(max_input_size: int) -> int:
    return max(4 * max_input_size, LEAST_BUDGET)


class RequestBudget:
    def __init__(self, limit: int, whole: "RequestBudget | None" = None) -> None:
        """`whole` is the larger budget of which this one is a part, if there is one."""
        self.limit = limit
        self.held = 0
        self._whole = whole

    def claim(self) -> "Claim":
        """Return an empty claim for one request."""
        return Claim(self)

    def change(self, old: int, new: int) -> None:
        limit = self.limit + (_RESERVE if new <= _SMALL else 0)
        # A lone request may be larger than the budget.
        if new > old and self.held > old and self.held + new - old > limit:
            message = f"over {self.limit} bytes of requests are arriving or being parsed: try again"
            raise InferenceError(message, Code.UNAVAILABLE)
        if self._whole is not None:
            self._whole.change(old, new)
        self.held += new - old


class Claim:
    """The bytes that one request holds. Leaving its `with` block releases them."""

    def __init__(self, budget: RequestBudget) -> None:
        self.size = 0
        self._budget = budget

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self.size:
            self.resize(0)

    def resize(self, size: int) -> None:
        """Raises `InferenceError`, and changes nothing, if it grows and there is no room."""
        self._budget.change(self.size, size)
        self.size = size


class ResponseBudget:
    """While this budget is exceeded, the models that have responses in it are paused.

    Stalled readers refill the budget as fast as they time out, which could pause a model for many
    minutes. So after one reader has stalled for a whole timeout, the budget is strict for a time:
    while it is exceeded, a reader that takes nothing for a second is dropped.
    """

    def __init__(self, limit: int, slow_reader_timeout: float = math.inf) -> None:
        self.limit = limit
        self.held = 0
        self.encoded = Counter[Model | None]()  # How many claims have reserved, for each model.
        self.has_shrunk = trio.lowlevel.ParkingLot()
        self.huge: set[ResponseClaim] = set()  # Each holds over half of the limit.
        self._by_model: dict[Model, int] = {}
        self._paused_at: dict[Model, float] = {}
        self._timeout = slow_reader_timeout
        # For each wait for a reader, oldest first: when it began, and its own timeout.
        self._waits: dict[trio.CancelScope, tuple[float, float]] = {}
        self._strict_until = -math.inf
        self._is_strict = False  # It is exceeded, and `_strict_until` has not come.

    def claim(self, model: Model | None, size: int) -> "ResponseClaim":
        claim = ResponseClaim(self, model)
        claim.resize(size)
        return claim

    def check(self, model: Model) -> None:
        """Raises `InferenceError` if a new request would wait for readers that have stalled.

        A model goes on queueing while its responses are being encoded, read or given up.
        """
        if model not in self._paused_at or not self._waits:
            return
        now, (oldest, _) = trio.current_time(), next(iter(self._waits.values()))
        self._note_wait(now - oldest)
        if not self._is_strict and now > max(oldest, self._paused_at[model]) + _STALLED:
            raise InferenceError(
                f"over {self.limit} bytes of replies are waiting to be read, so model "
                f"'{model.spec.name}' is paused: try again",
                Code.UNAVAILABLE,
            )

    @contextmanager
    def wait_for_reader(self, timeout: float) -> Iterator[trio.CancelScope]:
        """Bound one wait for a reader to take more. The scope is cancelled if it takes too long."""
        with trio.CancelScope() as scope:
            self._waits[scope] = began, _ = trio.current_time(), timeout
            self._set_deadline(scope)
            try:
                yield scope
            finally:
                del self._waits[scope]
                if not self._waits:
                    self.has_shrunk.unpark_all()
                self._note_wait(trio.current_time() - began)

    def change(self, model: Model | None, by: int) -> None:
        self.held += by
        if model is not None:
            self._by_model[model] = self._by_model.get(model, 0) + by
            if not self._by_model[model]:
                del self._by_model[model]
            if by < 0 and model in self._paused_at:  # Its readers have not stalled.
                self._paused_at[model] = trio.current_time()
        if self.held > self.limit or self._paused_at:
            self._review_pauses()
        if by < 0:
            self.has_shrunk.unpark_all()
        if self._strict_until != -math.inf:
            self._review_waits()

    def _review_pauses(self) -> None:
        due = self._by_model.keys() if self._is_exceeded() else {}.keys()
        for model in due - self._paused_at.keys():
            self._paused_at[model] = trio.current_time()
            model.pause(self._wait_for_space)
        for model in self._paused_at.keys() - due:
            del self._paused_at[model]
            model.resume(self._wait_for_space)

    async def _wait_for_space(self) -> None:
        """Wait only while some response is being encoded or written, and so is sure to leave.

        Otherwise the responses may all be waiting in order behind one that has not yet arrived.
        """
        while self._is_exceeded() and (self._waits or self.encoded):
            await self.has_shrunk.park()

    def _note_wait(self, waited: float) -> None:
        if waited >= self._timeout and self._is_exceeded():
            self._strict_until = trio.current_time() + _STRICT_TIMEOUTS * self._timeout
        self._review_waits()

    def _review_waits(self) -> None:
        is_strict = trio.current_time() < self._strict_until and self._is_exceeded()
        if is_strict != self._is_strict:
            self._is_strict = is_strict
            for scope in self._waits:
                self._set_deadline(scope)

    def _set_deadline(self, scope: trio.CancelScope) -> None:
        began, timeout = self._waits[scope]
        scope.deadline = began + (min(timeout, _STALLED) if self._is_strict else timeout)

    def _is_exceeded(self) -> bool:
        """One response, however large, leaves half of the limit to the others."""
        largest = max((claim.size for claim in self.huge), default=0)
        return self.held > self.limit and self.held - largest > self.limit // 2


class ResponseClaim:
    """The bytes that one response holds. Leaving its `with` block releases them."""

    def __init__(self, budget: ResponseBudget, model: Model | None) -> None:
        self.size = 0
        self._budget = budget
        self._model = model
        self._has_reserved = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def resize(self, size: int) -> None:
        by, self.size = size - self.size, size
        budget = self._budget
        (budget.huge.add if size > budget.limit // 2 else budget.huge.discard)(self)
        budget.change(self._model, by)

    async def reserve(self, more: int) -> None:
        """Wait until the budget has space to encode the response. Call this at most once.

        Each model may encode two responses in any case, so one stalled reader holds up nobody.
        """
        budget = self._budget
        while budget.held + more > budget.limit and budget.encoded[self._model] >= 2:
            await budget.has_shrunk.park()
        budget.encoded[self._model] += 1
        self._has_reserved = True
        self.resize(self.size + more)

    def release(self) -> None:
        if self._has_reserved:
            self._has_reserved = False
            self._budget.encoded -= Counter([self._model])
        self.resize(0)
