"""ASGI middleware between Hypercorn and Quart.

It reads each body itself, under the limits that the fast lane has. Quart's own reading differs
between its versions, and copies the body twice.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import trio
from hypercorn.typing import ASGIFramework

from tercet.server.http.bodies import Bodies
from tercet.server.http.fast_lane import match_inference
from tercet.server.http.replies import Headers, HttpError, error_body
from tercet.server.offload import offload

SCOPE_KEY = "tercet.exchange"
_SMALL = 4096
_MANY = 64
_CLOSE = (b"connection", b"close")


@dataclass(frozen=True, slots=True)
class Exchange:
    headers: Headers
    body: bytes
    lifetime: ExitStack  # Closed when the response has been sent, or never will be.


class _Disconnected(Exception):
    pass


class Guard:
    def __init__(self, app: ASGIFramework, bodies: Bodies, *, beside_fast_lane: bool) -> None:
        self._app = app
        self._bodies = bodies
        self._beside_fast_lane = beside_fast_lane

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        headers = Headers(scope["headers"])
        try:
            self._bodies.check_size(int(headers.get(b"content-length", 0)))
            body = await self._read_body(receive)
        except HttpError as error:
            await _refuse(send, error)
            return
        except _Disconnected:
            return

        # A pooled client whose connection came here once would otherwise stay on the slow lane.
        send_back = (
            self._beside_fast_lane
            and (scope["method"], scope["http_version"]) == ("POST", "1.1")
            and not scope["query_string"]
            and match_inference(scope["raw_path"], headers) is not None
        )
        pending = [{"type": "http.request", "body": b"", "more_body": False}]
        is_counted = False

        async def app_receive() -> Any:
            return pending.pop() if pending else await receive()

        async def app_send(message: Any) -> None:
            nonlocal is_counted
            if send_back and message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], _CLOSE]
            # A reply of known length is held whole until it has been read. A stream is not.
            if length := int(dict(message.get("headers", ())).get(b"content-length", 0)):
                lifetime.enter_context(self._bodies.sending(length))
                is_counted = True
            # While it sends the last piece, Hypercorn reports a disconnect. For that Quart would
            # cancel the send, and with it the connection's return to being idle.
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            size = 0 if is_counted else len(message.get("body", b""))
            with trio.CancelScope(shield=is_last), self._bodies.sending(size):
                await send(message)

        with ExitStack() as lifetime:
            # Hypercorn keeps its own scope until the connection's next request.
            scope = scope | {SCOPE_KEY: Exchange(headers, body, lifetime)}
            scope["headers"] = [(name.lower(), value) for name, value in headers.sent]
            await self._app(scope, app_receive, app_send)

    async def _read_body(self, receive: Any) -> bytes:
        more, pieces = True, [b""]

        async def next_piece() -> int | None:
            nonlocal more
            if not more:
                return None
            message = await receive()
            if message["type"] == "http.disconnect":
                raise _Disconnected
            more = message["more_body"]
            if len(pieces[-1]) < _SMALL:  # A piece may be a single byte.
                pieces[-1] += message["body"]
            else:
                pieces.append(bytes(message["body"]))
            return len(message["body"])

        await self._bodies.read(next_piece)
        # For so much, `join` lets go of the GIL.
        return await offload(len(pieces) > _MANY, b"".join, pieces)


async def _refuse(send: Any, error: HttpError) -> None:
    body = error_body(error.message)
    headers = [
        (b"content-type", b"application/json"),
        (b"content-length", b"%d" % len(body)),
        _CLOSE,
    ]
    await send({"type": "http.response.start", "status": error.status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
