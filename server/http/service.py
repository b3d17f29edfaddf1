"""Serves HTTP on a port: by the fast path first, where there is one, and then by Hypercorn."""

import re
import ssl

import trio
from hypercorn.typing import ASGIFramework

from tercet.server.http.bodies import Bodies
from tercet.server.http.browsers import BrowserPolicy
from tercet.server.http.fast_path import FastPath
from tercet.server.http.heads import head_of
from tercet.server.http.hypercorn_path import HypercornPath
from tercet.server.http.middleware import BodyMiddleware
from tercet.server.http.replies import Reply, error_body
from tercet.server.net.connection import Connection
from tercet.server.net.tls import secured

_PROBE = re.compile(rb"GET /(?:v2/health/(?:live|ready)|health) HTTP/1\.[01]\r\n")
_PROBE_WAIT = 0.5


class HttpService:
    def __init__(
        self,
        app: ASGIFramework,
        bodies: Bodies,
        browsers: BrowserPolicy,
        fast_path: FastPath | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._fast_path = fast_path
        middleware = BodyMiddleware(app, bodies, browsers, has_fast_path=fast_path is not None)
        self._hypercorn = HypercornPath(middleware)
        self._tls = tls

    async def serve(self, connection: Connection) -> None:
        connection.survives_eof = True  # A probe may close its half as soon as it has sent.
        stream = secured(connection, self._tls)
        if self._fast_path is None:
            await self._hypercorn.serve(connection, stream)
        elif unread := await self._fast_path.serve(connection, stream):
            await self._hypercorn.serve(connection, stream, unread)

    async def refuse(self, connection: Connection, reason: str) -> None:
        stream, first = secured(connection, self._tls), b""
        if connection.admits_probe:
            connection.survives_eof = True
            with trio.move_on_after(_PROBE_WAIT):
                first = bytes(await stream.receive_some())
        if probe := _PROBE.match(first):
            first = probe[0] + b"Connection: close\r\n" + first[probe.end() :]
            await self._hypercorn.serve(connection, stream, first)
        else:
            reply = Reply(503, error_body(reason))
            await stream.send_all(head_of(reply, close=True) + reply.body)

    async def drain(self) -> None:
        await self._hypercorn.drain()
