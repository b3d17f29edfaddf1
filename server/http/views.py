"""Gives a Quart view its request, and turns what the view returns into a response."""

import traceback
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from typing import cast

import msgspec
from quart import Response, current_app, request

from tercet.scheduler.tensors import Data
from tercet.server.http.middleware import SCOPE_KEY, Exchange
from tercet.server.http.replies import EVENTS, EventStream, Reply
from tercet.server.net.offload import SHORT

_PIECE = 256 << 10  # Hypercorn copies what it is given several times, so it gets small pieces.


@contextmanager
def clearing_frames() -> Iterator[None]:
    """Clear an exception's frames. Quart leaves it in a cycle, which would keep their tensors."""
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise


def current_exchange() -> Exchange:
    return cast(dict[str, Exchange], request.scope)[SCOPE_KEY]


def as_response(answer: object) -> Response:
    """Take a `Response`, a `Reply`, an `EventStream`, None for no body, or a value for JSON."""
    match answer:
        case Response():
            return answer
        case Reply():
            return _plain_response(answer)
        case EventStream(status, events):
            return current_app.response_class(_in_pieces(events), status, dict(EVENTS))
    return _plain_response(Reply(200, b"" if answer is None else msgspec.json.encode(answer)))


def _plain_response(reply: Reply) -> Response:
    if reply.claim is not None or reply.size > SHORT:
        sent = current_exchange()
        sent.lifetime.enter_context(reply.claim or sent.bodies.responses.claim(None, reply.size))
    if reply.size <= SHORT and not reply.rest:
        return current_app.response_class(reply.body, reply.status, dict(reply.headers))
    parts = deque([reply.body, *reply.rest])
    current_exchange().lifetime.callback(parts.clear)  # Quart's response is in a cycle.

    async def whole() -> AsyncGenerator[Data, None]:
        while parts:
            yield parts.popleft()

    headers = dict(reply.headers) | {"Content-Length": str(reply.size)}
    return current_app.response_class(_in_pieces(whole()), reply.status, headers)


async def _in_pieces(parts: AsyncGenerator[Data, None]) -> AsyncIterator[bytes]:
    async with aclosing(parts):
        with clearing_frames():
            async for part in parts:
                try:
                    for start in range(0, len(part), _PIECE):
                        yield bytes(part[start : start + _PIECE])
                finally:
                    del part  # The next part may be long in coming.
