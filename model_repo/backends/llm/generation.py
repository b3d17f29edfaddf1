"""Runs one request in the model's process, as a task that holds its KV blocks until it ends."""

from typing import TYPE_CHECKING

import msgspec
import trio

from tercet.model_repo.backends.llm import tensors
from tercet.model_repo.backends.llm.blocks import BLOCK_TOKENS
from tercet.model_repo.backends.llm.detokenizer import Detokenizer
from tercet.model_repo.backends.llm.grammar import Matcher
from tercet.model_repo.backends.llm.request import (
    KV_TENSOR,
    LOGPROBS_OUTPUT,
    NOT_FINISHED,
    GenerationRequest,
    Logprob,
    check_prompt,
)
from tercet.model_repo.backends.llm.sampling import Sampler
from tercet.model_repo.backends.llm.scheduler import Sequence
from tercet.model_repo.backends.llm.step_loop import Callbacks
from tercet.model_repo.host.session import Session, Work
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Parameters, Response
from tercet.scheduler.tensors import Tensor

if TYPE_CHECKING:
    from tercet.model_repo.backends.llm.backend import LlmBackend


class Generation:
    def __init__(self, backend: "LlmBackend", session: Session, work: Work) -> None:
        self._backend = backend
        self._session = session
        self._work = work
        self._scope = trio.CancelScope()
        self._credit = trio.lowlevel.ParkingLot()
        self._ended = trio.Event()  # This is set at its last token, or at a failure.
        self._is_leased = False
        self._matcher: Matcher | None = None
        self._logprobs: list[Logprob] = []  # The next response carries these.

    async def run(self, task_status: trio.TaskStatus) -> None:
        """Run the request. Call `started` when it needs no slot: it has ended, or is a lease."""
        session, work = self._session, self._work
        token = trio.lowlevel.current_trio_token()
        session.watch([work], lambda: token.run_sync_soon(self._on_signal))
        last = Response()
        try:
            with self._scope:
                last = await self._generate(task_status)
        except Exception as error:
            self._on_error(error)
        session.respond(work, last)
        if self._is_leased:
            session.flush()
        else:
            task_status.started()

    async def _generate(self, task_status: trio.TaskStatus) -> Response:
        """Return the final response, once the blocks have been given back."""
        await self._begin(generation := await self._read_request())
        if generation.first_token is not None:
            self._sequence.sampler.accept(generation.first_token)
            self._add_token(generation.first_token)
        if not self._ended.is_set():
            callbacks = Callbacks(self._on_token, self._on_error)
            async with self._backend.step_loop.join(self._sequence, callbacks):
                await self._ended.wait()
                # The context phase is over.
                if not (self._detokenizer.finish_reason or self._work.closed):
                    self._session.respond(self._work, self._response(NOT_FINISHED, final=False))
                    self._is_leased = True
                    task_status.started()
                    await self._send_blocks()
                    return Response()
        return self._response(self._detokenizer.finish_reason, final=True)

    async def _read_request(self) -> GenerationRequest:
        request, prompts = self._work.request, self._backend.prompts
        if any(tensor.name == "text_input" for tensor in request.inputs):  # Tokenizing takes time.
            return await trio.to_thread.run_sync(tensors.read_request, request, prompts)
        return tensors.read_request(request, prompts)

    async def _begin(self, generation: GenerationRequest) -> None:
        backend, work, options = self._backend, self._work, generation.options
        vocabulary = backend.checkpoint.architecture.vocab_size
        max_tokens = check_prompt(
            generation.prompt, options.max_tokens, vocabulary, backend.longest
        )
        if generation.logprobs is not None or generation.grammar is not None:
            self._vocabulary = await backend.vocabulary()
        if generation.grammar is not None:
            self._matcher = await backend.compile(generation.grammar)
        if generation.scores_prompt:
            self._logprobs.append(
                Logprob(self._vocabulary.bytes_of(generation.prompt[0]), None, [])
            )
        self._generation, self._last_token_at = generation, generation.arrived_at
        self._detokenizer = Detokenizer(
            backend.prompts.tokenizer, generation, max_tokens, backend.checkpoint.end_tokens
        )
        self._sequence = Sequence(
            list(generation.prompt),
            len(generation.prompt),
            Sampler(generation, backend.checkpoint.end_tokens, self._matcher),
            is_paused=lambda: work.cancelled or (options.stream and work.must_wait),
            received=next((t.data for t in work.request.inputs if t.name == KV_TENSOR), None),
        )
        work.request.inputs = []  # This frees the received KV once it is in the cache.

    async def _send_blocks(self) -> None:
        """Send the KV blocks. The server gives no credit until a generation server asks."""
        session, work, sequence = self._session, self._work, self._sequence
        for number, block in enumerate(sequence.blocks):
            while work.must_wait:
                await self._credit.park()
            await trio.lowlevel.checkpoint()
            count = min(BLOCK_TOKENS, sequence.computed - number * BLOCK_TOKENS)
            data = self._backend.runner.read(block, count)
            piece = Tensor(KV_TENSOR, "UINT8", (len(data),), data)
            session.respond(work, Response([piece], final=False))
            session.flush()

    def _on_signal(self) -> None:
        if self._work.cancelled:
            self._scope.cancel()
        self._credit.unpark_all()
        self._backend.step_loop.wake()

    def _on_token(self, token: int) -> None:
        is_first = not self._detokenizer.tokens
        self._last_token_at = self._backend.latencies.observe(
            self._last_token_at, is_first=is_first
        )
        if scores := self._sequence.sampler.scores:
            self._logprobs += map(self._vocabulary.describe, scores)
            scores.clear()
        self._add_token(token)

    def _add_token(self, token: int) -> None:
        if self._matcher is not None and (problem := self._matcher.problem):
            self._backend.scheduler.finish(self._sequence)
            self._on_error(InferenceError(f"the schema cannot be enforced: {problem}"))
            return
        self._detokenizer.add(token)
        self._sequence.tokens.append(token)
        if self._detokenizer.finish_reason or self._generation.context_only:
            self._backend.scheduler.finish(self._sequence)
            self._ended.set()
        elif self._generation.options.stream:
            self._session.respond(self._work, self._response("", final=False))

    def _on_error(self, error: Exception) -> None:
        self._backend.fail(self._session, [self._work], error)
        self._ended.set()

    def _response(self, reason: str, *, final: bool) -> Response:
        batched = self._backend.config["max_batch_size"] > 0
        outputs = tensors.outputs_of(self._detokenizer, reason, self._work.request, batched=batched)
        if self._logprobs:
            data, self._logprobs = msgspec.msgpack.encode(self._logprobs), []
            outputs.append(Tensor(LOGPROBS_OUTPUT, "UINT8", (len(data),), data))
        usage: Parameters = {
            "prompt_tokens": len(self._generation.prompt),
            "cached_tokens": self._sequence.reused or 0,
            "completion_tokens": len(self._detokenizer.tokens),
        }
        return Response(outputs, final, usage if reason else {})
