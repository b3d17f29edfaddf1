"""Reads, decompresses and parses requests' bodies, within their limits and the memory budget."""

import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
import trio

from tercet.scheduler.tensors import Data
from tercet.server.http.parser_pool import JsonParserPool
from tercet.server.http.replies import Headers, HttpError
from tercet.server.net import compression
from tercet.server.net.memory import Claim, Memory, RequestBudget, http_share
from tercet.server.net.offload import convert

T = TypeVar("T")

MAX_HEAD_SIZE = 64 << 10
MAX_HEAD_LINES = 512
HEAD_END = re.compile(rb"\n\r?\n")
READ_TIMEOUT = 60  # The next piece of a request that has begun may take this long.
_HUGE_JSON = 512 << 10  # Parsing more would hold the GIL for ten milliseconds.


class Received(msgspec.Struct, gc=False):
    """The only reference to a request's body, so that it can go while its request waits."""

    headers: Headers
    body: Data
    claim: Claim

    def drop_body(self, kept: int = 0) -> None:
        """Free the body, but go on counting `kept` bytes that the model's budget leaves out."""
        self.body = b""
        if kept < self.claim.size:
            self.claim.resize(kept)


class Bodies:
    def __init__(
        self, max_size: int, max_json_size: int, memory: Memory, parsers: JsonParserPool
    ) -> None:
        self.max_json_size = max_json_size
        self.requests = RequestBudget(http_share(max_size), memory.requests)
        self.responses = memory.responses
        self._max_size = max_size
        self._parsers = parsers

    def check_size(self, size: int, what: str = "request body") -> None:
        if size > self._max_size:
            raise HttpError(
                f"{what} exceeds the maximum allowed input size of {self._max_size} bytes. "
                "Use --http-max-input-size to increase the limit.",
                413,
            )

    async def read(self, next_piece: Callable[[], Awaitable[int | None]], claim: Claim) -> None:
        """Call `next_piece` until it returns None, and hold the sizes it returns to the limits."""
        while True:
            with trio.move_on_after(READ_TIMEOUT) as timeout:
                piece = await next_piece()
            if timeout.cancelled_caught:
                raise HttpError(f"the request body stalled for {READ_TIMEOUT} seconds", 408)
            if piece is None:
                return
            self.check_size(claim.size + piece)
            claim.resize(claim.size + piece)

    async def decompress(self, sent: Received, limit: int | None = None) -> None:
        """Replace the body, if it is compressed. Raises `InferenceError`.

        `limit` is a route's own. The body is cut a little past it, for the route to refuse.
        """
        encoding = sent.headers.get(b"content-encoding", b"").decode("latin-1").strip().lower()
        if encoding in ("", "identity"):
            return
        if encoding not in compression.ENCODINGS:
            raise HttpError(f"Unsupported compression type {encoding!r}: use gzip or deflate", 415)
        most = self._max_size if limit is None else min(limit, self._max_size)
        try:
            sent.body = await compression.inflate(sent.body, encoding, most, sent.claim)
        except ValueError as error:
            raise HttpError(f"the request body is not valid {encoding}: {error}", 400) from None
        self.check_size(len(sent.body), "decompressed request body")
        sent.claim.resize(min(len(sent.body), sent.claim.size))

    async def parse(
        self, sent: Received, size: int, function: Callable[..., T], *args: object
    ) -> T:
        """Call a parser of `size` bytes of the body's JSON, where it holds up no other request.

        That may be another process, so its result must not have many objects.
        """
        if size > _HUGE_JSON:
            return await self._parsers.run(len(sent.body), sent.claim, function, *args)
        # The rest is binary data, which is at most copied.
        return await convert(size + len(sent.body) // 256, function, *args)
