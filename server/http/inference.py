"""Turns an HTTP request's body into its reply, for both the fast path and the Quart app."""

import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache

import msgspec
from werkzeug.http import parse_accept_header

from tercet.scheduler.call import Call
from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Response
from tercet.scheduler.model import Model
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.tensors import LARGE, STRIDE, Data
from tercet.scheduler.validation import is_slow_to_prepare, prepare
from tercet.server.extensions.headers import HeaderRules
from tercet.server.extensions.shared_memory import Regions
from tercet.server.http import generate, json_values, kserve, uploads
from tercet.server.http.bodies import Bodies, Received
from tercet.server.http.kserve import Decoded
from tercet.server.http.replies import JSON, EventStream, Headers, Reply, error_body, status_of
from tercet.server.net import compression
from tercet.server.net.memory import ResponseClaim
from tercet.server.net.offload import BRIEF, SHORT, convert, offload

log = logging.getLogger("tercet")

Decode = Callable[[ModelSpec, Data, int | None], Decoded]
Encode = Callable[[ModelSpec, Decoded, Response], list[Data]]

_HEADER_LENGTH = b"inference-header-content-length"
_AS_TEXT = 5  # A float of four bytes may take twenty characters.
_LONGEST_ACCEPT = 256


class Inference:
    """Runs the inference routes. Each raises `InferenceError`, and a cancel stops its request."""

    def __init__(
        self, engine: Engine, bodies: Bodies, regions: Regions, rules: HeaderRules
    ) -> None:
        self._regions = regions
        self._rules = rules
        self._engine = engine
        self._bodies = bodies

    async def infer(self, name: str, version: int | None, sent: Received) -> Reply:
        model = self._engine.model(name, version)
        if model.spec.decoupled and not model.spec.open_ended:
            raise InferenceError(
                "HTTP end point doesn't support models with decoupled transaction policy: "
                f"use /infer_stream or /generate_stream for model '{name}'",
                Code.UNSUPPORTED,
            )
        decoded, call = await self._start(kserve.decode, model, sent)
        with call:
            response = await call.result()
        if decoded.options is None and response.size + len(decoded.request.id) <= BRIEF:
            return _reply(kserve.encode, call.model.spec, decoded, response, sent.headers)
        return await self._encode(kserve.encode, call.model, decoded, response, sent.headers)

    async def generate(self, name: str, version: int | None, sent: Received) -> Reply:
        model = self._engine.model(name, version)
        decoded, call = await self._start(generate.decode, model, sent)
        responses = []
        with call:
            async for response in call:
                response.raise_error()
                responses += [] if response.empty else [response]
                if response.final or len(responses) > 1:
                    break
        if len(responses) != 1:
            raise InferenceError(
                "generate expects model to produce exactly 1 response, use generate stream for "
                f"model that generates various number of responses (model '{name}')"
            )
        if (file := generate.as_file(call.model.spec, responses[0], sent.headers)) is not None:
            claim = self._bodies.responses.claim(call.model, file.size)
            return msgspec.structs.replace(file, claim=claim)
        return await self._encode(generate.encode, call.model, decoded, responses[0], sent.headers)

    async def stream(
        self, name: str, version: int | None, sent: Received, lifetime: ExitStack, *, flat: bool
    ) -> EventStream:
        """Serve `/generate_stream` if `flat` is true, or else `/infer_stream`.

        The request outlives this call, and is cancelled when `lifetime` closes. As in Triton, the
        first response decides the status, and any error is an event.
        """
        model = self._engine.model(name, version)
        decoded, call = await self._start(
            generate.decode if flat else _decode_for_events, model, sent
        )
        first = await anext(lifetime.enter_context(call))
        status = 200 if first.error is None else status_of(first.code)
        claim = lifetime.enter_context(self._bodies.responses.claim(call.model, first.size))
        encode = generate.encode if flat else kserve.encode
        return EventStream(status, _events(encode, call, decoded, first, claim))

    async def _start(self, decode: Decode, model: Model, sent: Received) -> tuple[Decoded, Call]:
        """Decode the request, and move it from the port's budget to its model's."""
        spec, bodies = model.spec, self._bodies
        if b"content-encoding" in sent.headers:
            await bodies.decompress(sent)
        length, size = None, len(sent.body)
        if _HEADER_LENGTH in sent.headers:
            length = size = kserve.json_size(spec, sent.body, sent.headers[_HEADER_LENGTH])
        is_upload = decode is generate.decode and uploads.is_upload(spec, sent.headers, sent.body)
        json_values.check_size(0 if is_upload else size, bodies.max_json_size)
        if is_upload:
            decoded = await uploads.read(spec, sent, bodies)
        elif size <= BRIEF and len(sent.body) <= STRIDE:  # Binary data is at most copied.
            decoded = decode(spec, sent.body, length)
        elif len(sent.body) <= SHORT:
            sent.claim.resize(len(sent.body))  # It may have to wait.
            decoded = await convert(size, decode, spec, sent.body, length)
        else:
            bare = spec if size <= SHORT else replace(spec, config=None)  # It may be pickled.
            decoded = await bodies.parse(
                sent, size, _decode_within, decode, bare, sent.body, length
            )
        sent.body, request = b"", decoded.request
        if self._rules.annotates:
            self._rules.annotate(request, sent.headers.sent)
        if decoded.options is not None:
            await decoded.options.fetch(request, self._regions, sent.claim)
        if sent.claim.size and is_slow_to_prepare(request):
            prepared = await offload(request.size, prepare, spec, request)
        else:
            prepared = prepare(spec, request)
        log.debug("request %r for model %r", request.id, spec.name)
        bodies.responses.check(model)
        request.inputs = []  # Only the call keeps them, and only until it is released.
        if sent.claim.size:
            sent.drop_body(length or 0)  # A tensor that is a view of the body keeps its JSON too.
        return decoded, self._engine.infer(model, prepared, in_callers_task=True)

    async def _encode(
        self, encode: Encode, model: Model, decoded: Decoded, response: Response, headers: Headers
    ) -> Reply:
        """Encode a response within the budget. The reply's sender must release any claim."""
        size = response.size + len(decoded.request.id)
        if decoded.options is None and size <= SHORT:
            return await convert(size, _reply, encode, model.spec, decoded, response, headers)
        claim = self._bodies.responses.claim(model, size)
        try:
            if decoded.options is not None:
                response = await decoded.options.deliver(model, response)
            size = len(decoded.request.id) + response.size
            if not _encoding(headers):  # Binary outputs are sent as they are.
                outputs = response.outputs or ()
                size -= sum(len(t.data) for t in outputs if decoded.is_binary(t.name))
            if size > SHORT:
                await claim.reserve(_AS_TEXT * size)
            reply = await convert(size, _reply, encode, model.spec, decoded, response, headers)
        except BaseException:
            claim.release()
            raise
        claim.resize(reply.size)
        return msgspec.structs.replace(reply, claim=claim)


def _decode_for_events(spec: ModelSpec, body: Data, length: int | None) -> Decoded:
    decoded = kserve.decode(spec, body, length)
    if decoded.binary_outputs or decoded.all_binary:
        output = min(decoded.binary_outputs, default="*")
        raise InferenceError(
            f"events are text, so output '{output}' of model '{spec.name}' "
            "cannot be binary: leave out binary_data and binary_data_output"
        )
    return decoded


def _decode_within(decode: Decode, spec: ModelSpec, body: Data, length: int | None) -> Decoded:
    """Decode a large body, and check the limits on all that is not a tensor's data."""
    decoded = decode(spec, body, length)
    json_values.check_extras(decoded.request)
    return decoded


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
        pieces = compression.compress_parts([body, *binary], encoding)
        extra = (*extra, ("Content-Encoding", encoding))
        if sum(map(len, pieces)) < LARGE:
            return Reply(200, b"".join(pieces), extra)
        return Reply(200, b"", extra, pieces)
    if len(body) >= LARGE:
        return Reply(200, b"", extra, [body, *binary])
    if binary and response.size >= LARGE:
        return Reply(200, body, extra, binary)
    return Reply(200, b"".join([body, *binary]), extra)


def _encoding(headers: Headers) -> str | None:
    accepted = headers.get(b"accept-encoding")
    return _choose_encoding(accepted) if accepted and len(accepted) <= _LONGEST_ACCEPT else None


@lru_cache(32)
def _choose_encoding(accepted: bytes) -> str | None:
    choices = (*compression.ENCODINGS, "identity")
    best = parse_accept_header(accepted.decode("latin-1")).best_match(choices)
    return None if best == "identity" else best


async def _events(
    encode: Encode, call: Call, decoded: Decoded, response: Response, claim: ResponseClaim
) -> AsyncGenerator[bytes, None]:
    while True:
        data: Data = b""
        is_last = response.final
        try:
            if response.error is not None:
                data = error_body(response.error)
            elif not response.empty:
                data = await _event_data(encode, call.model, decoded, response, claim)
        except InferenceError as error:
            call.fail(error.message, error.code)
            data, is_last = error_body(error.message), True
        del response  # Only its text waits for the reader.
        if len(data) >= LARGE:
            yield b"data: "
            yield bytes(data)
            yield b"\n\n"
        elif data:
            yield b"data: %b\n\n" % bytes(data)
        del data
        if claim.size:
            claim.release()
        if is_last:
            return
        response = await anext(call)


async def _event_data(
    encode: Encode, model: Model, decoded: Decoded, response: Response, claim: ResponseClaim
) -> Data:
    if (size := response.size + len(decoded.request.id)) > SHORT:
        claim.resize(size)
        await claim.reserve(_AS_TEXT * size)
    if decoded.options is not None:
        response = await decoded.options.deliver(model, response)
    [data] = await convert(max(size, response.size), encode, model.spec, decoded, response)
    if claim.size:
        claim.resize(len(data))
    return data
