"""An HTTP answer as the fast path and Quart both take it, and the status for each error."""

import json
from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

import msgspec

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.tensors import Data
from tercet.server.net.memory import ResponseClaim

JSON = (("Content-Type", "application/json"),)
EVENTS = (
    ("Content-Type", "text/event-stream; charset=utf-8"),
    ("Cache-Control", "no-cache"),
    ("X-Accel-Buffering", "no"),  # Otherwise nginx holds events back until its buffer is full.
)

# Triton answers 400 for any code that is not here.
_STATUSES = {
    Code.INTERNAL: 500,
    Code.NOT_FOUND: 404,
    Code.UNAVAILABLE: 503,
    Code.UNSUPPORTED: 501,
    Code.DEADLINE_EXCEEDED: 504,
}


class Headers(dict[bytes, bytes]):
    """A request's headers, by their names in lower case."""

    query = b""  # The routes that read the URL's query string set this.

    def __init__(self, sent: Sequence[tuple[bytes, bytes]]) -> None:
        super().__init__({name.lower(): value for name, value in sent})
        self.sent = sent  # These are spelt as the client spelt them.


class Reply(msgspec.Struct, frozen=True):
    status: int
    body: bytes = b""
    headers: tuple[tuple[str, str], ...] = JSON
    rest: Sequence[Data] = ()  # The body goes on in these parts, which are too large to join.
    claim: ResponseClaim | None = None  # Its sender releases it.

    @property
    def size(self) -> int:
        return len(self.body) + sum(map(len, self.rest))


class EventStream(NamedTuple):
    status: int
    events: AsyncGenerator[bytes, None]


class HttpError(InferenceError):
    """An error for which HTTP has a better status than its code would give."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def status_of(code: Code) -> int:
    return _STATUSES.get(code, 400)


def error_body(message: str) -> bytes:
    return json.dumps({"error": shortened(message)}, separators=(",", ":")).encode()


def shortened(message: str) -> str:
    """Cut the middle out of a long error, which may quote a great deal that the client sent."""
    return message if len(message) <= 8200 else f"{message[:4096]} ... {message[-4096:]}"


def error_reply(error: InferenceError) -> Reply:
    status = error.status if isinstance(error, HttpError) else status_of(error.code)
    return Reply(status, error_body(error.message))


def health_reply(key: str, *, healthy: bool = True) -> Reply:
    """Triton sends no body, but KServe's client reads one."""
    return Reply(200 if healthy else 400, f'{{"{key}":{str(healthy).lower()}}}'.encode())
