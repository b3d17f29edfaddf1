"""KServe v2 over HTTP, with Triton's binary tensors and streams where the server has them."""

import json
import re
from typing import Annotated, Any
from urllib.parse import SplitResult, quote

import msgspec

from tercet.scheduler.tensors import Tensor
from tercet.server.http import json_values
from tercet.server.tools.stress.client import Answer, Ask, Malformed, Output, Refused, Target
from tercet.server.tools.stress.http_wire import Exchange, check_size, open_exchange
from tercet.server.tools.stress.scenario import Caller, Manner

_HEADER_LENGTH = "Inference-Header-Content-Length"
_JSON = ("Content-Type", "application/json")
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


class HttpClient:
    metrics_offset = 2

    def __init__(self, url: SplitResult) -> None:
        self._url = url

    async def get(self, path: str) -> bytes:
        async with open_exchange(self._url) as exchange:
            await exchange.send(path)
            await _expect_success(exchange)
            return await exchange.read_all()

    async def server_metadata(self) -> dict[str, Any]:
        return _parse(await self.get("/v2"))

    async def model_metadata(self, model: str) -> dict[str, Any]:
        return _parse(await self.get(_path(model)))

    async def model_config(self, model: str) -> dict[str, Any]:
        return _parse(await self.get(f"{_path(model)}/config"))

    async def infer(self, target: Target, ask: Ask) -> None:
        caller, parameters = ask.caller, dict(ask.parameters)
        if caller.manner is Manner.DEADLINE and target.is_tercet:
            parameters["deadline_ms"] = caller.ms
        route = "infer"
        if target.decoupled:
            route = "infer_stream" if target.is_tercet else "generate_stream"
        if route == "generate_stream":
            flat = {tensor.name: json_values.unpack(tensor) for tensor in caller.inputs}
            body, headers = msgspec.json.encode({"id": ask.id, **parameters, **flat}), [_JSON]
        else:
            body, headers = _encode(caller, ask.id, parameters, binary=_is_binary(target, caller))
        async with open_exchange(self._url) as exchange:
            exchange.before_read = ask.before_read
            cut = caller.manner is Manner.CUT_OFF
            await exchange.send(f"{_path(target.model)}/{route}", body, *headers, cut=cut)
            if cut:
                return
            await _expect_success(exchange)
            if target.decoupled:
                await _read_events(exchange, target, ask)
            else:
                ask.on_answer(_decode_body(await exchange.read_all(), exchange.headers))

    def close(self) -> None:
        """No connection outlives its call."""


def tensor_json(tensor: Tensor) -> dict[str, Any]:
    return _described(tensor) | {"data": json_values.unpack(tensor)}


def _described(tensor: Tensor) -> dict[str, Any]:
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}


def _path(model: str) -> str:
    return f"/v2/models/{quote(model, safe='')}"


def _is_binary(target: Target, caller: Caller) -> bool:
    """Triton has no JSON for 16-bit floats, and a BYTES output need not be text."""
    outputs = {spec.datatype for spec in target.interface.outputs}
    halves = {"FP16", "BF16"} & (outputs | {tensor.datatype for tensor in caller.inputs})
    wanted = caller.binary or bool(halves) or "BYTES" in outputs
    return wanted and "binary_tensor_data" in target.extensions and not target.decoupled


def _encode(
    caller: Caller, request_id: str, parameters: dict[str, bool | int], *, binary: bool
) -> tuple[bytes, list[tuple[str, str]]]:
    inputs = [
        _described(t) | {"parameters": {"binary_data_size": len(t.data)}}
        if binary
        else tensor_json(t)
        for t in caller.inputs
    ]
    message: dict[str, Any] = {"id": request_id, "inputs": inputs}
    if caller.outputs:
        form = {"parameters": {"binary_data": True}} if binary else {}
        message["outputs"] = [{"name": name, **form} for name in caller.outputs]
    elif binary:
        parameters = parameters | {"binary_data_output": True}
    if parameters:
        message["parameters"] = parameters
    head = msgspec.json.encode(message)
    if not binary:
        return head, [_JSON]
    headers = [("Content-Type", "application/octet-stream"), (_HEADER_LENGTH, str(len(head)))]
    return b"".join([head, *(tensor.data for tensor in caller.inputs)]), headers


async def _expect_success(exchange: Exchange) -> None:
    await exchange.read_head()
    if exchange.status != 200:
        body = await exchange.read_all()
        try:
            message = str(_parse(body.removeprefix(b"data:"))["error"])
        except (Malformed, KeyError):
            message = body.decode(errors="replace").strip()
        retry = b"retry-after" in exchange.headers
        raise Refused(exchange.status, f"HTTP {exchange.status}", message, retry=retry)


async def _read_events(exchange: Exchange, target: Target, ask: Ask) -> None:
    pending = bytearray()
    while data := await exchange.read_some():
        searched = max(0, len(pending) - 3)
        pending += data
        check_size(pending)
        while end := _EVENT_END.search(pending, searched):
            lines, pending, searched = pending[: end.start()].splitlines(), pending[end.end() :], 0
            if payload := b"\n".join(line[5:] for line in lines if line.startswith(b"data:")):
                event = _parse(payload)
                if list(event) == ["error"]:
                    raise Refused(None, "an error in the stream", str(event["error"]))
                ask.on_answer(_decode(event, b"") if target.is_tercet else _flat(event, target))
    if pending.strip():
        raise Malformed("the stream ended inside an event")


def _parse(text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)  # Unlike msgspec it reads NaN, which Triton writes.
    except (ValueError, RecursionError) as error:
        raise Malformed(f"not JSON ({error}): {text[:80]!r}") from None
    if not isinstance(value, dict):
        raise Malformed(f"not a JSON object: {text[:80]!r}")
    return value


def _decode_body(body: bytes, headers: dict[bytes, bytes]) -> Answer:
    length = headers.get(_HEADER_LENGTH.lower().encode(), b"%d" % len(body))
    if not (length.isdigit() and len(length) < 20 and int(length) <= len(body)):
        raise Malformed(f"{_HEADER_LENGTH} is {length!r}, for a body of {len(body)} bytes")
    return _decode(_parse(body[: int(length)]), body[int(length) :])


def _decode(message: dict[str, Any], tail: bytes) -> Answer:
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


def _flat(event: dict[str, Any], target: Target) -> Answer:
    """Any other key of a `/generate_stream` event is a parameter."""
    outputs = [
        Output(spec.name, None, None, value if isinstance(value, list) else [value])
        for spec in target.interface.outputs
        if (value := event.get(spec.name)) is not None
    ]
    return Answer(str(event.get("id", "")), str(event.get("model_name", "")), outputs)
