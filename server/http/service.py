"""HTTP on a port: the fast lane first, where there is one, and then Hypercorn."""

import ssl
from collections.abc import Callable

from hypercorn.typing import ASGIFramework
from quart_trio import QuartTrio

from tercet.scheduler.engine import Engine
from tercet.server.extensions.access import Access
from tercet.server.extensions.headers import HeaderRules
from tercet.server.http.apps import inference_app, metrics_app
from tercet.server.http.bodies import Bodies
from tercet.server.http.converters import Converters
from tercet.server.http.embeddings import add_embedding_route
from tercet.server.http.fast_lane import FastLane, head_of
from tercet.server.http.guard import Guard
from tercet.server.http.hypercorn_lane import HypercornLane
from tercet.server.http.inference import Inference
from tercet.server.http.replies import Reply, error_body
from tercet.server.metadata import Metadata
from tercet.server.net.connection import Connection
from tercet.server.net.tls import secured

AddRoutes = Callable[[QuartTrio, Engine, Metadata], None]


class HttpService:
    def __init__(
        self,
        app: ASGIFramework,
        bodies: Bodies,
        fast_lane: FastLane | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._fast_lane = fast_lane
        self._hypercorn = HypercornLane(Guard(app, bodies, beside_fast_lane=fast_lane is not None))
        self._tls = tls

    async def serve(self, connection: Connection) -> None:
        if self._fast_lane is None or await self._fast_lane.serve(connection):
            await self._hypercorn.serve(secured(connection, self._tls))

    async def refuse(self, connection: Connection, reason: str) -> None:
        reply = Reply(503, error_body(reason))
        await secured(connection, self._tls).send_all(head_of(reply, close=True) + reply.body)

    async def drain(self) -> None:
        await self._hypercorn.drain()


def inference_service(
    engine: Engine,
    metadata: Metadata,
    rules: HeaderRules,
    converters: Converters,
    *,
    max_input_size: int,
    max_json_size: int,
    fast_lane: bool,
    tls: ssl.SSLContext | None,
    add_routes: AddRoutes | None = None,
) -> HttpService:
    bodies = Bodies(max_input_size, max_json_size)
    inference = Inference(engine, bodies, metadata.regions, rules, converters)
    lane = (
        FastLane(inference, metadata, bodies, rules.access) if fast_lane and tls is None else None
    )
    app = inference_app(engine, inference, metadata, bodies, rules.access)
    if add_routes is None:  # Otherwise `/v1` is a language model's.
        add_embedding_route(app, engine, bodies, rules)
    else:
        add_routes(app, engine, metadata)
    return HttpService(app, bodies, lane, tls)


def metrics_service(engine: Engine, access: Access, *, cpu: bool) -> HttpService:
    return HttpService(metrics_app(engine, access, cpu=cpu), Bodies(1 << 16, 0))
