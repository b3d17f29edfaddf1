"""Plain inferences and health probes, answered without Hypercorn and Quart.

Those two cost about a millisecond a request. This path takes only what is simple, and at the first
request that is not, it returns the connection with that request unread.
"""

import math

import trio

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.tensors import Data, new_buffer
from tercet.server.extensions.access import Access
from tercet.server.http.bodies import HEAD_END, MAX_HEAD_SIZE, READ_TIMEOUT, Bodies, Received
from tercet.server.http.heads import USUAL_HEAD, Head, head_of, parse_head, parse_usual_head
from tercet.server.http.inference import Inference
from tercet.server.http.replies import HttpError, Reply, error_reply, health_reply
from tercet.server.net.batched_io import CHUNK
from tercet.server.net.connection import LARGE_SEND, Connection
from tercet.server.net.memory import Claim
from tercet.server.net.pacing import Pacer, TimeShare
from tercet.server.net.tls import Stream, TlsStream
from tercet.server.settings.restricted_apis import Api
from tercet.server.state import ServerState

_START_SECONDS = 50e-6  # Decoding and admitting a small request takes the event loop this long.
_BUSY = 4  # With this many other requests in flight, a reply is written together with theirs.


class FastPath:
    def __init__(
        self, inference: Inference, state: ServerState, bodies: Bodies, access: Access
    ) -> None:
        self._access = access
        self._actions = {"infer": inference.infer, "generate": inference.generate}
        self._state = state
        self._bodies = bodies
        self._pacer = Pacer()
        self._in_flight = 0

    async def serve(self, connection: Connection, stream: Stream) -> bytes:
        """Return the input that is left for Hypercorn, or nothing if the connection is to close.

        `stream` is the connection, or TLS on it.
        """
        claim = self._bodies.requests.claim()  # It is reused, since each request frees it.
        time, data = TimeShare(self._pacer), b""
        batched, tls = connection.batched, stream if isinstance(stream, TlsStream) else None
        if tls is not None:
            await _shake_hands(connection, tls)
        head: Head | None = None
        while True:
            if not data and not (data := await self._next_request(connection, stream)):
                return b""
            if head is None or not data.startswith(head.text):  # Most clients repeat their head.
                data = await self._read_head(connection, stream, data)
                if (head := self._accept(data)) is None:
                    return data
            end, close, length = len(head.text), head.close, head.length
            if not head.model:
                data, healthy = data[end:], head.action == "live" or self._state.is_ready()
                reply = health_reply(head.action, healthy=healthy)
            else:
                connection.cancel_on_eof()
                sent, is_read = Received(head.headers, data[end : end + length], claim), False
                data = data[end + length :]
                self._in_flight += 1
                try:
                    self._bodies.check_size(length)
                    if len(sent.body) < length:
                        sent.body = await self._read_body(stream, sent.body, length, claim)
                    is_read = True
                    if time.note_read():  # A burst is spread over turns, so that probes pass it.
                        claim.resize(length)
                        await time.wait(0)
                    time.spend(_START_SECONDS)
                    reply = await self._actions[head.action](head.model, head.version, sent)
                except InferenceError as error:
                    reply, close = error_reply(error), close or not is_read
                finally:
                    self._in_flight -= 1
                    if claim.size:
                        sent.drop_body()
                del sent
            if end > USUAL_HEAD:
                head = None
            close = close or self._state.draining
            if (
                batched
                and (batched.unsent or self._in_flight >= _BUSY)
                and (reply.claim is None and not reply.rest and len(reply.body) < LARGE_SEND)
                and not (close or data or (tls and tls.holds_input))
            ):
                connection.survives_eof, connection.close_at = True, math.inf
                text = head_of(reply, False) + reply.body
                text, data = await batched.exchange(connection, tls.encrypt(text) if tls else text)
                if text:
                    await connection.send_now(text)
                elif tls:
                    data = tls.decrypt(data)
            else:
                await _send(stream, reply, close)
                connection.survives_eof = True
                if close:
                    return b""
                if data:
                    await trio.lowlevel.checkpoint()  # A long pipeline must not hold the loop.
            del reply  # An idle connection keeps little.

    def _accept(self, data: bytes) -> Head | None:
        """Return the head that the data starts with, unless its request is for Hypercorn."""
        if not (found := HEAD_END.search(data, 0, MAX_HEAD_SIZE)):
            return None
        end = found.end()
        head = (parse_usual_head if end <= USUAL_HEAD else parse_head)(data[:end])
        if head is None or not self._access.secrets:
            return head
        api = Api.INFERENCE if head.model else Api.HEALTH
        return None if self._access.missing(api, head.headers) else head

    async def _next_request(self, connection: Connection, stream: Stream) -> bytes:
        """Wait for the first bytes of a request. There are none if the connection is to close."""
        if self._state.draining and not connection.has_input():
            return b""
        connection.idle_since, connection.is_unused = trio.current_time(), True
        data = bytes(await stream.receive_some())
        connection.idle_since, connection.is_unused = None, False
        return data

    async def _read_head(self, connection: Connection, stream: Stream, data: bytes) -> bytes:
        """Read until the data has a whole head, or is for Hypercorn to judge, or has ended."""
        # Some clients send a spare CRLF after a body (RFC 9112, 2.2).
        while not (data := data.lstrip(b"\r\n")):
            if not (data := await self._next_request(connection, stream)):
                return b""
        searched = 0
        while not HEAD_END.search(data, searched, MAX_HEAD_SIZE):
            may_match = b"POST /".startswith(data[:6]) or b"GET /".startswith(data[:5])
            if len(data) >= MAX_HEAD_SIZE or not may_match:
                break
            connection.close_at = min(connection.close_at, trio.current_time() + READ_TIMEOUT)
            connection.is_unused = True
            if not (more := await stream.receive_some()):
                return b""
            searched = max(0, len(data) - 2)
            data += more
        connection.close_at, connection.is_unused = math.inf, False
        return data

    async def _read_body(self, stream: Stream, start: Data, length: int, claim: Claim) -> Data:
        try:
            body = new_buffer(length)
        except MemoryError:
            raise HttpError(f"there is no room for a body of {length} bytes", 503) from None
        filled = len(start)
        body[:filled] = start
        if isinstance(stream, Connection):
            filled += stream.receive_arrived(body[filled:])
        claim.resize(filled)

        async def next_piece() -> int | None:
            nonlocal filled
            if filled == length:
                return None
            count = await stream.receive_into(body[filled:])
            if not count:
                raise trio.BrokenResourceError
            filled += count
            return count

        if filled < length:
            await self._bodies.read(next_piece, claim)
        return body.toreadonly()


async def _shake_hands(connection: Connection, stream: TlsStream) -> None:
    connection.idle_since = now = trio.current_time()
    connection.close_at = now + READ_TIMEOUT
    await stream.do_handshake()
    connection.close_at = math.inf


async def _send(stream: Stream, reply: Reply, close: bool) -> None:
    try:
        if len(reply.body) < CHUNK:
            first, parts = head_of(reply, close) + reply.body, reply.rest
        else:
            first, parts = head_of(reply, close), (reply.body, *reply.rest)
        await stream.send_now(first, more=any(parts))
        for number, part in enumerate(parts):
            await (stream.send_all if number else stream.send_now)(part)
    finally:
        if reply.claim is not None:
            reply.claim.release()
