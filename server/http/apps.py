"""The routes of the inference port and of the metrics port, as Quart-Trio apps."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import msgspec
from quart import Response, current_app, request
from quart_trio import QuartTrio
from werkzeug.exceptions import HTTPException

from tercet.model_repo.config.source import to_json
from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import Code, InferenceError
from tercet.server import debug, metrics
from tercet.server.http import repository
from tercet.server.http.bodies import Bodies
from tercet.server.http.guard import SCOPE_KEY, Exchange
from tercet.server.http.inference import Inference
from tercet.server.http.replies import EventStream, Reply, error_body, error_reply, health_reply
from tercet.server.metadata import Metadata

View = TypeVar("View", bound=Callable[..., Any])

_NOT_SUPPORTED = "systemsharedmemory, cudasharedmemory, trace, logging"


def inference_app(
    engine: Engine, inference: Inference, metadata: Metadata, bodies: Bodies
) -> QuartTrio:
    app = new_app()

    def model_route(method: str, suffix: str) -> Callable[[View], View]:
        def register(view: View) -> View:
            latest, numbered = "/v2/models/<name>", "/v2/models/<name>/versions/<int:version>"
            app.route(latest + suffix, methods=[method], defaults={"version": None})(view)
            app.route(numbered + suffix, methods=[method])(view)
            return view

        return register

    @app.get("/v2")
    async def server_metadata() -> Response:
        return _json(metadata.server())

    @app.get("/v2/health/live")
    async def live() -> Response:
        return plain_response(health_reply(healthy=True))

    @app.get("/v2/health/ready")
    async def ready() -> Response:
        return plain_response(health_reply(healthy=metadata.is_ready()))

    @app.get("/v2/models/stats")
    async def all_statistics() -> Response:
        return _json(metadata.statistics(None, None))

    @model_route("GET", "")
    async def model_metadata(name: str, version: int | None) -> Response:
        return _json(metadata.model(name, version))

    @model_route("GET", "/config")
    async def model_config(name: str, version: int | None) -> Response:
        return _json(to_json(engine.model(name, version).spec.config))

    @model_route("GET", "/ready")
    async def model_ready(name: str, version: int | None) -> Response:
        if not metadata.is_model_ready(name, version):
            raise InferenceError("Model version not ready")
        return plain_response(health_reply(healthy=True))

    @model_route("GET", "/stats")
    async def model_statistics(name: str, version: int | None) -> Response:
        return _json(metadata.statistics(name, version))

    @model_route("POST", "/infer")
    async def infer(name: str, version: int | None) -> Response:
        sent = current_exchange()
        return plain_response(await inference.infer(name, version, sent.headers, sent.body))

    @model_route("POST", "/generate")
    async def generate(name: str, version: int | None) -> Response:
        sent = current_exchange()
        return plain_response(await inference.generate(name, version, sent.headers, sent.body))

    @model_route("POST", "/infer_stream")
    async def infer_stream(name: str, version: int | None) -> Response:
        sent = current_exchange()
        start = inference.infer_stream
        return events_response(await start(name, version, sent.headers, sent.body, sent.lifetime))

    @model_route("POST", "/generate_stream")
    async def generate_stream(name: str, version: int | None) -> Response:
        sent = current_exchange()
        start = inference.generate_stream
        return events_response(await start(name, version, sent.headers, sent.body, sent.lifetime))

    @app.post("/v2/repository/index")
    async def index() -> Response:
        asked = await repository.read(repository.Index, current_exchange(), bodies)
        return _json(await metadata.control.index(ready=asked.ready))

    @app.post("/v2/repository/models/<path:name>/load")
    async def load(name: str) -> Response:
        asked = await repository.read(repository.Order, current_exchange(), bodies)
        await metadata.control.load(name, asked.parameters)
        return plain_response(Reply(200, b""))

    @app.post("/v2/repository/models/<path:name>/unload")
    async def unload(name: str) -> Response:
        asked = await repository.read(repository.Order, current_exchange(), bodies)
        metadata.control.unload(name, asked.parameters)
        return plain_response(Reply(200, b""))

    @app.route(f"/v2/<any({_NOT_SUPPORTED}):extension>", methods=["GET", "POST"])
    @app.route(f"/v2/<any({_NOT_SUPPORTED}):extension>/<path:rest>", methods=["GET", "POST"])
    async def not_supported(extension: str, rest: str = "") -> Response:
        raise InferenceError(f"the {extension} API is not supported", Code.UNSUPPORTED)

    return app


def metrics_app(engine: Engine) -> QuartTrio:
    app = new_app()

    @app.get("/metrics", strict_slashes=False)
    async def scrape() -> Response:
        text = metrics.render(engine.statistics())
        return plain_response(Reply(200, text.encode(), (("Content-Type", metrics.CONTENT_TYPE),)))

    @app.get("/debug/tree")
    async def live_tree() -> Response:
        return plain_response(Reply(200, debug.tree(engine)))

    @app.get("/")
    @app.get("/debug", strict_slashes=False)
    async def live_page() -> Response:
        return plain_response(
            Reply(200, debug.page(), (("Content-Type", "text/html; charset=utf-8"),))
        )

    return app


def new_app() -> QuartTrio:
    app = QuartTrio("tercet.server.http", static_folder=None)
    app.config.update(MAX_CONTENT_LENGTH=None, BODY_TIMEOUT=None, RESPONSE_TIMEOUT=None)
    app.url_map.merge_slashes = False
    app.url_map.redirect_defaults = False

    @app.errorhandler(InferenceError)
    async def refused(error: InferenceError) -> Response:
        return plain_response(error_reply(error))

    @app.errorhandler(HTTPException)
    async def no_route(error: HTTPException) -> Response:
        response = plain_response(Reply(error.code or 500, error_body(error.name)))
        response.headers.extend(field for field in error.get_headers() if field[0] == "Allow")
        return response

    return app


def current_exchange() -> Exchange:
    return cast(dict[str, Exchange], request.scope)[SCOPE_KEY]


def plain_response(reply: Reply) -> Response:
    return current_app.response_class(reply.body, reply.status, dict(reply.headers))


def _json(value: object) -> Response:
    return plain_response(Reply(200, msgspec.json.encode(value)))


def events_response(stream: EventStream) -> Response:
    headers = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}
    return current_app.response_class(stream.events, stream.status, headers)
