"""The live tree: what is running now, as JSON and as a page that draws it."""

from importlib.resources import files

import msgspec
import trio

from tercet.scheduler.engine import Engine

_MAX_REQUESTS = 500  # A page that polls must stay cheap under any load.


def tree(engine: Engine) -> bytes:
    now, statistics = trio.current_time(), engine.statistics()
    return msgspec.json.encode(
        {
            "live": statistics.live,
            "requests": engine.live_requests(_MAX_REQUESTS),
            "queues": [
                {"model": m.name, "version": m.version, "waiting": m.pending, "live": m.live}
                for m in statistics.models
            ],
            "recent_cancels": [
                {
                    "request": cancel.request,
                    "id": cancel.id,
                    "model": cancel.model,
                    "cause": cancel.cause,
                    "ago": now - cancel.at,
                    "released_after": cancel.released_after,
                }
                for cancel in engine.recent_cancels()
            ],
        }
    )


def page() -> bytes:
    return files("tercet.server.telemetry").joinpath("live_page.html").read_bytes()
