"""The routes that a language model server and the proxy both have, and those between servers."""

from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from quart import Response, current_app, request

from tercet.server.http.replies import JSON, Reply
from tercet.server.http.routes import App
from tercet.server.http.views import current_exchange
from tercet.server.llm.client import LEASES, PROBE
from tercet.server.llm.kv_transfer import KvTransfer
from tercet.server.net.addresses import Address
from tercet.server.openai.completion_bodies import BodyReader
from tercet.server.openai.completion_routes import Completer, add_completion_routes
from tercet.server.openai.errors import ApiError
from tercet.server.openai.replies import error_reply, json_reply
from tercet.server.openai.requests import (
    CHAT,
    COMPLETIONS,
    CompletionRequest,
    parse,
)
from tercet.server.openai.routes import OpenAiRoutes
from tercet.server.settings.fields import Settings
from tercet.server.telemetry import metrics

T = TypeVar("T")
U = TypeVar("U")


class Service(Completer[T, U], Protocol):
    async def outage(self) -> str | None:
        """Say why it cannot serve now, or return None."""

    def metrics(self) -> str: ...


def add_openai_routes(app: App, completer: Service[T, U], settings: Settings) -> None:
    add_completion_routes(app, completer, settings)
    routes, public = OpenAiRoutes(app), OpenAiRoutes(app, needs_key=False)

    @public.get("/health", "Whether it can serve; if not, 503", name="language_model_ready")
    async def health() -> Reply:
        if outage := await completer.outage():
            raise ApiError(outage, 503)
        return Reply(200, b"", (("Content-Type", "text/plain"),))

    @public.get("/metrics", "Prometheus' text format", reply_types=["text/plain"], name="metrics")
    async def scrape() -> Reply:
        return Reply(200, completer.metrics().encode(), (("Content-Type", metrics.CONTENT_TYPE),))

    async def unknown(rest: str) -> Reply:
        if request.path in (COMPLETIONS, CHAT):
            body = error_reply(ApiError(f"{request.path} takes POST")).body
            return Reply(405, body, (*JSON, ("Allow", "POST")))
        raise ApiError(f"{request.method} {request.path} is not supported", 404)

    for method in ("GET", "POST", "PUT", "DELETE"):
        routes.route(method, "/v1/<path:rest>", None)(unknown)


def add_peer_routes(
    app: App,
    kv_transfer: KvTransfer,
    probe: Callable[[CompletionRequest], Awaitable[Reply]],
    settings: Settings,
) -> None:
    reader = BodyReader(settings)
    routes = OpenAiRoutes(app)

    @routes.post(PROBE + COMPLETIONS, None)
    @routes.post(PROBE + CHAT, None)
    async def probe_cache() -> Reply:
        path = request.path.removeprefix(PROBE)
        return await probe(await reader.read(path, current_exchange(), parse))

    # A peer proves itself with the lease's signature, in the header that would carry the key.
    @OpenAiRoutes(app, needs_key=False).get(f"{LEASES}/<int:number>", None)
    async def send_blocks(number: int) -> Response:
        exchange = current_exchange()
        exchange.connection.cancel_on_eof()
        pieces = kv_transfer.send(
            number, exchange.headers.get(b"authorization", b""), exchange.lifetime
        )
        return current_app.response_class(pieces, content_type="application/octet-stream")

    @routes.route("DELETE", f"{LEASES}/<int:number>", None)
    async def cancel_lease(number: int) -> Reply:
        if lease := kv_transfer.leases.get(number):
            lease.cancel()
        return json_reply({})


def own_url(settings: Settings) -> str:
    """Build this server's URL from the socket. A caller could forge the Host header."""
    assert request.server is not None
    host, port = request.server
    return f"{'https' if settings.tls_cert else 'http'}://{Address(host, port or 0)}"
