"""An error with the fields that OpenAI's clients read."""

from tercet.server.http.replies import HttpError


class ApiError(HttpError):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message, status)
        self.param = param
        self.name = code
