"""Parses a completion's body, within the limits on what a process may hold."""

from collections.abc import Callable
from typing import TypeVar

from tercet.scheduler.limits import ByteBudget
from tercet.server.http.middleware import Exchange
from tercet.server.net.offload import convert, offload
from tercet.server.openai.errors import ApiError
from tercet.server.openai.msgpack_body import MSGPACK_HEADER, as_json
from tercet.server.settings.fields import Settings

T = TypeVar("T")

# Parsing holds the GIL, and the event loop uses all that it gives, so both must be bounded.
_MAX_BYTES = 16 << 20
# Two or three bytes of JSON can become a Python object, so a body's size does not tell its cost.
_MAX_VALUES = 300_000
_VALUE_BYTES = 128
_MSGPACK_COST = 64  # Counting its values takes this many times longer than `offload` expects.


class BodyReader:
    def __init__(self, settings: Settings) -> None:
        self._max_size = settings.http_max_json_size
        self._budget = ByteBudget(settings.max_request_bytes)

    async def read(self, path: str, exchange: Exchange, parse: Callable[[str, bytes], T]) -> T:
        """Parse the body, and count it against the budget until its exchange ends."""
        size = self._checked_size(exchange.body)
        if exchange.headers.get(MSGPACK_HEADER) == b"1":
            exchange.body = await offload(_MSGPACK_COST * size, as_json, exchange.body, _MAX_VALUES)
            size = self._checked_size(exchange.body)
        if (values := await offload(size, _count_values, exchange.body)) > _MAX_VALUES:
            raise ApiError(f"the body has over {_MAX_VALUES} commas and opening brackets", 413)
        cost = 2 * size + _VALUE_BYTES * values  # The body is held both as it was sent and decoded.
        if not self._budget.try_take(cost):
            limit = f"{self._budget.limit} bytes (--max-request-bytes)"
            raise ApiError(f"the bodies of the requests here would exceed {limit}: try again", 503)
        exchange.lifetime.callback(self._budget.give_back, cost)
        exchange.claim.resize(0)
        try:
            return await convert(size, parse, path, exchange.body)
        finally:
            exchange.drop_body()

    def _checked_size(self, body: bytes) -> int:
        if len(body) > self._max_size:
            raise ApiError(f"the body exceeds {self._max_size} bytes (--http-max-json-size)", 413)
        if len(body) > _MAX_BYTES:
            raise ApiError(f"the body exceeds {_MAX_BYTES} bytes", 413)
        return len(body)


def _count_values(body: bytes) -> int:
    return sum(body.count(mark) for mark in b",[{")
