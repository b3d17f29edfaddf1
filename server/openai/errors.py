"""OpenAI's shape for errors."""

import msgspec

from tercet.scheduler.errors import InferenceError
from tercet.server.http.replies import HttpError, Reply, status_of

_LONGEST_MESSAGE = 4096  # An error may quote the client.


class ApiError(HttpError):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message, status)
        self.param = param
        self.name = code


def error_reply(error: InferenceError, code: str | None = None) -> Reply:
    """`code` is for an error that is not an `ApiError`."""
    status = error.status if isinstance(error, HttpError) else status_of(error.code)
    param, code = (error.param, error.name) if isinstance(error, ApiError) else (None, code)
    fields = {
        "message": error.message[:_LONGEST_MESSAGE],
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": param,
        "code": code,
    }
    return Reply(status, msgspec.json.encode({"error": fields}))
