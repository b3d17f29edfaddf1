"""One request in the model's process: a Trio task, which holds its KV blocks until it ends."""

from dataclasses import dataclass

import trio

from tercet.model_repo.backends.llm import tensors
from tercet.model_repo.backends.llm.blocks import BLOCK_TOKENS
from tercet.model_repo.backends.llm.checkpoint import Checkpoint
from tercet.model_repo.backends.llm.detokenizer import Answer
from tercet.model_repo.backends.llm.model_runner import ModelRunner
from tercet.model_repo.backends.llm.prompts import Prompts
from tercet.model_repo.backends.llm.request import (
    KV_TENSOR,
    NOT_FINISHED,
    GenerationRequest,
    tokens_to_make,
)
from tercet.model_repo.backends.llm.scheduler import Batcher, Sequence
from tercet.model_repo.backends.llm.step_loop import Member, Stepper
from tercet.model_repo.host.backend import Backend
from tercet.model_repo.host.session import Session, Work
from tercet.scheduler.messages import Parameters, Response
from tercet.scheduler.tensors import Tensor


@dataclass(frozen=True, slots=True, kw_only=True)
class Shared:
    """What all the requests of an instance use."""

    backend: Backend
    session: Session
    checkpoint: Checkpoint
    prompts: Prompts
    longest: int
    network: ModelRunner
    batcher: Batcher
    stepper: Stepper


class Generation:
    def __init__(self, shared: Shared, work: Work) -> None:
        self._shared = shared
        self._session = shared.session
        self._work = work
        self._scope = trio.CancelScope()
        self._credit = trio.lowlevel.ParkingLot()
        self._ended = trio.Event()  # It has its last token, or has failed.
        self._is_leased = False

    async def run(self, task_status: trio.TaskStatus) -> None:
        """It reports `started` once it needs no place in the batch: it is over, or is a lease."""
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
        self._begin(order := await self._read_order())
        if order.first_token is not None:
            self._on_token(order.first_token)
        if not self._ended.is_set():
            member = Member(self._on_token, self._on_error)
            async with self._shared.stepper.join(self._sequence, member):
                await self._ended.wait()
                if not (self._answer.finish_reason or self._work.closed):  # The context phase.
                    self._session.respond(self._work, self._response(NOT_FINISHED, final=False))
                    self._is_leased = True
                    task_status.started()
                    await self._send_blocks()
                    return Response()
        return self._response(self._answer.finish_reason, final=True)

    async def _read_order(self) -> GenerationRequest:
        request, prompts = self._work.request, self._shared.prompts
        if any(tensor.name == "text_input" for tensor in request.inputs):  # Tokenizing takes time.
            return await trio.to_thread.run_sync(tensors.read_order, request, prompts)
        return tensors.read_order(request, prompts)

    def _begin(self, order: GenerationRequest) -> None:
        shared, work, options = self._shared, self._work, order.options
        vocabulary = shared.checkpoint.architecture.vocab_size
        most = tokens_to_make(order.prompt, options.max_tokens, vocabulary, shared.longest)
        self._order = order
        self._answer = Answer(shared.prompts.tokenizer, order, most, shared.checkpoint.end_tokens)
        self._sequence = Sequence(
            list(order.prompt),
            len(order.prompt),
            options,
            is_paused=lambda: work.cancelled or (options.stream and work.must_wait),
            received=next((t.data for t in work.request.inputs if t.name == KV_TENSOR), None),
        )
        work.request.inputs = []  # So that the received KV is freed once it is in the pool.

    async def _send_blocks(self) -> None:
        """The server gives no credit until a generation server has come for them."""
        session, work, sequence = self._session, self._work, self._sequence
        for number, block in enumerate(sequence.blocks):
            while work.must_wait:
                await self._credit.park()
            await trio.lowlevel.checkpoint()
            count = min(BLOCK_TOKENS, sequence.computed - number * BLOCK_TOKENS)
            data = self._shared.network.read(block, count)
            piece = Tensor(KV_TENSOR, "UINT8", (len(data),), data)
            session.respond(work, Response([piece], final=False))
            session.flush()

    def _on_signal(self) -> None:
        if self._work.cancelled:
            self._scope.cancel()
        self._credit.unpark_all()
        self._shared.stepper.wake()

    def _on_token(self, token: int) -> None:
        self._answer.add(token)
        self._sequence.tokens.append(token)
        if self._answer.finish_reason or self._order.context_only:
            self._shared.batcher.retire(self._sequence)
            self._ended.set()
        elif self._order.options.stream:
            self._session.respond(self._work, self._response("", final=False))

    def _on_error(self, error: Exception) -> None:
        self._shared.backend.fail(self._session, [self._work], error)
        self._ended.set()

    def _response(self, reason: str, *, final: bool) -> Response:
        batched = self._shared.backend.config["max_batch_size"] > 0
        outputs = tensors.outputs_of(self._answer, reason, self._work.request, batched=batched)
        usage: Parameters = {
            "prompt_tokens": len(self._order.prompt),
            "cached_tokens": self._sequence.reused or 0,
            "completion_tokens": len(self._answer.tokens),
        }
        return Response(outputs, final, usage if reason else {})
