"""The backend: it loads the model, and runs a task for its steps and one for each request."""

import dataclasses
import mmap
from collections.abc import MutableSequence
from pathlib import Path
from typing import cast

import trio

from tercet.model_repo.backends.llm import tensors
from tercet.model_repo.backends.llm.blocks import BLOCK_TOKENS, BlockPool
from tercet.model_repo.backends.llm.checkpoint import Checkpoint
from tercet.model_repo.backends.llm.generation import Generation, Shared
from tercet.model_repo.backends.llm.model_runner import ModelRunner
from tercet.model_repo.backends.llm.prompts import Prompts
from tercet.model_repo.backends.llm.request import INDEX_FILE, Sizes
from tercet.model_repo.backends.llm.scheduler import Batcher, Sequence
from tercet.model_repo.backends.llm.step_loop import Stepper
from tercet.model_repo.backends.parameters import unused_parameters, whole_parameter
from tercet.model_repo.host.backend import Backend
from tercet.model_repo.host.session import Session
from tercet.model_repo.ipc import link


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
        notes = unused_parameters(config, (*sizes, "model"))
        return link.Described(config, self._sizes.max_batch_size, notes=notes)

    def initialize(self, config: link.Config) -> None:
        super().initialize(config)
        sizes, blocks = self._sizes, self._architecture.pool_blocks(self._sizes)
        self._network = ModelRunner(self._checkpoint, blocks, sizes.threads)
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
        self._shared = Shared(
            backend=self,
            session=session,
            checkpoint=self._checkpoint,
            prompts=self._prompts,
            longest=self._longest,
            network=self._network,
            batcher=self._batcher,
            stepper=self._stepper,
        )
        async with trio.open_nursery() as steps:
            steps.start_soon(self._stepper.run)
            async with trio.open_nursery() as self._requests:
                while True:
                    while (order := session.poll()) is None:
                        await trio.lowlevel.wait_readable(session.work_socket)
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
                await self._requests.start(Generation(self._shared, work).run)
            self._session.end(batch)
        self._session.flush()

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
                self._session.enqueue(link.Measured(f"tercet_{name}", description, value))
        self._session.flush()


def _mapped_index(path: Path, blocks: int) -> MutableSequence[int]:
    """The pool's index, in a file that the server reads to answer a proxy's probes."""
    with path.open("w+b") as file:
        file.truncate(8 * blocks)
        return cast(MutableSequence[int], memoryview(mmap.mmap(file.fileno(), 0)).cast("Q"))
