"""Runs `tercet llm`, which serves whole completions, or one phase of each."""

import secrets
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trio

from tercet.model_repo.backends.llm.blocks import indexed_tokens
from tercet.model_repo.backends.llm.checkpoint import Checkpoint
from tercet.model_repo.backends.llm.request import INDEX_FILE
from tercet.scheduler.engine import Engine
from tercet.scheduler.messages import Response
from tercet.server.extensions.headers import HeaderRules
from tercet.server.http.parser_pool import JsonParserPool
from tercet.server.http.replies import EventStream, Reply
from tercet.server.http.routes import App
from tercet.server.llm.client import new_client
from tercet.server.llm.kv_transfer import KvTransfer
from tercet.server.llm.leases import Leases
from tercet.server.llm.routes import add_openai_routes, add_peer_routes, own_url
from tercet.server.openai.choices import Choices, read_piece, start_call
from tercet.server.openai.completions import Job, LocalCompleter, answer
from tercet.server.openai.errors import ApiError
from tercet.server.openai.replies import json_reply
from tercet.server.openai.requests import CompletionRequest, DisaggregatedParams
from tercet.server.openai.responses import Piece
from tercet.server.serve.lifecycle import serve
from tercet.server.settings.fields import Settings
from tercet.server.state import ServerState
from tercet.server.telemetry import metrics


@dataclass(frozen=True, slots=True)
class Served:
    id: str  # OpenAI's routes call the model by this name.
    folder: Path  # The folder is in a repository of its own.
    checkpoint: Checkpoint
    lease_timeout: float
    advertised: str | None  # Generation servers reach this one at this URL.


async def serve_model(served: Served, settings: Settings) -> int:
    async with new_client() as client, trio.open_nursery() as nursery:
        kv_transfer = KvTransfer(served.checkpoint, Leases(nursery, served.lease_timeout), client)

        def add_routes(app: App, engine: Engine, state: ServerState) -> None:
            local = PhaseCompleter(served, settings, engine, state, kv_transfer, helpers)
            add_openai_routes(app, local, settings)
            add_peer_routes(app, kv_transfer, local.probe, settings)

        with JsonParserPool() as helpers:
            status = await serve(settings, [served.folder.parent], add_routes=add_routes)
        nursery.cancel_scope.cancel()
    return status


class PhaseCompleter(LocalCompleter):
    def __init__(
        self,
        served: Served,
        settings: Settings,
        engine: Engine,
        state: ServerState,
        kv_transfer: KvTransfer,
        helpers: JsonParserPool,
    ) -> None:
        super().__init__(engine, helpers, HeaderRules(), served.id)  # It has no flags for headers.
        self._transfer = kv_transfer
        self._served = served
        self._settings = settings
        self._state = state

    async def outage(self) -> str | None:
        if self._state.draining:
            return "the server is stopping"
        return None if self._engine.all_ready else "the model is not ready"

    def metrics(self) -> str:
        return metrics.render(self._engine.statistics())

    async def probe(self, completion: CompletionRequest) -> Reply:
        """Report how long the prompts are, and how much of them is in the KV cache."""
        prompts = await self._tokenize(completion, self._find(completion.body.model)[1])
        index = set(np.fromfile(self._served.folder / INDEX_FILE, np.uint64).tolist())
        cached = sum(indexed_tokens(index, prompt) for prompt in prompts)
        return json_reply({"prompt_tokens": sum(map(len, prompts)), "cached_tokens": cached})

    async def complete(
        self, completion: CompletionRequest, lifetime: ExitStack
    ) -> Reply | EventStream:
        params = completion.body.disaggregated_params
        if params is None or params.request_type == "context_and_generation":
            completion.body.disaggregated_params = None
            return await super().complete(completion, lifetime)
        if completion.echo or completion.body.n * len(completion.prompts) > 1:
            message = "'disaggregated_params' allows only one prompt and one choice, and no 'echo'"
            raise ApiError(message, param="disaggregated_params")
        job = await self._prepare(completion)
        if params.request_type == "context_only":
            return await self._context(job, params)
        return await self._generation(job, params, lifetime)

    async def _context(self, job: Job, params: DisaggregatedParams) -> Reply:
        leases, number, [request] = self._transfer.leases, params.disagg_request_id, job.generations
        if request.options.stream:
            raise ApiError("a context_only request cannot 'stream'", param="stream")
        if number is None:
            number = secrets.randbits(63)
        elif leases.get(number):
            raise ApiError("'disagg_request_id' is in use", 409, param="disaggregated_params")
        request.context_only = True
        origin = self._served.advertised or own_url(self._settings)
        call = start_call(self._engine, job.model, request, job.writer.id, job.annotate)
        with leases.prefill(number, call) as lease:
            piece = read_piece(await anext(call))
            params = self._transfer.offer(number, lease, origin, request.prompt, piece)
        choice = job.writer.choice(0, piece) | {"disaggregated_params": params}
        return json_reply(job.writer.whole([choice]) | {"prompt_token_ids": request.prompt})

    async def _generation(
        self, job: Job, params: DisaggregatedParams, lifetime: ExitStack
    ) -> Reply | EventStream:
        [request], kv = job.generations, None
        state = self._transfer.verify(params, request)
        [request.first_token] = params.first_gen_tokens or []
        if state.url is not None:
            kv = await self._transfer.fetch(state.url, state.nonce, len(request.prompt), job.model)
        call = start_call(self._engine, job.model, request, job.writer.id, job.annotate, kv)

        def read(response: Response) -> Piece:
            """Add what only the context server knows."""
            piece, first, state.logprobs = read_piece(response), state.logprobs, []
            return piece._replace(logprobs=first + piece.logprobs, cached=state.cached_tokens)

        return await answer(job, lifetime.enter_context(Choices([call])), read)
