"""The routes of language models, which `tercet serve`, `tercet llm` and the proxy all have."""

from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol, TypeVar

from quart import request

from tercet.server.http.replies import EventStream, Reply
from tercet.server.http.routes import App
from tercet.server.http.schemas import EVENT_STREAM, OBJECT, ref
from tercet.server.http.views import current_exchange
from tercet.server.openai.completion_bodies import BodyReader
from tercet.server.openai.errors import ApiError
from tercet.server.openai.replies import json_reply
from tercet.server.openai.requests import (
    CHAT,
    COMPLETIONS,
    DETOKENIZE,
    TOKENIZE,
    Chat,
    Completion,
    Detokenize,
    Tokenize,
    is_called,
)
from tercet.server.openai.routes import OpenAiRoutes
from tercet.server.settings.fields import Settings

T = TypeVar("T")
U = TypeVar("U")


class Completer(Protocol[T, U]):
    """What serves the routes: local models, or the proxy. Its methods raise `InferenceError`."""

    def parse(self, path: str, data: bytes) -> T:
        """Read the body that was posted to `path`. This may run in another thread."""

    def parse_for_tokenizer(self, path: str, data: bytes) -> U: ...

    async def models(self) -> list[dict[str, Any]]: ...

    async def complete(self, completion: T, lifetime: ExitStack) -> Reply | EventStream:
        """Answer a completion. The work is cancelled when `lifetime` closes."""

    async def tokenize(self, request: U) -> Reply: ...


def add_completion_routes(app: App, completer: Completer[T, U], settings: Settings) -> None:
    reader, routes = BodyReader(settings), OpenAiRoutes(app)

    @routes.get("/v1/models", "The models of these routes", reply=OBJECT, name="language_models")
    async def models() -> Reply:
        return json_reply({"object": "list", "data": await completer.models()})

    @routes.get("/v1/models/<path:name>", "One of them", reply=OBJECT, name="language_model")
    async def model(name: str) -> Reply:
        for entry in await completer.models():
            if is_called(str(entry.get("id")), name):
                return json_reply(entry)
        raise ApiError(f"The model '{name}' does not exist", 404, code="model_not_found")

    post = partial(routes.post, reply=ref("Choices"), reply_types=EVENT_STREAM)

    @post(COMPLETIONS, "Continue a prompt", body=Completion)
    @post(CHAT, "Answer a conversation", body=Chat, name="chat")
    async def complete() -> Reply | EventStream:
        completion = await reader.read(request.path, current_exchange(), completer.parse)
        return await completer.complete(completion, current_exchange().lifetime)

    @routes.post(TOKENIZE, "The tokens of a text or a conversation", body=Tokenize, reply=OBJECT)
    @routes.post(DETOKENIZE, "The text of tokens", body=Detokenize, reply=OBJECT, name="detokenize")
    async def tokenize() -> Reply:
        parse = completer.parse_for_tokenizer
        return await completer.tokenize(await reader.read(request.path, current_exchange(), parse))
