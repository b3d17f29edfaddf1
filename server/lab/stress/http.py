"""KServe v2 over HTTP, with Triton's binary tensors and streams where the server has them."""

from typing import Any
from urllib.parse import SplitResult

import msgspec

from tercet.scheduler.messages import Parameters, Request
from tercet.server.client import http_bodies
from tercet.server.client.answers import Answer, Output
from tercet.server.client.http_bodies import JSON, Events, model_path, parse
from tercet.server.client.http_pool import open_exchange
from tercet.server.http import json_values
from tercet.server.lab.stress.client import Attempt, Target
from tercet.server.lab.stress.scenario import Behavior, Caller


class HttpClient:
    metrics_offset = 2

    def __init__(self, url: SplitResult) -> None:
        self._url = url

    async def get(self, path: str) -> bytes:
        async with open_exchange(self._url) as exchange:
            await exchange.send(path)
            return await http_bodies.read_success(exchange)

    async def server_metadata(self) -> dict[str, Any]:
        return parse(await self.get("/v2"))

    async def model_metadata(self, model: str) -> dict[str, Any]:
        return parse(await self.get(model_path(model)))

    async def model_config(self, model: str) -> dict[str, Any]:
        return parse(await self.get(f"{model_path(model)}/config"))

    async def is_ready(self, model: str) -> bool:
        await self.get(f"{model_path(model)}/ready")
        return True

    async def infer(self, target: Target, attempt: Attempt) -> None:
        caller = attempt.caller
        parameters: Parameters = dict(attempt.parameters)
        if caller.behavior is Behavior.DEADLINE and target.is_tercet:
            parameters["deadline_ms"] = caller.ms
        route = "infer"
        if target.decoupled:
            route = "infer_stream" if target.is_tercet else "generate_stream"
        if route == "generate_stream":
            flat = {tensor.name: json_values.unpack(tensor) for tensor in caller.inputs}
            body, headers = msgspec.json.encode({"id": attempt.id, **parameters, **flat}), [JSON]
        else:
            request = Request(list(caller.inputs), tuple(caller.outputs), attempt.id, parameters)
            binary = _is_binary(target, caller)
            body, headers = http_bodies.encode(request, binary_inputs=binary, binary_outputs=binary)
        async with open_exchange(self._url) as exchange:
            exchange.before_read = attempt.before_read
            cut = caller.behavior is Behavior.CUT_OFF
            await exchange.send(f"{model_path(target.model)}/{route}", body, *headers, cut=cut)
            if cut:
                return
            if target.decoupled:
                await http_bodies.expect_success(exchange)
                events = Events(exchange)
                while (event := await events.next()) is not None:
                    answer = http_bodies.decode(event) if target.is_tercet else _flat(event, target)
                    attempt.on_answer(answer)
            else:
                attempt.on_answer(await http_bodies.read_answer(exchange))

    def close(self) -> None:
        """No connection outlives its call."""


def _is_binary(target: Target, caller: Caller) -> bool:
    """Choose binary tensors if needed: JSON has no 16-bit floats, and BYTES need not be text."""
    outputs = {spec.datatype for spec in target.interface.outputs}
    halves = {"FP16", "BF16"} & (outputs | {tensor.datatype for tensor in caller.inputs})
    wanted = caller.binary or bool(halves) or "BYTES" in outputs
    return wanted and "binary_tensor_data" in target.extensions and not target.decoupled


def _flat(event: dict[str, Any], target: Target) -> Answer:
    """Read the outputs from a `/generate_stream` event. Any other key is a parameter."""
    outputs = [
        Output(spec.name, None, None, value if isinstance(value, list) else [value])
        for spec in target.interface.outputs
        if (value := event.get(spec.name)) is not None
    ]
    return Answer(str(event.get("id", "")), str(event.get("model_name", "")), outputs)
