"""Serves completions from this server's own model: whole ones, or one phase of each."""

import logging
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import trio

from tercet.model_repo.backends.llm.blocks import indexed_tokens
from tercet.model_repo.backends.llm.checkpoint import Checkpoint
from tercet.model_repo.backends.llm.request import (
    INDEX_FILE,
    KV_TENSOR,
    REQUEST_INPUT,
    GenerationRequest,
    check_prompt,
)
from tercet.scheduler.call import Call
from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.tensors import Tensor
from tercet.scheduler.validation import Prepared
from tercet.scheduler.window import WINDOW
from tercet.server.http.parser_pool import JsonParserPool
from tercet.server.http.replies import EventStream, Reply
from tercet.server.http.routes import App
from tercet.server.llm.client import new_client
from tercet.server.llm.kv_transfer import KvTransfer
from tercet.server.llm.leases import Leases
from tercet.server.llm.routes import add_openai_routes, add_peer_routes
from tercet.server.llm.tokenizing import AsyncTokenizer
from tercet.server.openai.errors import ApiError
from tercet.server.openai.replies import error_event, json_reply
from tercet.server.openai.requests import (
    Chat,
    CompletionRequest,
    DisaggregatedParams,
    is_called,
    parse,
)
from tercet.server.openai.responses import Piece, Writer, usage
from tercet.server.serve.lifecycle import serve
from tercet.server.settings.fields import Settings
from tercet.server.state import ServerState
from tercet.server.telemetry import metrics

log = logging.getLogger("tercet")


@dataclass(frozen=True, slots=True)
class Served:
    id: str  # OpenAI's routes call the model by this name.
    folder: Path  # The folder is in a repository of its own.
    checkpoint: Checkpoint
    longest: int

    @property
    def name(self) -> str:
        """The name by which Triton's routes call the model."""
        return self.folder.name


async def serve_model(
    served: Served, settings: Settings, lease_timeout: float, advertised: str | None
) -> int:
    async with new_client() as client, trio.open_nursery() as nursery:
        kv_transfer = KvTransfer(served.checkpoint, Leases(nursery, lease_timeout), client)

        def add_routes(app: App, engine: Engine, state: ServerState) -> None:
            local = LocalCompleter(served, engine, state, kv_transfer, helpers)
            add_openai_routes(app, local, settings, advertised)
            add_peer_routes(app, kv_transfer, local.probe, settings)

        with JsonParserPool() as helpers:
            status = await serve(settings, [served.folder.parent], add_routes=add_routes)
        nursery.cancel_scope.cancel()
    return status


class LocalCompleter:
    parse = staticmethod(parse)

    def __init__(
        self,
        served: Served,
        engine: Engine,
        state: ServerState,
        kv_transfer: KvTransfer,
        helpers: JsonParserPool,
    ) -> None:
        self._tokenizer = AsyncTokenizer(served.checkpoint.folder, served.longest, helpers)
        self._transfer = kv_transfer
        self._served = served
        self._engine = engine
        self._state = state
        self._created = int(time.time())

    async def outage(self) -> str | None:
        if self._state.draining:
            return "the server is stopping"
        return None if self._engine.all_ready else "the model is not ready"

    async def models(self) -> list[dict[str, Any]]:
        served = self._served
        entry = {"id": served.id, "object": "model", "created": self._created, "owned_by": "tercet"}
        return [entry | {"max_model_len": served.longest}]

    def metrics(self) -> str:
        return metrics.render(self._engine.statistics())

    async def probe(self, completion: CompletionRequest) -> Reply:
        """Report how long the prompt is, and how much of it is in the KV cache."""
        prompt = await self._prompt(completion)
        index = np.fromfile(self._served.folder / INDEX_FILE, np.uint64).tolist()
        cached = indexed_tokens(index, prompt)
        return json_reply({"prompt_tokens": len(prompt), "cached_tokens": cached})

    async def complete(
        self, completion: CompletionRequest, origin: str, lifetime: ExitStack
    ) -> Reply | EventStream:
        prompt = await self._prompt(completion)
        generation = GenerationRequest(prompt, completion.options)
        writer = Writer(self._served.id, completion)
        params = completion.body.disaggregated_params
        kv = cached = None
        if params and params.request_type == "context_only":
            return await self._context(generation, params, origin, writer)
        if params and params.request_type == "generation_only":
            state = self._transfer.verify(params, prompt)
            [generation.first_token], cached = params.first_gen_tokens or [], state.cached_tokens
            if state.url is not None:
                model = self._engine.model(self._served.name)
                kv = await self._transfer.fetch(state.url, state.nonce, len(prompt), model)
        call = lifetime.enter_context(self._start(generation, writer, kv))
        first = _read(await anext(call), cached)  # The first response decides the status.
        if completion.options.stream:
            return EventStream(200, _events(call, first, writer, cached))
        return json_reply(writer.whole(first))

    async def _context(
        self, request: GenerationRequest, params: DisaggregatedParams, origin: str, writer: Writer
    ) -> Reply:
        leases, number = self._transfer.leases, params.disagg_request_id
        if request.options.stream:
            raise ApiError("a context_only request cannot 'stream'", param="stream")
        if number is None:
            number = secrets.randbits(63)
        elif leases.get(number):
            raise ApiError("'disagg_request_id' is in use", 409, param="disaggregated_params")
        request.context_only = True
        with leases.prefill(number, self._start(request, writer)) as lease:
            piece = _read(await anext(lease.call), None)
            cached = piece.usage["prompt_tokens_details"]["cached_tokens"]
            params = self._transfer.offer(
                number, lease, origin, request.prompt + piece.tokens, cached
            )
        whole = writer.whole(piece)
        whole["choices"][0]["disaggregated_params"] = params
        return json_reply(whole | {"prompt_token_ids": request.prompt})

    def _start(
        self, generation: GenerationRequest, writer: Writer, kv: bytes | None = None
    ) -> Call:
        given = {REQUEST_INPUT: msgspec.msgpack.encode(generation), KV_TENSOR: kv}
        inputs = [Tensor(name, "UINT8", (len(data),), data) for name, data in given.items() if data]
        model = self._engine.model(self._served.name)
        request = Request(inputs, tuple(model.spec.outputs), writer.id)
        log.debug("request %r for model %r", request.id, model.spec.name)
        window = 0 if generation.context_only else WINDOW
        return self._engine.infer(model, Prepared(request, 1), window=window)

    async def _prompt(self, completion: CompletionRequest) -> list[int]:
        served, body, prompt = self._served, completion.body, completion.prompt
        if body.model not in (None, served.name) and not is_called(served.id, body.model or ""):
            message = f"The model '{body.model}' does not exist; this server has '{served.id}'"
            raise ApiError(message, 404, param="model", code="model_not_found")
        if isinstance(prompt, str):
            prompt = await self._tokenizer.ids_of(prompt)
        elif prompt is None:
            assert isinstance(body, Chat)
            prompt = await self._tokenizer.ids_of([each.for_template() for each in body.messages])
        vocabulary = served.checkpoint.architecture.vocab_size
        check_prompt(prompt, completion.options.max_tokens, vocabulary, served.longest)
        return prompt


def _read(response: Response, cached: int | None) -> Piece:
    """Decode a response, or raise its error. `cached` is the context server's count, if any."""
    response.raise_error()
    text, tokens, reason = (tensor.to_numpy().tolist() for tensor in response.outputs or ())
    counts = {}
    if numbers := {name: int(value) for name, value in response.parameters.items()}:
        cached = numbers["cached_tokens"] if cached is None else cached
        counts = usage(numbers["prompt_tokens"], numbers["completion_tokens"], cached)
    return Piece(text[0].decode(), tokens, reason[0].decode(), counts)


async def _events(
    call: Call, piece: Piece, writer: Writer, cached: int | None
) -> AsyncGenerator[bytes, None]:
    while True:
        if data := writer.events(piece):
            yield data
        if piece.reason:
            return
        try:
            piece = _read(await anext(call), cached)
        except InferenceError as error:
            yield error_event(error)
            return
