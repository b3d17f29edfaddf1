"""Declares routes whose errors have OpenAI's shape."""

from tercet.server.http.routes import App, Routes
from tercet.server.http.schemas import ref
from tercet.server.openai.replies import error_reply
from tercet.server.settings.restricted_apis import Api


class OpenAiRoutes(Routes):
    error_schema = ref("OpenAiError")
    error_reply = staticmethod(error_reply)

    def __init__(self, app: App) -> None:
        super().__init__(app, "OpenAI", Api.INFERENCE)
