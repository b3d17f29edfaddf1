"""Declares routes whose errors have OpenAI's shape."""

from quart import Response

from tercet.server.http.routes import App, Routes, View
from tercet.server.http.schemas import ref
from tercet.server.http.views import as_response, current_exchange
from tercet.server.openai.api_key import KEY_HEADER
from tercet.server.openai.errors import ApiError
from tercet.server.openai.replies import error_reply
from tercet.server.settings.restricted_apis import Api


class OpenAiRoutes(Routes):
    error_schema = ref("OpenAiError")
    error_reply = staticmethod(error_reply)

    def __init__(self, app: App, *, needs_key: bool = True) -> None:
        super().__init__(app, "OpenAI", *[Api.INFERENCE] if needs_key else [])

    async def _respond(self, view: View, arguments: dict[str, object]) -> Response:
        headers = current_exchange().headers
        if any(self._app.access.missing(api, headers) == KEY_HEADER for api in self._apis):
            message = f"the API key is wrong or missing: send '{KEY_HEADER}: Bearer KEY'"
            response = as_response(error_reply(ApiError(message, 401, code="invalid_api_key")))
            response.headers["WWW-Authenticate"] = "Bearer"
            return response
        return await super()._respond(view, arguments)
