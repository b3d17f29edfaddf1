"""The routes for operators: metrics, and the console.

Both ports serve the console, so that it works wherever a browser can reach the server. Only the
metrics port shows request ids, because one client must not learn another's.
"""

from importlib.resources import files

import msgspec

from tercet.scheduler.engine import Engine
from tercet.server.extensions.access import Access
from tercet.server.http.replies import Reply
from tercet.server.http.routes import App, Routes
from tercet.server.http.schemas import OBJECT
from tercet.server.http.views import current_exchange
from tercet.server.net.port import Port
from tercet.server.settings.metrics_config import MetricsConfig
from tercet.server.settings.restricted_apis import Api
from tercet.server.state import ServerState
from tercet.server.system import machine
from tercet.server.telemetry import console, metrics

_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "frame-ancestors 'none'; form-action 'none'; connect-src 'self'"
)
_FRESH = (("Content-Type", "application/json"), ("Cache-Control", "no-store"))


def metrics_app(
    engine: Engine, state: ServerState, access: Access, config: MetricsConfig, *, cpu: bool
) -> App:
    app, meter = App(access), machine.Meter()
    public = Routes(app, "Monitoring")
    debug = Routes(app, "Monitoring", Api.STATISTICS, Api.INFERENCE)

    @public.get(
        "/metrics[/]", "Prometheus' text format", reply_types=["text/plain"], name="metrics"
    )
    async def scrape() -> Reply:
        text = metrics.render(engine.statistics(), config) + (meter.render() if cpu else "")
        return Reply(200, text.encode(), (("Content-Type", metrics.CONTENT_TYPE),))

    @debug.get("/debug/tree", "Live requests, queues and recent cancels", reply=OBJECT)
    async def live_tree() -> object:
        return console.tree(engine, engine.statistics())

    @debug.get("/debug/requests/<int:number>", "A live request's whole id, or null", reply=OBJECT)
    async def whole_id(number: int) -> object:
        ids = (call.request.id for call in engine.live_calls() if call.number == number)
        return {"id": next(ids, None)}

    @public.get("/", "The console", reply_types=["text/html"])
    @public.get("/debug[/]", "The same page as /", reply_types=["text/html"], name="live_page")
    async def front_page() -> Reply:
        return _page(_POLICY)

    _add_snapshot_route(app, engine, state, None)
    return app


def add_console(app: App, engine: Engine, state: ServerState, http: Port, ids: Port | None) -> None:
    """Serve the console at the HTTP port's root. It moves on to the port `ids` if that answers."""
    ports: dict[str, object] = {"http": _number(http)}
    policy = _POLICY
    if ids is not None:
        host = ids.address.rpartition(":")[0]
        ports |= {"metrics": _number(ids), "host": host, "is_loopback": ids.is_loopback}
        policy += f" http://*:{_number(ids)}"

    @Routes(app, "Monitoring").get("/", "The console", reply_types=["text/html"])
    async def console_page() -> Reply:
        return _page(policy)

    _add_snapshot_route(app, engine, state, ports)


def _add_snapshot_route(
    app: App, engine: Engine, state: ServerState, ports: dict[str, object] | None
) -> None:
    """`ports` is None on the metrics port itself."""
    debug = Routes(app, "Monitoring", Api.STATISTICS, Api.INFERENCE)

    @debug.get("/debug/console", "What the console draws; its form may change", reply=OBJECT)
    async def snapshot() -> Reply:
        # A reason may quote a model's files, so it is restricted as the repository's index is.
        needed = app.access.missing(Api.MODEL_REPOSITORY, current_exchange().headers)
        shown = console.snapshot(engine, state, ids=ports is None, reasons=needed is None)
        body = msgspec.json.encode(shown | {"ports": ports, "reasons_need": needed})
        return Reply(200, body, _FRESH)


def _page(policy: str) -> Reply:
    """The page holds no data. It is never restricted, so that it can ask for the secret header."""
    page = files("tercet.server.telemetry").joinpath("console.html").read_bytes()
    kind = "text/html; charset=utf-8"
    return Reply(200, page, (("Content-Type", kind), ("Content-Security-Policy", policy)))


def _number(port: Port) -> int:
    return int(port.address.rpartition(":")[2])
