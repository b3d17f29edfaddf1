"""The backend: each request is a Trio task, which holds its KV blocks until it ends."""

import dataclasses
import mmap
from collections.abc import Awaitable, Callable, MutableSequence
from pathlib import Path
from typing import cast

import trio

from tercet.model_repo import link
from tercet.model_repo.backends.base import Backend
from tercet.model_repo.backends.llm import tensors
from tercet.model_repo.backends.llm.answer import Answer
from tercet.model_repo.backends.llm.batcher import Batcher, Sequence
from tercet.model_repo.backends.llm.blocks import BLOCK_TOKENS, BlockPool
from tercet.model_repo.backends.llm.checkpoint import Checkpoint
from tercet.model_repo.backends.llm.network import Network
from tercet.model_repo.backends.llm.order import (
    INDEX_FILE,
    KV_TENSOR,
    NOT_FINISHED,
    Order,
    Sizes,
    tokens_to_make,
)
from tercet.model_repo.backends.llm.prompts import Prompts
from tercet.model_repo.backends.llm.stepper import Member, Stepper
from tercet.model_repo.host.session import Session, Work
from tercet.model_repo.parameters import whole_parameter
from tercet.model_repo.problems import Problem
from tercet.scheduler.messages import Parameters, Response
from tercet.scheduler.tensors import Tensor

_SIZES = [field.name for field in dataclasses.fields(Sizes)]


class LlmBackend(Backend):
    def describe(self) -> link.Described:
        config = self.config
        tensors.complete(config)
        defaults = Sizes(config["max_batch_size"]) if config["max_batch_size"] else Sizes()
        sizes = {}
        for name, default in dataclasses.asdict(defaults).items():
            sizes[name] = whole_parameter(config, name, default, least=min(default, 1))
        self._sizes = Sizes(**sizes)
        model = config["parameters"].get("model", {}).get("string_value", "").strip()
        self._checkpoint = Checkpoint(model or str(self.load.version), Path(self.load.folder))
        self._architecture = self._checkpoint.architecture
        self._longest = self._architecture.longest(self._sizes)
        self._prompts = Prompts(self._checkpoint.folder, self._longest)
        notes = [
            Problem(f"parameter '{name}' has no effect", field=("parameters", name))
            for name in config["parameters"]
            if name not in (*_SIZES, "model", "cancel_grace_ms", "safe_to_retry")
        ]
        return link.Described(config, self._sizes.max_batch_size, notes=notes)

    def initialize(self, config: link.Config) -> None:
        super().initialize(config)
        sizes, blocks = self._sizes, self._architecture.pool_blocks(self._sizes)
        self._network = Network(self._checkpoint, blocks, sizes.threads)
        index = Path(self.load.folder, INDEX_FILE)
        self._pool = BlockPool(blocks, _mapped_index(index, blocks) if index.exists() else None)
        self._batcher = Batcher(self._pool, sizes.max_batch_size, sizes.max_num_tokens, self._store)

    def serve(self, session: Session) -> None:
        self._session = session
        self._reported: dict[str, int] = {}
        trio.run(self._serve)

    async def _serve(self) -> None:
        session = self._session
        self._stepper = Stepper(self._network, self._batcher, self._report)
        async with trio.open_nursery() as steps:
            steps.start_soon(self._stepper.run)
            async with trio.open_nursery() as self._requests:
                while True:
                    while (order := session.poll()) is None:
                        await trio.lowlevel.wait_readable(session.work_lane)
                    if not isinstance(order, link.Submit):
                        break
                    await self._requests.start(self._hold_slot, order)
                    del order  # It may hold a prompt's KV.
            steps.cancel_scope.cancel()

    async def _hold_slot(self, submit: link.Submit, task_status: trio.TaskStatus) -> None:
        batch = self._session.begin(submit)
        task_status.started()
        if batch is not None:
            for work in batch.works:
                await self._requests.start(self._own, work)
            self._session.end(batch)
        self._session.flush()

    async def _own(self, work: Work, task_status: trio.TaskStatus) -> None:
        """A task that has `started` needs its slot no more: it has ended, or become a lease."""
        session, scope, credit = self._session, trio.CancelScope(), trio.lowlevel.ParkingLot()
        token = trio.lowlevel.current_trio_token()
        is_leased = False

        def on_signal() -> None:
            if work.cancelled:
                scope.cancel()
            credit.unpark_all()
            self._stepper.wake()

        async def lease(sequence: Sequence) -> None:
            nonlocal is_leased
            is_leased = True
            task_status.started()
            for number, block in enumerate(sequence.blocks):
                while work.must_wait:
                    await credit.park()
                await trio.lowlevel.checkpoint()
                count = min(BLOCK_TOKENS, sequence.computed - number * BLOCK_TOKENS)
                data = self._network.read(block, count)
                piece = Tensor(KV_TENSOR, "UINT8", (len(data),), data)
                session.respond(work, Response([piece], final=False))
                session.flush()

        session.watch([work], lambda: token.run_sync_soon(on_signal))
        last = Response()
        try:
            with scope:
                last = await self._generate(work, lease)
        except Exception as error:
            self.fail(session, [work], error)
        session.respond(work, last)
        if is_leased:
            session.flush()
        else:
            task_status.started()

    async def _generate(self, work: Work, lease: Callable[[Sequence], Awaitable[None]]) -> Response:
        """Return the final response, once the blocks have been given back."""
        order = await self._read_order(work)
        most = tokens_to_make(
            order.prompt, order.options.max_tokens, self._architecture.vocab_size, self._longest
        )
        answer = Answer(self._prompts.tokenizer, order, most, self._checkpoint.end_tokens)
        sequence = Sequence(
            list(order.prompt),
            len(order.prompt),
            order.options,
            is_paused=lambda: work.cancelled or (order.options.stream and work.must_wait),
        )
        sequence.received = next((t.data for t in work.request.inputs if t.name == KV_TENSOR), None)
        work.request.inputs = []
        ended = trio.Event()

        def response(reason: str, *, final: bool) -> Response:
            batched = self.config["max_batch_size"] > 0
            outputs = tensors.outputs_of(answer, reason, work.request, batched=batched)
            usage: Parameters = {
                "prompt_tokens": len(order.prompt),
                "cached_tokens": sequence.reused or 0,
                "completion_tokens": len(answer.tokens),
            }
            return Response(outputs, final, usage if reason else {})

        def on_token(token: int) -> None:
            answer.add(token)
            sequence.tokens.append(token)
            if answer.finish_reason or order.context_only:
                self._batcher.retire(sequence)
                ended.set()
            elif order.options.stream:
                self._session.respond(work, response("", final=False))

        def on_error(error: Exception) -> None:
            self.fail(self._session, [work], error)
            ended.set()

        if order.first_token is not None:
            on_token(order.first_token)
        if not ended.is_set():
            async with self._stepper.join(sequence, Member(on_token, on_error)):
                await ended.wait()
                if not (answer.finish_reason or work.closed):
                    self._session.respond(work, response(NOT_FINISHED, final=False))
                    await lease(sequence)
                    return Response()
        return response(answer.finish_reason, final=True)

    async def _read_order(self, work: Work) -> Order:
        if any(tensor.name == "text_input" for tensor in work.request.inputs):
            return await trio.to_thread.run_sync(tensors.read_order, work.request, self._prompts)
        return tensors.read_order(work.request, self._prompts)

    def _store(self, sequence: Sequence, received: bytes | memoryview) -> None:
        size = BLOCK_TOKENS * self._architecture.kv_bytes_per_token
        for start in range(sequence.computed // BLOCK_TOKENS * size, len(received), size):
            data = memoryview(received)[start : start + size]
            self._network.write(sequence.blocks[start // size], data)

    def _report(self) -> None:
        pool, stepper = self._pool, self._stepper
        for name, description, value in (
            ("kv_blocks_held", "KV blocks owned by requests or leases", pool.held),
            ("kv_blocks_cached", "KV blocks kept only for reuse", pool.cached),
            ("kv_blocks_capacity", "KV blocks in the pool", pool.size),
            ("llm_waiting", "Started requests that wait for room", len(self._batcher.waiting)),
            ("llm_tokens_prefilled", "Prompt tokens computed so far", stepper.prefilled),
            ("llm_tokens_generated", "Tokens chosen so far", stepper.generated),
        ):
            if self._reported.get(name) != value:
                self._reported[name] = value
                self._session.post(link.Measured(f"tercet_{name}", description, value))
        self._session.flush()


def _mapped_index(path: Path, blocks: int) -> MutableSequence[int]:
    with path.open("w+b") as file:
        file.truncate(8 * blocks)
        return cast(MutableSequence[int], memoryview(mmap.mmap(file.fileno(), 0)).cast("Q"))
