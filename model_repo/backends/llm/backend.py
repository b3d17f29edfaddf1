"""Loads a language model, and runs one task for the step loop and one for each request."""

import dataclasses
import mmap
import time
from collections.abc import MutableSequence
from pathlib import Path
from typing import cast

import msgspec
import trio

from tercet.model_repo.backends.llm import tensors
from tercet.model_repo.backends.llm.blocks import BLOCK_TOKENS, BlockManager
from tercet.model_repo.backends.llm.checkpoint import Checkpoint
from tercet.model_repo.backends.llm.generation import Generation
from tercet.model_repo.backends.llm.grammar import Matcher, Vocabulary
from tercet.model_repo.backends.llm.latencies import Latencies
from tercet.model_repo.backends.llm.model_runner import ModelRunner
from tercet.model_repo.backends.llm.prompts import Prompts
from tercet.model_repo.backends.llm.quantization import QUANTIZATIONS
from tercet.model_repo.backends.llm.request import DETAILS, INDEX_FILE, Details, Grammar, Sizes
from tercet.model_repo.backends.llm.scheduler import Scheduler, Sequence
from tercet.model_repo.backends.llm.step_loop import StepLoop
from tercet.model_repo.backends.parameters import (
    choice_parameter,
    text_parameter,
    unused_parameters,
    whole_parameter,
)
from tercet.model_repo.host.backend import Backend
from tercet.model_repo.host.session import Session
from tercet.model_repo.ipc import link

_TOKEN_METRICS_PERIOD = 0.25  # While steps run, the metrics of tokens may lag by these seconds.


class LlmBackend(Backend):
    """Each request's `Generation` uses the public attributes that these methods set."""

    def describe(self) -> link.Described:
        config = self.config
        tensors.complete(config)
        defaults = Sizes(config["max_batch_size"]) if config["max_batch_size"] else Sizes()
        sizes = {}
        for name, default in dataclasses.asdict(defaults).items():
            sizes[name] = whole_parameter(config, name, default, least=min(default, 1))
        self._sizes = Sizes(**sizes)
        model = text_parameter(config, "model") or str(self.load.version)
        quantization = choice_parameter(config, "quantization", QUANTIZATIONS)
        self.checkpoint = Checkpoint(model, Path(self.load.folder), quantization)
        self._architecture = self.checkpoint.architecture
        self.longest = self._architecture.longest(self._sizes)
        self.prompts = Prompts(self.checkpoint.folder, self.longest)
        notes = unused_parameters(config, (*sizes, "model", "quantization"))
        self._details = Details(
            str(self.checkpoint.folder),
            self.longest,
            self._architecture.vocab_size,
            tuple(self.checkpoint.end_tokens),
            time.time(),
        )
        details = {DETAILS: msgspec.to_builtins(self._details)}
        return link.Described(config, self._sizes.max_batch_size, notes=notes, details=details)

    def initialize(self, config: link.Config) -> None:
        super().initialize(config)
        sizes, blocks = self._sizes, self._architecture.pool_blocks(self._sizes)
        self.runner = ModelRunner(self.checkpoint, blocks, sizes.threads)
        index = Path(self.load.folder, INDEX_FILE)
        self._pool = BlockManager(blocks, _mapped_index(index, blocks) if index.exists() else None)
        self.scheduler = Scheduler(
            self._pool, sizes.max_batch_size, sizes.max_num_tokens, self._store
        )

    def serve(self, session: Session) -> None:
        self._session = session
        self._reported: dict[str, int] = {}
        self._tokens_due = 0.0
        self._vocabulary: Vocabulary | None = None
        self._compiling = trio.Lock()  # One thread at a time takes CPU from the steps.
        self.latencies = Latencies(
            (("model", self.config["name"]), ("version", str(self.load.version)))
        )
        trio.run(self._serve)

    async def vocabulary(self) -> Vocabulary:
        if self._vocabulary is None:
            async with self._compiling:
                if self._vocabulary is None:
                    self._vocabulary = await trio.to_thread.run_sync(Vocabulary, self._details)
        return self._vocabulary

    async def compile(self, grammar: Grammar) -> Matcher:
        vocabulary = await self.vocabulary()
        async with self._compiling:
            return await trio.to_thread.run_sync(vocabulary.matcher, grammar)

    async def _serve(self) -> None:
        session = self._session
        self.step_loop = StepLoop(self.runner, self.scheduler, self._report)
        async with trio.open_nursery() as steps:
            steps.start_soon(self.step_loop.run)
            async with trio.open_nursery() as self._requests:
                while True:
                    while (command := session.poll()) is None:
                        await trio.lowlevel.wait_readable(session.work_socket)
                    if not isinstance(command, link.Submit):
                        break
                    await self._requests.start(self._hold_slot, command)
                    del command  # It may hold a prompt's KV.
            steps.cancel_scope.cancel()

    async def _hold_slot(self, submit: link.Submit, task_status: trio.TaskStatus) -> None:
        """Keep a batch's slot until its requests need it no more. A KV lease needs none."""
        batch = self._session.begin(submit)
        task_status.started()
        if batch is not None:
            for work in batch.works:
                await self._requests.start(Generation(self, self._session, work).run)
            self._session.end(batch)
        self._session.flush()

    def _store(self, sequence: Sequence, received: bytes | memoryview) -> None:
        size = BLOCK_TOKENS * self._architecture.kv_bytes_per_token
        for start in range(sequence.computed // BLOCK_TOKENS * size, len(received), size):
            data = memoryview(received)[start : start + size]
            self.runner.write(sequence.blocks[start // size], data)

    def _report(self, is_stepping: bool) -> None:
        """Send the metrics that have changed. Waking the server at each token would slow a step."""
        pool, step_loop = self._pool, self.step_loop
        may_wait = is_stepping
        for name, description, value in (
            ("kv_blocks_held", "KV blocks owned by requests or leases", pool.held),
            ("kv_blocks_cached", "KV blocks kept only for reuse", pool.cached),
            ("kv_blocks_capacity", "KV blocks in the pool", pool.size),
            ("llm_waiting", "Started requests that wait for room", len(self.scheduler.waiting)),
            ("llm_tokens_prefilled", "Prompt tokens computed so far", step_loop.prefilled),
        ):
            if self._measure(name, description, value):
                may_wait = False
        if not may_wait or time.monotonic() >= self._tokens_due:
            self._tokens_due = time.monotonic() + _TOKEN_METRICS_PERIOD
            self._measure("llm_tokens_generated", "Tokens chosen so far", step_loop.generated)
            for series in self.latencies.take_changed():
                self._session.enqueue(link.Recorded(series))
        self._session.flush()

    def _measure(self, name: str, description: str, value: int) -> bool:
        if has_changed := self._reported.get(name) != value:
            self._reported[name] = value
            self._session.enqueue(link.Measured(f"tercet_{name}", description, value))
        return has_changed


def _mapped_index(path: Path, blocks: int) -> MutableSequence[int]:
    """Map the block index to a file, which the server reads to answer a proxy's probes."""
    with path.open("w+b") as file:
        file.truncate(8 * blocks)
        return cast(MutableSequence[int], memoryview(mmap.mmap(file.fileno(), 0)).cast("Q"))
