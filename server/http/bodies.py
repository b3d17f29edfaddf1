"""The limits on bodies, the same on both lanes."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import trio

from tercet.scheduler.tensors import Data
from tercet.scheduler.tokens import ByteBudget
from tercet.server import compression
from tercet.server.http.replies import HttpError

Body = TypeVar("Body", bound=Data)

MAX_HEAD_SIZE = 64 << 10
READ_TIMEOUT = 60  # For the next piece of a request that has begun.
IDLE_TIMEOUT = 600  # For the next request.
LONG_JSON = 64 << 10  # To read or write more takes a millisecond, and is done off the event loop.
_LEAST_BUDGET = 64 << 20


class Bodies:
    def __init__(self, max_size: int, max_json_size: int) -> None:
        self.max_json_size = max_json_size
        self._max_size = max_size
        self._arriving = ByteBudget(max(4 * max_size, _LEAST_BUDGET))
        self._unsent = 0

    @contextmanager
    def sending(self, size: int) -> Iterator[None]:
        """Count a reply, whose request has been released, while its client reads it."""
        self._unsent += size
        try:
            yield
        finally:
            self._unsent -= size

    def check_unsent(self) -> None:
        if self._unsent > (limit := self._arriving.limit):
            raise HttpError(f"over {limit} bytes of replies are waiting to be read: try again", 503)

    def check_size(self, size: int, what: str = "request body") -> None:
        if size > self._max_size:
            raise HttpError(
                f"{what} exceeds the maximum allowed input size of {self._max_size} bytes. "
                "Use --http-max-input-size to increase the limit.",
                413,
            )

    async def read(self, next_piece: Callable[[], Awaitable[int | None]]) -> None:
        """The caller gathers pieces, giving each one's size, until None. Raises `HttpError`."""
        size = 0
        try:
            while True:
                with trio.move_on_after(READ_TIMEOUT) as timeout:
                    piece = await next_piece()
                if timeout.cancelled_caught:
                    raise HttpError(f"the request body stalled for {READ_TIMEOUT} seconds", 408)
                if piece is None:
                    return
                self.check_size(size + piece)
                if not self._arriving.try_take(piece, own=size):
                    limit = self._arriving.limit
                    raise HttpError(f"over {limit} bytes of bodies are arriving: try again", 503)
                size += piece
        finally:
            self._arriving.give_back(size)

    def decoded(self, body: Body, content_encoding: bytes) -> Body | bytes:
        encoding = content_encoding.decode("latin-1").strip().lower()
        if encoding in ("", "identity"):
            return body
        if encoding not in compression.ENCODINGS:
            raise HttpError(f"Unsupported compression type {encoding!r}: use gzip or deflate", 415)
        try:
            plain = compression.decompress(body, encoding, self._max_size)
        except ValueError as error:
            raise HttpError(f"the request body is not valid {encoding}: {error}", 400) from None
        self.check_size(len(plain), "decompressed request body")
        return plain
