"""The bodies of the model repository's routes."""

from typing import Any, TypeVar

import msgspec

from tercet.scheduler.errors import InferenceError
from tercet.server.http.bodies import Bodies
from tercet.server.http.guard import Exchange
from tercet.server.offload import offload

_LONG = 64 << 10


class Index(msgspec.Struct):
    ready: bool = False


class Order(msgspec.Struct):
    parameters: dict[str, Any] = {}

    def __post_init__(self) -> None:
        for name, value in self.parameters.items():
            if name.startswith("file:") and isinstance(value, str):
                self.parameters[name] = msgspec.convert("".join(value.split()), bytes)  # Base64.


Body = TypeVar("Body", Index, Order)


async def read(kind: type[Body], sent: Exchange, bodies: Bodies) -> Body:
    """The body may be empty. Raises `InferenceError`."""
    encoding = sent.headers.get(b"content-encoding")

    def parse() -> Body:
        text = bodies.decoded(sent.body, encoding) if encoding else sent.body
        if len(text) > bodies.max_json_size:
            limit = f"{bodies.max_json_size} bytes (--http-max-json-size)"
            raise InferenceError(f"the request's JSON is over the limit of {limit}")
        try:
            return msgspec.json.decode(text.decode("utf-8-sig").strip() or "{}", type=kind)
        except (ValueError, RecursionError) as error:
            raise InferenceError(f"failed to parse the request JSON buffer: {error}") from None

    return await offload(bool(encoding) or len(sent.body) > _LONG, parse)
