"""The account of the memory that the ports hold for their clients.

A request's bytes are in `requests` from their arrival until a model admits them, and then in that
model's own budget. A response's are in `responses` until they are written or dropped. A request
that does not fit is refused. A response exists already, so it always fits, and its model is paused.
Only the event loop's thread may use the account.
"""

from collections import Counter
from typing import Self

import trio

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.model import Model
from tercet.server.settings import Settings

LEAST_BUDGET = 64 << 20
_SMALL = 64 << 10
_RESERVE = 8 << 20  # Past the limit, for small requests, so that large ones cannot shut them out.
_STALLED = 1  # Seconds in which a paused model's responses have not moved.


class Memory:
    def __init__(self, limit: int = LEAST_BUDGET, response_limit: int | None = None) -> None:
        self.requests = RequestBudget(limit)
        self.responses = ResponseBudget(response_limit or limit)

    @classmethod
    def of(cls, settings: Settings) -> Self:
        limit = max(settings.max_request_bytes, LEAST_BUDGET)
        return cls(limit, min(limit, http_share(settings.http_max_input_size)))


def http_share(max_input_size: int) -> int:
    return max(4 * max_input_size, LEAST_BUDGET)


class RequestBudget:
    def __init__(self, limit: int, whole: "RequestBudget | None" = None) -> None:
        """`whole` is a budget of which this one is a share."""
        self.limit = limit
        self.held = 0
        self._whole = whole

    def claim(self) -> "Claim":
        """An empty one, for one request."""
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
    """The bytes that one request holds. To leave its `with` block releases them."""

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
    """While it is exceeded, the models that have responses in it start no more requests."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self.encoded = Counter[Model | None]()  # How many claims have reserved, for each model.
        self.has_shrunk = trio.lowlevel.ParkingLot()
        self.huge: set[ResponseClaim] = set()  # Each holds over half of the limit.
        self._by_model: dict[Model, int] = {}
        self._paused_at: dict[Model, float] = {}

    def claim(self, model: Model | None, size: int) -> "ResponseClaim":
        claim = ResponseClaim(self, model)
        claim.resize(size)
        return claim

    def check(self, model: Model) -> None:
        """Raises `InferenceError` if a new request would wait for other callers to read.

        A model that is paused only because its responses are being encoded goes on queueing.
        """
        if model in self._paused_at and (
            not self.encoded[model] or trio.current_time() > self._paused_at[model] + _STALLED
        ):
            raise InferenceError(
                f"over {self.limit} bytes of replies are waiting to be read, so model "
                f"'{model.spec.name}' is paused: try again",
                Code.UNAVAILABLE,
            )

    def change(self, model: Model | None, by: int) -> None:
        self.held += by
        if model is not None:
            self._by_model[model] = self._by_model.get(model, 0) + by
            if not self._by_model[model]:
                del self._by_model[model]
            if by < 0 and model in self._paused_at:  # Its readers have not stalled.
                self._paused_at[model] = trio.current_time()
        due = self._by_model.keys() if self._is_exceeded() else {}.keys()
        for other in due - self._paused_at.keys():
            self._paused_at[other] = trio.current_time()
            other.pause()
        for other in self._paused_at.keys() - due:
            del self._paused_at[other]
            other.resume()
        if by < 0:
            self.has_shrunk.unpark_all()

    def _is_exceeded(self) -> bool:
        """One response, however large, leaves half of the limit to the others."""
        largest = max((claim.size for claim in self.huge), default=0)
        return self.held > self.limit and self.held - largest > self.limit // 2


class ResponseClaim:
    """The bytes that one response holds. To leave its `with` block releases them."""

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
        """Wait for room in which to encode it, once.

        Each model may encode two without room, so that one stalled reader holds up nobody.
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
