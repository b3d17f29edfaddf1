"""The routes of the inference port, as a Quart-Trio app."""

from functools import partial
from importlib.resources import files

from quart import request

from tercet.model_repo.config.source import to_json
from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import InferenceError
from tercet.server.extensions.access import Access
from tercet.server.http.control import add_control_routes
from tercet.server.http.inference import Inference
from tercet.server.http.kserve import InferenceRequest
from tercet.server.http.middleware import Exchange
from tercet.server.http.replies import EventStream, Reply, health_reply
from tercet.server.http.routes import App, Routes
from tercet.server.http.schemas import BINARY, EVENT_STREAM, HEADER_LENGTH, OBJECT, ref
from tercet.server.http.views import current_exchange
from tercet.server.settings.restricted_apis import Api
from tercet.server.state import ServerState

_MODEL = "/v2/models/<name>[/versions/<int:version>]"
# The page sends requests, so no other site may show it in a frame and steer a visitor's clicks.
_PAGE = (
    ("Content-Type", "text/html; charset=utf-8"),
    (
        "Content-Security-Policy",
        "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
        "connect-src 'self'; img-src blob: data:; media-src blob:; frame-ancestors 'none'",
    ),
)


def inference_app(
    engine: Engine, inference: Inference, state: ServerState, access: Access, max_upload: int
) -> App:
    app = App(access, engine)
    _add_status_routes(app, engine, state)
    _add_inference_routes(app, inference)
    add_control_routes(app, state, max_upload)
    return app


def _add_status_routes(app: App, engine: Engine, state: ServerState) -> None:
    health, metadata = Routes(app, "Health", Api.HEALTH), Routes(app, "Metadata", Api.METADATA)
    config, stats = (
        Routes(app, "Metadata", Api.MODEL_CONFIG),
        Routes(app, "Metadata", Api.STATISTICS),
    )

    @health.get("/v2/health/live", "Whether the server answers", reply=OBJECT)
    async def server_live() -> Reply:
        return health_reply("live")

    @health.get("/v2/health/ready", "Whether every model is ready; if not, 400", reply=OBJECT)
    async def server_ready() -> Reply:
        return health_reply("ready", healthy=state.is_ready())

    @health.get(f"{_MODEL}/ready", "Whether the model is ready; if not, 400")
    async def model_ready(name: str, version: int | None = None) -> None:
        if not state.is_model_ready(name, version):
            raise InferenceError("Model version not ready")

    @metadata.get("/v2", "Name, version and extensions", reply=ref("ServerMetadata"))
    async def server_metadata() -> object:
        return state.server()

    @metadata.get("/docs", "A page on which to try each model", reply_types=["text/html"])
    async def docs_page() -> Reply:
        return Reply(200, files(__package__).joinpath("docs_page.html").read_bytes(), _PAGE)

    @metadata.get(_MODEL, "Inputs and outputs", reply=ref("ModelMetadata"))
    async def model_metadata(name: str, version: int | None = None) -> object:
        return state.model(name, version)

    @config.get(f"{_MODEL}/config", "Triton's ModelConfig, with defaults", reply=OBJECT)
    async def model_config(name: str, version: int | None = None) -> object:
        return to_json(engine.model(name, version).spec.config)

    @stats.get("/v2/models/stats", "For every model", reply=ref("Statistics"), name="statistics")
    @stats.get(f"{_MODEL}/stats", "Counts and durations", reply=ref("Statistics"))
    async def model_statistics(name: str | None = None, version: int | None = None) -> object:
        return state.statistics(name, version)


def _add_inference_routes(app: App, inference: Inference) -> None:
    post = Routes(app, "Inference", Api.INFERENCE).post
    tensors = partial(post, body=InferenceRequest, body_types=BINARY, headers=[HEADER_LENGTH])
    flat = partial(post, body=ref("Generate"))
    events = "An event for each response, in the form that /{} gives, or an Error"

    @tensors(f"{_MODEL}/infer", "One response", reply=ref("InferenceResponse"), reply_types=BINARY)
    async def infer(name: str, version: int | None = None) -> Reply:
        return await inference.infer(name, version, current_exchange())

    @tensors(f"{_MODEL}/infer_stream", events.format("infer"), reply_types=EVENT_STREAM)
    async def infer_stream(name: str, version: int | None = None) -> EventStream:
        sent = current_exchange()
        return await inference.stream(name, version, sent, sent.lifetime, flat=False)

    @flat(f"{_MODEL}/generate", "One response, in flat JSON", reply=ref("Generated"))
    async def generate(name: str, version: int | None = None) -> Reply:
        return await inference.generate(name, version, _with_query())

    @flat(f"{_MODEL}/generate_stream", events.format("generate"), reply_types=EVENT_STREAM)
    async def generate_stream(name: str, version: int | None = None) -> EventStream:
        sent = _with_query()
        return await inference.stream(name, version, sent, sent.lifetime, flat=True)


def _with_query() -> Exchange:
    sent = current_exchange()
    sent.headers.query = request.query_string
    return sent
