"""HTTP on a port: the fast lane first, where there is one, and then Hypercorn."""

import re
import ssl
from collections.abc import Callable

import trio
from hypercorn.typing import ASGIFramework
from quart_trio import QuartTrio

from tercet.scheduler.engine import Engine
from tercet.server.extensions.headers import HeaderRules
from tercet.server.http.apps import inference_app
from tercet.server.http.bodies import Bodies
from tercet.server.http.browsers import BrowserPolicy
from tercet.server.http.fast_path import FastPath, head_of
from tercet.server.http.hypercorn_path import HypercornPath
from tercet.server.http.inference import Inference
from tercet.server.http.middleware import BodyMiddleware
from tercet.server.http.replies import Reply, error_body
from tercet.server.net.connection import Connection
from tercet.server.net.tls import secured
from tercet.server.openai.embeddings import add_embedding_route
from tercet.server.state import ServerState

AddRoutes = Callable[[QuartTrio, Engine, ServerState], None]

_PROBE = re.compile(rb"GET /(?:v2/health/(?:live|ready)|health) HTTP/1\.[01]\r\n")
_PROBE_WAIT = 0.5


class HttpService:
    def __init__(
        self,
        app: ASGIFramework,
        bodies: Bodies,
        browsers: BrowserPolicy,
        fast_lane: FastPath | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._fast_lane = fast_lane
        guard = BodyMiddleware(app, bodies, browsers, beside_fast_lane=fast_lane is not None)
        self._hypercorn = HypercornPath(guard)
        self._tls = tls

    async def serve(self, connection: Connection) -> None:
        connection.survives_eof = True  # A probe may close its half as soon as it has sent.
        if self._fast_lane is None or await self._fast_lane.serve(connection):
            await self._hypercorn.serve(connection, secured(connection, self._tls))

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


def inference_service(
    engine: Engine,
    metadata: ServerState,
    rules: HeaderRules,
    bodies: Bodies,
    browsers: BrowserPolicy,
    *,
    allow_upload: bool,
    fast_lane: bool,
    tls: ssl.SSLContext | None,
    add_routes: AddRoutes | None = None,
) -> HttpService:
    inference = Inference(engine, bodies, metadata.regions, rules)
    lane = (
        FastPath(inference, metadata, bodies, rules.access) if fast_lane and tls is None else None
    )
    max_upload = bodies.max_json_size if allow_upload else 0
    app = inference_app(engine, inference, metadata, rules.access, max_upload)
    if add_routes is None:  # Otherwise `/v1` is a language model's.
        add_embedding_route(app, engine, bodies, rules)
    else:
        add_routes(app, engine, metadata)
    return HttpService(app, bodies, browsers, lane, tls)
