"""What every Quart view needs: its app, its request, its access rule, and kinds of response."""

import traceback
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, TypeVar, cast

import msgspec
from quart import Response, current_app, request
from quart_trio import QuartTrio
from werkzeug.exceptions import HTTPException

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.tensors import Data
from tercet.server.extensions.access import Access
from tercet.server.http import openapi
from tercet.server.http.middleware import SCOPE_KEY, Exchange
from tercet.server.http.replies import (
    EVENTS,
    EventStream,
    HttpError,
    Reply,
    error_body,
    error_reply,
)
from tercet.server.net.offload import SHORT
from tercet.server.settings.restricted_apis import Api

View = TypeVar("View", bound=Callable[..., Any])

_PIECE = 256 << 10  # Hypercorn copies what it is given several times.


class _App(QuartTrio):
    async def dispatch_request(self, *args: Any, **kwargs: Any) -> Any:
        with _forgetting():
            return await super().dispatch_request(*args, **kwargs)


@contextmanager
def _forgetting() -> Iterator[None]:
    """Quart leaves an error or a cancel in a cycle, where its frames would keep their tensors."""
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise


def new_app(access: Access | None = None) -> QuartTrio:
    app = _App("tercet.server.http", static_folder=None)
    app.config.update(MAX_CONTENT_LENGTH=None, BODY_TIMEOUT=None, RESPONSE_TIMEOUT=None)
    app.url_map.merge_slashes = False
    app.url_map.redirect_defaults = False

    async def check_access() -> None:
        if access is None or request.endpoint is None:
            return
        for api in getattr(app.view_functions[request.endpoint], "apis", [Api.INFERENCE]):
            if key := access.missing(api, current_exchange().headers):
                raise HttpError(f"This API is restricted, expecting header '{key}'", 403)

    if access is not None and access.secrets:
        app.before_request(check_access)

    @app.get("/openapi.json")
    @part_of(Api.METADATA)
    async def describe() -> Response:
        return json_response(openapi.document(app.url_map))

    @app.errorhandler(InferenceError)
    async def refused(error: InferenceError) -> Response:
        return plain_response(error_reply(error))

    @app.errorhandler(HTTPException)
    async def no_route(error: HTTPException) -> Response:
        response = plain_response(Reply(error.code or 500, error_body(error.name)))
        response.headers.extend(field for field in error.get_headers() if field[0] == "Allow")
        return response

    return app


def part_of(*apis: Api) -> Callable[[View], View]:
    """A caller needs access to each of them. A view that says nothing is part of inference."""

    def mark(view: View) -> View:
        vars(view)["apis"] = apis
        return view

    return mark


def current_exchange() -> Exchange:
    return cast(dict[str, Exchange], request.scope)[SCOPE_KEY]


def plain_response(reply: Reply) -> Response:
    if reply.claim is not None or reply.size > SHORT:
        sent = current_exchange()
        sent.lifetime.enter_context(reply.claim or sent.bodies.responses.claim(None, reply.size))
    if reply.size <= SHORT and not reply.rest:
        return current_app.response_class(reply.body, reply.status, dict(reply.headers))
    parts = deque([reply.body, *reply.rest])
    current_exchange().lifetime.callback(parts.clear)  # Quart's response is in a cycle.

    async def whole() -> AsyncGenerator[Data, None]:
        while parts:
            yield parts.popleft()

    headers = dict(reply.headers) | {"Content-Length": str(reply.size)}
    return current_app.response_class(_in_pieces(whole()), reply.status, headers)


def json_response(value: object) -> Response:
    return plain_response(Reply(200, msgspec.json.encode(value)))


def events_response(stream: EventStream) -> Response:
    return current_app.response_class(_in_pieces(stream.events), stream.status, dict(EVENTS))


async def _in_pieces(parts: AsyncGenerator[Data, None]) -> AsyncIterator[bytes]:
    async with aclosing(parts):
        with _forgetting():
            async for part in parts:
                try:
                    for start in range(0, len(part), _PIECE):
                        yield bytes(part[start : start + _PIECE])
                finally:
                    del part  # The next may be long in coming.
