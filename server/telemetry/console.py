"""What the console shows: the server's state, each model's last minutes, and the live requests."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import trio

from tercet.scheduler.custom_metrics import UNREADY
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.scheduler.engine import Engine
from tercet.scheduler.model import Model
from tercet.scheduler.recent import INTERVAL, KEPT, Duration, Recent
from tercet.scheduler.statistics import EngineStatistics, LiveRequest, ModelStatistics
from tercet.server.state import ServerState

_MAX_REQUESTS = 500  # A page that polls must stay cheap under any load.
_MAX_REASON = 4000


def tree(engine: Engine, statistics: EngineStatistics, *, ids: bool = True) -> dict[str, Any]:
    now, requests = trio.current_time(), engine.live_requests(_MAX_REQUESTS)
    return {
        "live": statistics.live,
        "requests": requests if ids else list(map(_without_id, requests)),
        "queues": [
            {"model": m.name, "version": m.version, "waiting": m.pending, "live": m.live}
            for m in statistics.models
        ],
        "recent_cancels": [
            {
                "request": cancel.request,
                "id": cancel.id if ids else "",
                "model": cancel.model,
                "cause": cancel.cause,
                "ago": now - cancel.at,
                "released_after": cancel.released_after,
            }
            for cancel in engine.recent_cancels()
        ],
    }


def snapshot(engine: Engine, state: ServerState, *, ids: bool, reasons: bool) -> dict[str, Any]:
    statistics, now = engine.statistics(), trio.current_time()
    models = sorted(_models(engine, state, statistics), key=lambda m: (m["name"], m["version"]))
    status = "stopping" if state.draining else "ready" if state.is_ready() else "not_ready"
    about = state.server()
    return tree(engine, statistics, ids=ids) | {
        "server": {"name": about["name"], "version": about["version"], "state": status},
        "interval": {"seconds": INTERVAL, "kept": KEPT, "elapsed": now % INTERVAL},
        "models": models if reasons else [model | {"reason": ""} for model in models],
    }


def _without_id(request: LiveRequest) -> LiveRequest:
    return replace(request, id="", steps=tuple(map(_without_id, request.steps)))


def _models(
    engine: Engine, state: ServerState, statistics: EngineStatistics
) -> Iterator[dict[str, Any]]:
    """Join the index, which knows the failed loads, with the engine, which knows what drains."""
    rows = {(row["name"], int(row.get("version", 0))): row for row in state.control.known_rows()}
    counted = {(model.name, model.version): model for model in statistics.models}
    for name, version in rows.keys() | counted.keys():
        row, numbers = rows.get((name, version), {}), counted.get((name, version))
        indexed, reason = row.get("state"), row.get("reason", "")
        if version in engine.versions(name):
            model = engine.model(name, version)
            status, reason = ("ready", reason) if model.ready else ("not_ready", _why_not(model))
        elif indexed == "LOADING":
            status = "loading"
        elif indexed == "UNAVAILABLE" and reason != "unloaded":
            status = "waiting" if reason.startswith("waiting for ") else "failed"
        elif indexed == "UNLOADING" or numbers is not None:
            status, reason = "unloading", ""
        else:
            status, reason = "unloaded", ""
        about = {"name": name, "version": version, "state": status, "reason": reason[:_MAX_REASON]}
        yield about if numbers is None else about | _traffic(numbers)


def _why_not(model: Model) -> str:
    if not isinstance(model, DynamicBatcher):
        steps = sorted({repr(leaf.spec.name) for leaf in model.leaves if not leaf.ready})
        return f"it needs {', '.join(steps)}"
    if model.outage is not None:
        return model.outage.removeprefix(f"model '{model.spec.name}' is not ready: ")
    if model.statistics().gauges.get(UNREADY):
        return "its is_ready does not return True"
    return "no worker serves it" if model.spec.remote else "its process is being restarted"


def _traffic(model: ModelStatistics) -> dict[str, Any]:
    now, recent = trio.current_time(), model.counters.recent
    minute = recent.last_minute(now)
    return {
        "waiting": model.pending,
        "running": model.live - model.pending,
        "restarts": model.counters.restarts,
        "rate": _rate(recent, now),
        "latency": minute.quantiles(Duration.REQUEST, (0.5, 0.9, 0.99)),  # NaN becomes null.
        "history": [
            (age, each.succeeded, each.failed, each.cancelled, *each.latency)
            for age, each in recent.since(now, KEPT)
        ],
    }


def _rate(recent: Recent, now: float) -> float:
    """Answers a second, over the present interval and the one before."""
    answers = sum(each.succeeded + each.failed + each.cancelled for _, each in recent.since(now, 2))
    return answers / (INTERVAL + now % INTERVAL)
