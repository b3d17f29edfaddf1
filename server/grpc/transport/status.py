"""How a call ends: gRPC's status codes, and the trailers that carry them."""

from enum import IntEnum
from urllib.parse import quote

from tercet.scheduler.errors import Code, InferenceError
from tercet.server.grpc.transport.limits import MAX_STATUS_MESSAGE

Headers = list[tuple[bytes, bytes]]


class Status(IntEnum):
    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14


# Every other code has a status of the same name.
_RENAMED = {Code.INVALID_ARG: Status.INVALID_ARGUMENT, Code.UNSUPPORTED: Status.UNIMPLEMENTED}
_PLAIN = bytes(range(0x20, 0x7F)).replace(b"%", b"")
_LONGEST_CHARACTER = len("%F0%9F%8E%BB")


class RpcError(Exception):
    """Ends the whole call, where an `InferenceError` may end just one request of a stream."""

    def __init__(self, status: Status, message: str, http_status: int = 200) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.http_status = http_status


def status_of(code: Code) -> Status:
    return _RENAMED.get(code) or Status[code.name]


def trailers_of(error: RpcError | InferenceError) -> Headers:
    status = error.status if isinstance(error, RpcError) else status_of(error.code)
    return [(b"grpc-status", b"%d" % status), (b"grpc-message", encode_message(error.message))]


def encode_message(message: str) -> bytes:
    """Percent-encode a message. A long one loses its middle, since a traceback's end matters."""
    text = _quote(message[: MAX_STATUS_MESSAGE + 1])
    if len(text) > MAX_STATUS_MESSAGE:
        keep = half = MAX_STATUS_MESSAGE // 2 - 8
        while (over := max(len(_quote(message[:keep])), len(_quote(message[-keep:]))) - half) > 0:
            keep -= over // _LONGEST_CHARACTER + 1
        text = _quote(f"{message[:keep]} ... {message[-keep:]}")
    return text.encode()


def _quote(message: str) -> str:
    text = quote(message, _PLAIN, errors="backslashreplace")
    # HTTP/2 forbids a space at either end of a value.
    if text.startswith(" "):
        text = "%20" + text[1:]
    return text[:-1] + "%20" if text.endswith(" ") else text
