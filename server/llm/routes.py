"""The routes that a language model server and the proxy both have, and those between servers."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol, TypeVar

from quart import Response, current_app, request

from tercet.server.http.replies import JSON, EventStream, Reply
from tercet.server.http.routes import App
from tercet.server.http.schemas import EVENT_STREAM, OBJECT, ref
from tercet.server.http.views import current_exchange
from tercet.server.llm.bodies import BodyReader
from tercet.server.llm.client import LEASES, PROBE
from tercet.server.llm.kv_transfer import KvTransfer
from tercet.server.net.addresses import Address
from tercet.server.openai.errors import ApiError
from tercet.server.openai.replies import error_reply, json_reply
from tercet.server.openai.requests import (
    CHAT,
    COMPLETIONS,
    Chat,
    Completion,
    CompletionRequest,
    is_called,
    parse,
)
from tercet.server.openai.routes import OpenAiRoutes
from tercet.server.settings.fields import Settings
from tercet.server.telemetry import metrics

T = TypeVar("T")


class Completer(Protocol[T]):
    """What serves the routes: a local model, or the proxy. Its methods raise `InferenceError`."""

    def parse(self, path: str, data: bytes) -> T:
        """Read the body that was posted to `path`. This may run in another thread."""

    async def outage(self) -> str | None:
        """Say why it cannot serve now, or return None."""

    async def models(self) -> list[dict[str, Any]]: ...

    def metrics(self) -> str: ...

    async def complete(
        self, completion: T, origin: str, lifetime: ExitStack
    ) -> Reply | EventStream:
        """Answer, as the server at `origin`. The work is cancelled when `lifetime` closes."""


def add_openai_routes(
    app: App, completer: Completer[T], settings: Settings, advertised: str | None = None
) -> None:
    reader = BodyReader(settings)
    routes, public = OpenAiRoutes(app), OpenAiRoutes(app, needs_key=False)

    @public.get("/health", "Whether it can serve; if not, 503", name="language_model_ready")
    async def health() -> Reply:
        if outage := await completer.outage():
            raise ApiError(outage, 503)
        return Reply(200, b"", (("Content-Type", "text/plain"),))

    @public.get("/metrics", "Prometheus' text format", reply_types=["text/plain"], name="metrics")
    async def scrape() -> Reply:
        return Reply(200, completer.metrics().encode(), (("Content-Type", metrics.CONTENT_TYPE),))

    @routes.get("/v1/models", "The language models", reply=OBJECT, name="language_models")
    async def models() -> Reply:
        return json_reply({"object": "list", "data": await completer.models()})

    @routes.get("/v1/models/<path:name>", "One of them", reply=OBJECT, name="language_model")
    async def model(name: str) -> Reply:
        for entry in await completer.models():
            if is_called(str(entry.get("id")), name):
                return json_reply(entry)
        raise ApiError(f"The model '{name}' does not exist", 404, code="model_not_found")

    post = partial(routes.post, reply=ref("Choices"), reply_types=EVENT_STREAM)

    @post(COMPLETIONS, "Continue a prompt", body=Completion)
    @post(CHAT, "Answer a conversation", body=Chat, name="chat")
    async def complete() -> Reply | EventStream:
        completion = await reader.read(request.path, current_exchange(), completer.parse)
        origin = advertised or _own_url(settings)
        return await completer.complete(completion, origin, current_exchange().lifetime)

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


def _own_url(settings: Settings) -> str:
    """Build this server's URL from the socket. A caller could forge the Host header."""
    assert request.server is not None
    host, port = request.server
    return f"{'https' if settings.tls_cert else 'http'}://{Address(host, port or 0)}"
