"""OpenAI's shapes for errors and events."""

import msgspec

from tercet.model_repo.backends.llm.request import TooLong
from tercet.scheduler.errors import InferenceError
from tercet.server.http.replies import HttpError, Reply, status_of
from tercet.server.openai.errors import ApiError

DONE = b"data: [DONE]\n\n"
_LONGEST_MESSAGE = 4096  # An error may quote the client, who may have sent a great deal.


def error_reply(error: InferenceError) -> Reply:
    code = "context_length_exceeded" if isinstance(error, TooLong) else None
    param, code = (error.param, error.name) if isinstance(error, ApiError) else (None, code)
    status = error.status if isinstance(error, HttpError) else status_of(error.code)
    fields = {
        "message": error.message[:_LONGEST_MESSAGE],
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": param,
        "code": code,
    }
    return Reply(status, msgspec.json.encode({"error": fields}))


def json_reply(value: object) -> Reply:
    return Reply(200, msgspec.json.encode(value))


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def error_event(error: InferenceError) -> bytes:
    return event(error_reply(error).body)
