"""OpenAI's shapes for errors and events."""

import msgspec

from tercet.model_repo.backends.llm.request import TooLong
from tercet.scheduler.errors import InferenceError
from tercet.server.http.replies import Reply
from tercet.server.openai import errors

DONE = b"data: [DONE]\n\n"


def error_reply(error: InferenceError) -> Reply:
    code = "context_length_exceeded" if isinstance(error, TooLong) else None
    return errors.error_reply(error, code)


def json_reply(value: object) -> Reply:
    return Reply(200, msgspec.json.encode(value))


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def error_event(error: InferenceError) -> bytes:
    return event(error_reply(error).body)
