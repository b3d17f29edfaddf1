"""The one error that crosses layers. Each front end turns its code into a status."""

from enum import IntEnum


class Code(IntEnum):
    """Why a request failed. The first eight are Triton's codes, with Triton's numbers."""

    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7
    DEADLINE_EXCEEDED = 100


class InferenceError(Exception):
    """A failure to report to the caller. By default it is the caller's own mistake."""

    def __init__(self, message: str, code: Code = Code.INVALID_ARG) -> None:
        super().__init__(message)
        self.message = str(message)
        self.code = Code(code)
