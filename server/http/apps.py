"""The routes of the inference port and of the metrics port, as Quart-Trio apps."""

from collections.abc import Callable

from quart import Response
from quart_trio import QuartTrio

from tercet.model_repo.config.source import to_json
from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import InferenceError
from tercet.server.extensions.access import Access
from tercet.server.http.control import add_control_routes
from tercet.server.http.inference import Inference
from tercet.server.http.replies import Reply, health_reply
from tercet.server.http.views import (
    View,
    current_exchange,
    events_response,
    json_response,
    new_app,
    part_of,
    plain_response,
)
from tercet.server.settings.restricted_apis import Api
from tercet.server.state import ServerState
from tercet.server.system import machine
from tercet.server.telemetry import live_page as debug
from tercet.server.telemetry import metrics


def inference_app(
    engine: Engine, inference: Inference, metadata: ServerState, access: Access, max_upload: int
) -> QuartTrio:
    app = new_app(access)

    def model_route(method: str, suffix: str) -> Callable[[View], View]:
        def register(view: View) -> View:
            latest, numbered = "/v2/models/<name>", "/v2/models/<name>/versions/<int:version>"
            app.route(latest + suffix, methods=[method], defaults={"version": None})(view)
            app.route(numbered + suffix, methods=[method])(view)
            return view

        return register

    @app.get("/v2")
    @part_of(Api.METADATA)
    async def server_metadata() -> Response:
        return json_response(metadata.server())

    @app.get("/v2/health/live")
    @part_of(Api.HEALTH)
    async def live() -> Response:
        return plain_response(health_reply("live"))

    @app.get("/v2/health/ready")
    @part_of(Api.HEALTH)
    async def ready() -> Response:
        return plain_response(health_reply("ready", healthy=metadata.is_ready()))

    @app.get("/v2/models/stats")
    @part_of(Api.STATISTICS)
    async def all_statistics() -> Response:
        return json_response(metadata.statistics(None, None))

    @model_route("GET", "")
    @part_of(Api.METADATA)
    async def model_metadata(name: str, version: int | None) -> Response:
        return json_response(metadata.model(name, version))

    @model_route("GET", "/config")
    @part_of(Api.MODEL_CONFIG)
    async def model_config(name: str, version: int | None) -> Response:
        return json_response(to_json(engine.model(name, version).spec.config))

    @model_route("GET", "/ready")
    @part_of(Api.HEALTH)
    async def model_ready(name: str, version: int | None) -> Response:
        if not metadata.is_model_ready(name, version):
            raise InferenceError("Model version not ready")
        return plain_response(Reply(200))

    @model_route("GET", "/stats")
    @part_of(Api.STATISTICS)
    async def model_statistics(name: str, version: int | None) -> Response:
        return json_response(metadata.statistics(name, version))

    @model_route("POST", "/infer")
    async def infer(name: str, version: int | None) -> Response:
        return plain_response(await inference.infer(name, version, current_exchange()))

    @model_route("POST", "/generate")
    async def generate(name: str, version: int | None) -> Response:
        return plain_response(await inference.generate(name, version, current_exchange()))

    @model_route("POST", "/infer_stream")
    async def infer_stream(name: str, version: int | None) -> Response:
        sent = current_exchange()
        return events_response(await inference.infer_stream(name, version, sent, sent.lifetime))

    @model_route("POST", "/generate_stream")
    async def generate_stream(name: str, version: int | None) -> Response:
        sent = current_exchange()
        return events_response(await inference.generate_stream(name, version, sent, sent.lifetime))

    add_control_routes(app, metadata, max_upload)
    return app


def metrics_app(engine: Engine, access: Access, *, cpu: bool) -> QuartTrio:
    app, meter = new_app(access), machine.Meter()

    @app.get("/metrics", strict_slashes=False)
    @part_of()
    async def scrape() -> Response:
        text = metrics.render(engine.statistics()) + (meter.render() if cpu else "")
        return plain_response(Reply(200, text.encode(), (("Content-Type", metrics.CONTENT_TYPE),)))

    @app.get("/debug/tree")
    @part_of(Api.STATISTICS, Api.INFERENCE)
    async def live_tree() -> Response:
        return plain_response(Reply(200, debug.tree(engine)))

    @app.get("/")
    @app.get("/debug", strict_slashes=False)
    @part_of(Api.STATISTICS, Api.INFERENCE)
    async def live_page() -> Response:
        return plain_response(
            Reply(200, debug.page(), (("Content-Type", "text/html; charset=utf-8"),))
        )

    return app
