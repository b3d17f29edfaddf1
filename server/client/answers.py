"""A remote server's response, before it is checked, and the ways in which a call can fail."""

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
        self.status = status  # This is HTTP's, or the nearest to gRPC's. A stream's error has none.
        self.message = message
        self.retry = retry  # The response has a Retry-After header.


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
