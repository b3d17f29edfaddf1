"""Declares a route once: its path, its access rule, its OpenAPI entry and its view."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from quart import Response
from quart_trio import QuartTrio
from werkzeug.exceptions import HTTPException

from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import InferenceError
from tercet.server.extensions.access import Access
from tercet.server.http import openapi
from tercet.server.http.model_operations import add_models
from tercet.server.http.replies import HttpError, Reply, error_body, error_reply
from tercet.server.http.schemas import OBJECT, ref
from tercet.server.http.views import as_response, clearing_frames, current_exchange
from tercet.server.settings.restricted_apis import Api

View = TypeVar("View", bound=Callable[..., Awaitable[object]])

_OPTIONAL = re.compile(r"\[(.*)\]")


class App(QuartTrio):
    """A port's Quart app. It serves `/openapi.json`, and its errors are JSON."""

    def __init__(self, access: Access | None = None, engine: Engine | None = None) -> None:
        """The document describes the models of `engine` too."""
        super().__init__("tercet.server.http", static_folder=None)
        self.config.update(MAX_CONTENT_LENGTH=None, BODY_TIMEOUT=None, RESPONSE_TIMEOUT=None)
        self.url_map.merge_slashes = False
        self._engine = engine
        self.access = access or Access()
        self.operations: dict[tuple[str, str], openapi.Operation] = {}

        metadata = Routes(self, "Metadata", Api.METADATA)

        @metadata.get("/openapi.json", "This document", reply=OBJECT, name="openapi")
        async def describe() -> object:
            return self.describe()

        @self.errorhandler(HTTPException)
        async def no_route(error: HTTPException) -> Response:
            response = as_response(Reply(error.code or 500, error_body(error.name)))
            response.headers.extend(field for field in error.get_headers() if field[0] == "Allow")
            return response

    def describe(self) -> dict[str, Any]:
        document = openapi.document(self.operations)
        return document if self._engine is None else add_models(document, self._engine)


class Routes:
    """A group of routes with one OpenAPI tag, whose callers need access to each of `apis`."""

    error_schema = ref("Error")
    error_reply = staticmethod(error_reply)

    def __init__(self, app: App, tag: str, *apis: Api) -> None:
        self._app = app
        self._tag = tag
        self._apis = apis

    def route(
        self, method: str, path: str, summary: str | None, *, name: str = "", **entry: Any
    ) -> Callable[[View], View]:
        """Declare a view, which returns what `as_response` takes or raises `InferenceError`.

        `entry` has the fields of `openapi.Operation`, whose name is by default the view's. A route
        with no summary is left out of the document. `[/versions/<int:version>]` in a path gives one
        route with that part and one without, and a final `[/]` allows a trailing slash.
        """
        app, strict = self._app, not path.endswith("[/]")
        path = path.removesuffix("[/]")
        suffixes = {_OPTIONAL.sub(r"\1", path): "_of_version", _OPTIONAL.sub("", path): ""}

        def register(view: View) -> View:
            async def respond(**arguments: object) -> Response:
                return await self._respond(view, arguments)

            for rule, suffix in suffixes.items():
                endpoint = str(len(app.view_functions))
                app.add_url_rule(rule, endpoint, respond, methods=[method], strict_slashes=strict)
                if summary is not None:
                    operation_id = (name or view.__name__) + suffix
                    app.operations[method, rule] = openapi.Operation(
                        operation_id, self._tag, summary, self.error_schema, **entry
                    )
            return view

        return register

    def get(self, path: str, summary: str | None, **entry: Any) -> Callable[[View], View]:
        return self.route("GET", path, summary, **entry)

    def post(self, path: str, summary: str | None, **entry: Any) -> Callable[[View], View]:
        return self.route("POST", path, summary, **entry)

    async def _respond(self, view: View, arguments: dict[str, object]) -> Response:
        for api in self._apis:
            if key := self._app.access.missing(api, current_exchange().headers):
                message = f"This API is restricted, expecting header '{key}'"
                return as_response(error_reply(HttpError(message, 403)))
        try:
            with clearing_frames():
                return as_response(await view(**arguments))
        except InferenceError as error:
            # Until its claim is freed, others that are growing beside it would be refused too.
            current_exchange().drop_body()
            return as_response(self.error_reply(error))
