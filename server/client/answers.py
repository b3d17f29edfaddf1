"""What a remote server answers, before anyone has checked it, and how that can go wrong."""

from dataclasses import dataclass
from typing import Any

MAX_RESPONSE = 1 << 30


class Broken(Exception):
    """There was no connection, or it ended before the answer did."""


class Malformed(Exception):
    """The answer is not what the protocol says."""


class Refused(Exception):
    """The server answered with an error."""

    def __init__(self, status: int | None, title: str, message: str, *, retry: bool = False):
        super().__init__(f"{title}: {message}" if message else title)
        self.status = status  # HTTP's, or the nearest to gRPC's. An error in a stream has none.
        self.message = message
        self.retry = retry  # It has a Retry-After header.


@dataclass(frozen=True, slots=True)
class Output:
    name: str
    datatype: str | None  # `/generate_stream` states neither this nor the shape.
    shape: tuple[int, ...] | None
    data: bytes | list[Any]


@dataclass(frozen=True, slots=True)
class Answer:
    id: str
    model: str
    outputs: list[Output]
