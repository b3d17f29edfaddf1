"""From an HTTP request's body to its reply. Both lanes call this, so they cannot disagree."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from functools import lru_cache

from werkzeug.http import parse_accept_header

from tercet.scheduler.call import Call
from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Response
from tercet.scheduler.model import Model
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.validation import Prepared, prepare
from tercet.server import compression
from tercet.server.extensions.headers import HeaderRules
from tercet.server.extensions.shared_memory import Regions
from tercet.server.http import generate, kserve
from tercet.server.http.bodies import Bodies
from tercet.server.http.kserve import Decoded
from tercet.server.http.replies import JSON, EventStream, Headers, Reply, error_body, status_of
from tercet.server.offload import offload

log = logging.getLogger("tercet")

Decode = Callable[[ModelSpec, bytes, bytes | None, int], Decoded]
Encode = Callable[[ModelSpec, Decoded, Response], list[bytes]]

_HEADER_LENGTH = b"inference-header-content-length"
# Beyond these sizes a conversion takes a millisecond or more.
_LONG_JSON = 64 << 10
_LONG_BINARY = 1 << 20


class Inference:
    """Each method raises `InferenceError`. To cancel one cancels its request."""

    def __init__(
        self, engine: Engine, bodies: Bodies, regions: Regions, rules: HeaderRules
    ) -> None:
        self._regions = regions
        self._rules = rules
        self._engine = engine
        self._bodies = bodies

    async def infer(self, name: str, version: int | None, headers: Headers, body: bytes) -> Reply:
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
        return await _reply(kserve.encode, call.model.spec, decoded, response, headers)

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
        return await _reply(generate.encode, call.model.spec, decoded, responses[0], headers)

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
        self, decode: Decode, spec: ModelSpec, headers: Headers, body: bytes
    ) -> tuple[Decoded, Prepared]:
        encoding, length = headers.get(b"content-encoding"), headers.get(_HEADER_LENGTH)

        def work() -> tuple[Decoded, Prepared | None]:
            plain = self._bodies.decoded(body, encoding) if encoding else body
            decoded = decode(spec, plain, length, self._bodies.max_json_size)
            if self._rules.annotates:
                self._rules.annotate(decoded.request, headers.sent)
            return decoded, None if decoded.options else prepare(spec, decoded.request)

        is_long = bool(encoding) or len(body) > (_LONG_JSON if length is None else _LONG_BINARY)
        decoded, prepared = await offload(is_long, work)
        if decoded.options is not None:
            await decoded.options.fetch(decoded.request, self._regions)
            is_long = decoded.request.size > _LONG_BINARY
        return decoded, prepared or await offload(is_long, prepare, spec, decoded.request)


async def _reply(
    encode: Encode, spec: ModelSpec, decoded: Decoded, response: Response, headers: Headers
) -> Reply:
    accepted = headers.get(b"accept-encoding")
    encoding = _choose_encoding(accepted) if accepted else None

    def build() -> Reply:
        parts = encode(spec, decoded, response)
        body = b"".join(parts)
        extra: tuple[tuple[str, str], ...] = JSON
        if len(parts) > 1:
            extra = (
                ("Content-Type", "application/octet-stream"),
                ("Inference-Header-Content-Length", str(len(parts[0]))),
            )
        if encoding is None:
            return Reply(200, body, extra)
        body = compression.compress(body, encoding)
        return Reply(200, body, (*extra, ("Content-Encoding", encoding)))

    is_binary = decoded.all_binary or len(decoded.binary_outputs) >= len(response.outputs or ())
    is_cheap = encoding is None and is_binary
    return await offload(response.size > (_LONG_BINARY if is_cheap else _LONG_JSON), build)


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
            is_long = response.size > _LONG_JSON
            try:
                if decoded.options is not None:
                    response = await decoded.options.deliver(call.model, response)
                [data] = await offload(is_long, encode, call.model.spec, decoded, response)
            except InferenceError as error:
                call.fail(error.message, error.code)
                yield _event(error_body(error.message))
                return
            yield _event(data)
        if response.final:
            return
        response = await anext(call)


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data
