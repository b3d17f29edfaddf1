"""ASGI middleware between Hypercorn and Quart.

It refuses foreign web pages, and reads each body itself, under the limits that the fast path has.
Quart's own reading differs between its versions, and copies the body twice.
"""

import io
from contextlib import ExitStack
from typing import Any

import trio
from hypercorn.typing import ASGIFramework

from tercet.scheduler.errors import InferenceError
from tercet.server.http.bodies import Bodies, Received
from tercet.server.http.browsers import BrowserPolicy, Fields, preflight
from tercet.server.http.heads import match_inference
from tercet.server.http.replies import Headers, error_reply
from tercet.server.net.connection import Connection
from tercet.server.net.memory import Claim

SCOPE_KEY = "tercet.exchange"
_CLOSE = (b"connection", b"close")


class Exchange(Received):
    body: bytes
    lifetime: ExitStack  # It closes when the response has been sent, or never will be.
    bodies: Bodies
    connection: Connection


class _Disconnected(Exception):
    pass


class BodyMiddleware:
    def __init__(
        self, app: ASGIFramework, bodies: Bodies, browsers: BrowserPolicy, *, has_fast_path: bool
    ) -> None:
        self._app = app
        self._bodies = bodies
        self._browsers = browsers
        self._has_fast_path = has_fast_path

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        headers, bodies = Headers(scope["headers"]), self._bodies
        added: Fields = []
        with ExitStack() as lifetime:
            claim = lifetime.enter_context(bodies.requests.claim())
            sent = Exchange(headers, b"", claim, lifetime, bodies, scope["state"]["connection"])
            lifetime.callback(sent.drop_body)  # Quart's request is in a cycle, and would keep it.
            try:
                added = self._browsers.admit(scope["method"], headers)
                bodies.check_size(int(headers.get(b"content-length", 0)))
                sent.body = await self._read_body(receive, claim)
            except InferenceError as error:
                reply = error_reply(error)
            except _Disconnected:
                return
            else:
                if added and (allowed := preflight(scope["method"], headers)):
                    await _answer(send, 204, added + allowed, b"")
                else:
                    await self._call_app(scope, receive, send, sent, added)
                return
        length = (b"content-length", b"%d" % len(reply.body))
        added += (b"content-type", b"application/json"), length, _CLOSE
        await _answer(send, reply.status, added, reply.body)

    async def _call_app(
        self, scope: Any, receive: Any, send: Any, sent: Exchange, added: Fields
    ) -> None:
        # A pooled client whose connection came here once would otherwise stay on Hypercorn.
        if (
            self._has_fast_path
            and (scope["method"], scope["http_version"]) == ("POST", "1.1")
            and not scope["query_string"]
            and match_inference(scope["raw_path"], sent.headers) is not None
        ):
            added.append(_CLOSE)
        pending = [{"type": "http.request", "body": b"", "more_body": False}]

        async def app_receive() -> Any:
            return pending.pop() if pending else await receive()

        async def app_send(message: Any) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *added]
            # While it sends the last piece, Hypercorn reports a disconnect. For that Quart would
            # cancel the send, and with it the connection's return to being idle.
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            with trio.CancelScope(shield=is_last):
                await send(message)

        # Hypercorn keeps its own scope until the connection's next request.
        scope = scope | {SCOPE_KEY: sent}
        scope["headers"] = [(name.lower(), value) for name, value in sent.headers.sent]
        await self._app(scope, app_receive, app_send)

    async def _read_body(self, receive: Any, claim: Claim) -> bytes:
        more, body = True, io.BytesIO()

        async def next_piece() -> int | None:
            nonlocal more
            if not more:
                return None
            message = await receive()
            if message["type"] == "http.disconnect":
                raise _Disconnected
            more = message["more_body"]
            return body.write(message["body"])

        with body:
            await self._bodies.read(next_piece, claim)
            return body.getvalue()  # This makes no copy.


async def _answer(send: Any, status: int, headers: Fields, body: bytes) -> None:
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
