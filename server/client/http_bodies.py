"""Encodes KServe v2 requests and decodes their responses: JSON, binary tensors and events."""

import json
import re
from typing import Annotated, Any
from urllib.parse import quote

import msgspec
import trio

from tercet.scheduler.messages import Request
from tercet.scheduler.tensors import Tensor
from tercet.server.client.answers import Answer, Malformed, Output, Refused
from tercet.server.client.http_pool import Exchange, check_size
from tercet.server.http import json_values

JSON = ("Content-Type", "application/json")
_HEADER_LENGTH = "Inference-Header-Content-Length"
_EVENT_END = re.compile(rb"\r?\n\r?\n")
_Size = Annotated[int, msgspec.Meta(ge=0)]


class _OutputParameters(msgspec.Struct):
    binary_data_size: _Size | None = None


class _Output(msgspec.Struct):
    name: str
    datatype: str
    shape: tuple[_Size, ...]
    data: Any = None
    parameters: _OutputParameters | None = None


class _Response(msgspec.Struct):
    model_name: str
    outputs: list[_Output] = []
    id: str | None = None


def model_path(model: str, version: int | None = None) -> str:
    path = f"/v2/models/{quote(model, safe='', errors='surrogateescape')}"
    return path if version is None else f"{path}/versions/{version:d}"


def tensor_json(tensor: Tensor) -> dict[str, Any]:
    return _described(tensor) | {"data": json_values.unpack(tensor)}


def encode(
    request: Request, *, binary_inputs: bool, binary_outputs: bool
) -> tuple[bytes, list[tuple[str, str]]]:
    """Return a request's body and its headers."""
    inputs = [
        _described(t) | {"parameters": {"binary_data_size": len(t.data)}}
        if binary_inputs
        else tensor_json(t)
        for t in request.inputs
    ]
    message: dict[str, Any] = {"id": request.id, "inputs": inputs}
    parameters = request.parameters
    if request.outputs:
        form = {"parameters": {"binary_data": True}} if binary_outputs else {}
        message["outputs"] = [{"name": name, **form} for name in request.outputs]
    elif binary_outputs:
        parameters = parameters | {"binary_data_output": True}
    if parameters:
        message["parameters"] = msgspec.Raw(json.dumps(parameters))  # msgspec has no NaN.
    head = msgspec.json.encode(message)
    if not binary_inputs:
        return head, [JSON]
    headers = [("Content-Type", "application/octet-stream"), (_HEADER_LENGTH, str(len(head)))]
    return b"".join([head, *(tensor.data for tensor in request.inputs)]), headers


async def expect_success(exchange: Exchange) -> None:
    """Read the response's head. Raises `Refused` unless its status is 200."""
    await exchange.read_head()
    if exchange.status != 200:
        raise refusal(exchange, await exchange.read_all())


async def read_success(exchange: Exchange) -> bytes:
    """Return the whole body. Raises `Refused` unless the status is 200."""
    await expect_success(exchange)
    return await exchange.read_all()


def refusal(exchange: Exchange, body: bytes) -> Refused:
    try:
        message = str(parse(body.removeprefix(b"data:"))["error"])
    except (Malformed, KeyError):
        message = body.decode(errors="replace").strip()
    retry = b"retry-after" in exchange.headers
    return Refused(exchange.status, f"HTTP {exchange.status}", message, retry=retry)


class Events:
    """A body of server-sent events, each a JSON object. A cancelled read loses nothing."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._pending = bytearray()

    async def next(self) -> dict[str, Any] | None:
        """Return the next event, or None at the end. An error event raises `Refused`."""
        await trio.lowlevel.checkpoint()
        pending, searched = self._pending, 0
        while True:
            if end := _EVENT_END.search(pending, searched):
                lines, searched = pending[: end.start()].splitlines(), 0
                del pending[: end.end()]
                if payload := b"\n".join(line[5:] for line in lines if line.startswith(b"data:")):
                    event = parse(payload)
                    if list(event) == ["error"]:
                        raise Refused(None, "an error in the stream", str(event["error"]))
                    return event
            elif data := await self._exchange.read_some():
                searched = max(0, len(pending) - 3)
                pending += data
                check_size(pending)
            elif pending.strip():
                raise Malformed("the stream ended inside an event")
            else:
                return None


def parse(text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)  # Unlike msgspec it reads NaN, which Triton writes.
    except (ValueError, RecursionError) as error:
        raise Malformed(f"not JSON ({error}): {text[:80]!r}") from None
    if not isinstance(value, dict):
        raise Malformed(f"not a JSON object: {text[:80]!r}")
    return value


async def read_answer(exchange: Exchange) -> Answer:
    """Read the response of `/infer`. Raises `Refused` or `Malformed`."""
    body = await read_success(exchange)
    length = exchange.headers.get(_HEADER_LENGTH.lower().encode(), b"%d" % len(body))
    if not (length.isdigit() and len(length) < 20 and int(length) <= len(body)):
        raise Malformed(f"{_HEADER_LENGTH} is {length!r}, for a body of {len(body)} bytes")
    return decode(parse(body[: int(length)]), body[int(length) :])


def decode(message: dict[str, Any], tail: bytes = b"") -> Answer:
    try:
        response = msgspec.convert(message, _Response)
        outputs, offset = [], 0
        for output in response.outputs:
            data: bytes | list[Any]
            if output.parameters and (size := output.parameters.binary_data_size) is not None:
                data, offset = tail[offset : offset + size], offset + size
            else:
                data = [] if output.data is None else json_values.flatten(output.data)
            outputs.append(Output(output.name, output.datatype, output.shape, data))
    except ValueError as error:
        raise Malformed(f"not an inference response: {error}") from None
    if offset != len(tail):
        raise Malformed(f"the outputs claim {offset} binary bytes, and {len(tail)} follow")
    return Answer(response.id or "", response.model_name, outputs)


def _described(tensor: Tensor) -> dict[str, Any]:
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
