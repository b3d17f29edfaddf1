"""A Quart route whose errors have OpenAI's shape."""

import functools
from collections.abc import Awaitable, Callable

from quart import Response
from quart_trio import QuartTrio

from tercet.scheduler.errors import InferenceError
from tercet.server.http.replies import EventStream, Reply
from tercet.server.http.views import events_response, plain_response
from tercet.server.openai.replies import error_reply

View = Callable[..., Awaitable[Reply | EventStream | Response]]


def route(app: QuartTrio, methods: str, *paths: str) -> Callable[[View], None]:
    def register(view: View) -> None:
        @functools.wraps(view)
        async def respond(**arguments: object) -> Response:
            try:
                answer = await view(**arguments)
            except InferenceError as error:
                answer = error_reply(error)
            if isinstance(answer, EventStream):
                return events_response(answer)
            return plain_response(answer) if isinstance(answer, Reply) else answer

        for path in paths:
            app.add_url_rule(path, f"openai_{view.__name__}", respond, methods=methods.split())

    return register
