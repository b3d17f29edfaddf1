"""From an HTTP request's body to its reply. Both lanes call this, so they cannot disagree."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache

from werkzeug.http import parse_accept_header

from tercet.scheduler.call import Call
from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Response
from tercet.scheduler.model import Model
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.tensors import LARGE, Data
from tercet.scheduler.validation import Prepared, is_slow_to_prepare, prepare
from tercet.server import compression
from tercet.server.extensions.headers import HeaderRules
from tercet.server.extensions.shared_memory import Regions
from tercet.server.http import generate, json_values, kserve
from tercet.server.http.bodies import LONG_JSON, Bodies
from tercet.server.http.converters import Converters
from tercet.server.http.kserve import Decoded
from tercet.server.http.replies import JSON, EventStream, Headers, Reply, error_body, status_of
from tercet.server.offload import offload

log = logging.getLogger("tercet")

Decode = Callable[[ModelSpec, Data, int | None], Decoded]
Encode = Callable[[ModelSpec, Decoded, Response], list[Data]]

_HEADER_LENGTH = b"inference-header-content-length"
_HUGE_JSON = 512 << 10  # To parse more would hold the GIL for ten milliseconds.


class Inference:
    """Each method raises `InferenceError`. To cancel one cancels its request."""

    def __init__(
        self,
        engine: Engine,
        bodies: Bodies,
        regions: Regions,
        rules: HeaderRules,
        converters: Converters,
    ) -> None:
        self._converters = converters
        self._regions = regions
        self._rules = rules
        self._engine = engine
        self._bodies = bodies

    async def infer(self, name: str, version: int | None, headers: Headers, body: Data) -> Reply:
        model = self._engine.model(name, version)
        if model.spec.decoupled and not model.spec.open_ended:
            raise InferenceError(
                "HTTP end point doesn't support models with decoupled transaction policy: "
                f"use /infer_stream or /generate_stream for model '{name}'",
                Code.UNSUPPORTED,
            )
        decoded, prepared = await self._decode(kserve.decode, model.spec, headers, body)
        with self._start(model, prepared) as call:
            response = await (call.sole_result() if model.spec.decoupled else call.result())
        if decoded.options is not None:
            response = await decoded.options.deliver(call.model, response)
        if response.size <= LONG_JSON:
            return _reply(kserve.encode, call.model.spec, decoded, response, headers)
        is_binary = decoded.all_binary or len(decoded.binary_outputs) >= len(response.outputs or ())
        is_long = not is_binary or _encoding(headers) is not None
        return await offload(
            is_long, _reply, kserve.encode, call.model.spec, decoded, response, headers
        )

    async def generate(
        self, name: str, version: int | None, headers: Headers, body: bytes
    ) -> Reply:
        model = self._engine.model(name, version)
        decoded, prepared = await self._decode(generate.decode, model.spec, headers, body)
        responses = []
        with self._start(model, prepared) as call:
            async for response in call:
                response.raise_error()
                responses += [] if response.empty else [response]
                if len(responses) > 1:
                    break
        if len(responses) != 1:
            raise InferenceError(
                "generate expects model to produce exactly 1 response, use generate stream for "
                f"model that generates various number of responses (model '{name}')"
            )
        [response], spec = responses, call.model.spec
        is_long = response.size > LONG_JSON
        return await offload(is_long, _reply, generate.encode, spec, decoded, response, headers)

    async def infer_stream(
        self, name: str, version: int | None, headers: Headers, body: bytes, lifetime: ExitStack
    ) -> EventStream:
        """The request outlives this call, and is cancelled when `lifetime` closes."""
        model = self._engine.model(name, version)
        decoded, prepared = await self._decode(kserve.decode, model.spec, headers, body)
        if decoded.binary_outputs or decoded.all_binary:
            output = min(decoded.binary_outputs, default="*")
            raise InferenceError(
                f"events are text, so output '{output}' of model '{name}' "
                "cannot be binary: leave out binary_data and binary_data_output"
            )
        call = lifetime.enter_context(self._start(model, prepared))
        return await _stream(kserve.encode, call, decoded)

    async def generate_stream(
        self, name: str, version: int | None, headers: Headers, body: bytes, lifetime: ExitStack
    ) -> EventStream:
        model = self._engine.model(name, version)
        decoded, prepared = await self._decode(generate.decode, model.spec, headers, body)
        call = lifetime.enter_context(self._start(model, prepared))
        return await _stream(generate.encode, call, decoded)

    def _start(self, model: Model, prepared: Prepared) -> Call:
        log.debug("request %r for model %r", prepared.request.id, model.spec.name)
        self._bodies.check_unsent()
        return self._engine.infer(model, prepared)

    async def _decode(
        self, decode: Decode, spec: ModelSpec, headers: Headers, body: Data
    ) -> tuple[Decoded, Prepared]:
        if encoding := headers.get(b"content-encoding"):
            body = await offload(True, self._bodies.decoded, body, encoding)
        length = kserve.json_size(spec, body, headers.get(_HEADER_LENGTH))
        size = len(body) if length is None else length
        json_values.check_size(size, self._bodies.max_json_size)
        if size <= LONG_JSON:
            decoded = decode(spec, body, length)
        elif size <= _HUGE_JSON:
            decoded = await offload(True, decode, spec, body, length)
        else:
            bare = replace(spec, config=None)
            decoded = await self._converters.run(len(body), decode, bare, body, length)
        request = decoded.request
        if self._rules.annotates:
            self._rules.annotate(request, headers.sent)
        if decoded.options is not None:
            await decoded.options.fetch(request, self._regions)
        elif len(body) <= LONG_JSON:
            return decoded, prepare(spec, request)
        return decoded, await offload(is_slow_to_prepare(request), prepare, spec, request)


def _reply(
    encode: Encode, spec: ModelSpec, decoded: Decoded, response: Response, headers: Headers
) -> Reply:
    text, *binary = encode(spec, decoded, response)
    body = bytes(text)
    if not binary and len(body) < LARGE and b"accept-encoding" not in headers:
        return Reply(200, body)
    extra: tuple[tuple[str, str], ...] = JSON
    if binary:
        extra = (
            ("Content-Type", "application/octet-stream"),
            ("Inference-Header-Content-Length", str(len(body))),
        )
    if (encoding := _encoding(headers)) is not None:
        body = compression.compress(b"".join([body, *binary]), encoding)
        return Reply(200, body, (*extra, ("Content-Encoding", encoding)))
    if len(body) >= LARGE:
        return Reply(200, b"", extra, [body, *binary])
    if binary and response.size >= LARGE:
        return Reply(200, body, extra, binary)
    return Reply(200, b"".join([body, *binary]), extra)


def _encoding(headers: Headers) -> str | None:
    accepted = headers.get(b"accept-encoding")
    return _choose_encoding(accepted) if accepted else None


@lru_cache(32)
def _choose_encoding(accepted: bytes) -> str | None:
    choices = (*compression.ENCODINGS, "identity")
    best = parse_accept_header(accepted.decode("latin-1")).best_match(choices)
    return None if best == "identity" else best


async def _stream(encode: Encode, call: Call, decoded: Decoded) -> EventStream:
    """As in Triton, the first response decides the status, and any error is an event."""
    first = await anext(call)
    status = 200 if first.error is None else status_of(first.code)
    return EventStream(status, _events(encode, call, decoded, first))


async def _events(
    encode: Encode, call: Call, decoded: Decoded, response: Response
) -> AsyncIterator[bytes]:
    while True:
        if response.error is not None:
            yield _event(error_body(response.error))
        elif not response.empty:
            is_long = response.size > LONG_JSON
            try:
                if decoded.options is not None:
                    response = await decoded.options.deliver(call.model, response)
                event = await offload(is_long, _as_event, encode, call, decoded, response)
            except InferenceError as error:
                call.fail(error.message, error.code)
                yield _event(error_body(error.message))
                return
            yield event
        if response.final:
            return
        response = await anext(call)


def _as_event(encode: Encode, call: Call, decoded: Decoded, response: Response) -> bytes:
    [data] = encode(call.model.spec, decoded, response)
    return _event(data)


def _event(data: Data) -> bytes:
    return b"".join([b"data: ", data, b"\n\n"])
