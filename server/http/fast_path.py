"""Plain inferences and health probes, answered without Hypercorn and Quart.

Those two cost about a millisecond a request. This path takes only what is simple, and at the first
request that is not, it returns the connection with that request unread.
"""

import math
import re
from functools import lru_cache
from http import HTTPStatus
from typing import NamedTuple

import httptools
import trio

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.tensors import Data, new_buffer
from tercet.server.extensions.access import Access
from tercet.server.http.bodies import (
    HEAD_END,
    IDLE_TIMEOUT,
    MAX_HEAD_LINES,
    MAX_HEAD_SIZE,
    READ_TIMEOUT,
    Bodies,
    Received,
)
from tercet.server.http.browsers import is_browser
from tercet.server.http.inference import Inference
from tercet.server.http.replies import Headers, HttpError, Reply, error_reply, health_reply
from tercet.server.net.connection import Connection
from tercet.server.net.memory import Claim
from tercet.server.net.pacing import Pacer, TimeShare
from tercet.server.settings.restricted_apis import Api
from tercet.server.state import ServerState

_INFER = re.compile(rb"/v2/models/([\w.+@=:,~-]+)(?:/versions/(\d{1,18}))?/infer")
PROBES = (b"/v2/health/live", b"/v2/health/ready")
_NOT_SIMPLE = frozenset([b"expect", b"transfer-encoding", b"upgrade"])
_LARGE_REPLY = 64 << 10
_USUAL_HEAD = 1024
_START_SECONDS = 50e-6  # Decoding and admitting a small request takes the event loop this long.


class _Parsed:
    """What httptools finds in a request's head."""

    def __init__(self) -> None:
        self.url = b""
        self.fields: list[tuple[bytes, bytes]] = []

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.fields.append((name, value))


class _Head(NamedTuple):
    """The head of a request that the fast path takes."""

    headers: Headers
    close: bool
    model: str | None  # A probe has none.
    version: int | None = None
    length: int = 0
    is_live_probe: bool = False


def match_inference(url: bytes, headers: Headers) -> re.Match[bytes] | None:
    """Match the model and version of an HTTP/1.1 POST, if the fast path takes it."""
    if b"content-length" in headers and _NOT_SIMPLE.isdisjoint(headers) and not is_browser(headers):
        return _INFER.fullmatch(url)
    return None


def head_of(reply: Reply, *, close: bool) -> bytes:
    length = reply.size if reply.rest else len(reply.body)
    return b"%b%d\r\n\r\n" % (_head_before_length(reply.status, reply.headers, close), length)


@lru_cache(256)
def _head_before_length(status: int, headers: tuple[tuple[str, str], ...], close: bool) -> bytes:
    fields = "".join([f"{name}: {value}\r\n" for name, value in headers])
    last = "Connection: close\r\n" if close else ""
    return (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{fields}{last}Content-Length: ".encode()
    )


class FastPath:
    def __init__(
        self, inference: Inference, state: ServerState, bodies: Bodies, access: Access
    ) -> None:
        self._access = access
        self._inference = inference
        self._state = state
        self._bodies = bodies
        self._pacer = Pacer()

    async def serve(self, connection: Connection) -> bool:
        """Return True to hand the connection on, and False to close it."""
        claim = self._bodies.requests.claim()  # It is reused, since each request frees it.
        time = TimeShare(self._pacer)
        while (end := await self._read_head(connection)) is not None:
            if end and (outcome := await self._exchange(connection, end, claim, time)) is not None:
                return outcome
        return bool(connection.unread)

    async def _read_head(self, connection: Connection) -> int | None:
        """Return where the next head ends in `unread`, 0 to read again, or None to stop."""
        data = connection.unread
        if data:
            await trio.lowlevel.checkpoint()  # A long pipeline must not hold the event loop.
        elif not self._state.draining or connection.has_input():
            connection.idle = True
            connection.close_at = trio.current_time() + IDLE_TIMEOUT
            connection.is_unused = True
            data = await connection.receive_some()
            connection.idle = False
        # Some clients send a spare CRLF after a body (RFC 9112, 2.2).
        if data and not (data := data.lstrip(b"\r\n")):
            connection.unread = b""
            return 0
        connection.unread, searched = b"", 0
        while not (found := HEAD_END.search(data, searched, MAX_HEAD_SIZE)):
            if len(data) >= MAX_HEAD_SIZE or not data.startswith((b"POST /", b"GET /")):
                break
            if not searched:
                connection.close_at = trio.current_time() + READ_TIMEOUT
            connection.is_unused = True
            if not (more := await connection.receive_some()):
                return None
            searched = len(data) - 2
            data += more
        connection.close_at = math.inf
        connection.unread = data
        return found.end() if found else None

    async def _exchange(
        self, connection: Connection, end: int, claim: Claim, time: TimeShare
    ) -> bool | None:
        """Answer one request. Return None to go on, True to use Hypercorn, or False to close."""
        data = connection.unread
        head = _parse_again(data[:end]) if end <= _USUAL_HEAD else _parse(data[:end])
        if head is None:
            return True
        headers, close, model, version, length, is_live_probe = head
        if self._access.secrets and self._access.missing(
            Api.HEALTH if model is None else Api.INFERENCE, headers
        ):
            return True
        if model is None:
            connection.unread = data[end:]
            healthy = is_live_probe or self._state.is_ready()
            reply = health_reply("live" if is_live_probe else "ready", healthy=healthy)
        else:
            connection.cancel_on_eof()
            sent, is_read = Received(headers, b"", claim), False
            try:
                if len(data) >= end + length:
                    self._bodies.check_size(length)
                    sent.body, connection.unread = data[end : end + length], data[end + length :]
                else:
                    sent.body = await self._read_body(connection, end, length, claim)
                is_read = True
                time.note_read()
                if time.must_wait:  # A burst is spread over turns, so that probes pass it.
                    claim.resize(length)
                    await time.wait(0)
                time.spend(_START_SECONDS)
                reply = await self._inference.infer(model, version, sent)
            except InferenceError as error:
                reply, close = error_reply(error), close or not is_read
            finally:
                if claim.size:
                    sent.drop_body()
        close = close or self._state.draining
        try:
            if len(reply.body) < _LARGE_REPLY and not reply.rest:
                await connection.send_now(head_of(reply, close=close) + reply.body)
            else:
                for part in (head_of(reply, close=close), reply.body, *reply.rest):
                    await connection.send_all(part)
        finally:
            if reply.claim is not None:
                reply.claim.release()
        connection.survives_eof = True
        return False if close else None

    async def _read_body(
        self, connection: Connection, start: int, length: int, claim: Claim
    ) -> Data:
        self._bodies.check_size(length)
        data = connection.unread
        try:
            body = new_buffer(length)
        except MemoryError:
            raise HttpError(f"there is no room for a body of {length} bytes", 503) from None
        connection.unread, filled, counted = b"", len(data) - start, 0
        body[:filled] = data[start:]

        async def next_piece() -> int | None:
            nonlocal filled, counted
            if counted == length:
                return None
            if not (count := await connection.receive_into(body[filled:])):
                raise trio.BrokenResourceError
            filled += count
            piece, counted = filled - counted, filled
            return piece

        await self._bodies.read(next_piece, claim)
        return body.toreadonly()


def _parse(data: bytes) -> _Head | None:
    if data.count(b"\n") > MAX_HEAD_LINES:
        return None
    parsed = _Parsed()
    parser = httptools.HttpRequestParser(parsed)
    try:
        parser.feed_data(data)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        return None
    # httptools lets spare spaces and bare line feeds pass. Those are for Hypercorn to judge.
    method = parser.get_method()
    if (
        not data.startswith(b"%b %b HTTP/1.1\r\n" % (method, parsed.url))
        or data[-4:] != b"\r\n\r\n"
    ):
        return None
    if sum(name.lower() == b"host" for name, _ in parsed.fields) != 1:
        return None  # Hypercorn refuses it, as RFC 9112 asks.
    headers = Headers(parsed.fields)
    close = b"close" in headers.get(b"connection", b"").lower()
    if method == b"POST" and (match := match_inference(parsed.url, headers)):
        version = None if match[2] is None else int(match[2])
        return _Head(headers, close, match[1].decode(), version, int(headers[b"content-length"]))
    simple = b"content-length" not in headers and _NOT_SIMPLE.isdisjoint(headers)
    if method == b"GET" and simple and parsed.url in PROBES and not is_browser(headers):
        return _Head(headers, close, None, is_live_probe=parsed.url == PROBES[0])
    return None


_parse_again = lru_cache(256)(_parse)  # Most clients send the same head each time.
