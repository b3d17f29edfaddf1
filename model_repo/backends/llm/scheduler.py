"""Chooses the tokens that go into the next step. It does no computing and no waiting.

Blocks are allocated only by `schedule`, which is called between steps. So a sequence may be removed
at any time: a running step can then write only to blocks that nobody owns.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from tercet.model_repo.backends.llm.blocks import BLOCK_TOKENS, BlockManager, blocks_for, digests
from tercet.model_repo.backends.llm.sampling import Sampler


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # This holds the prompt, and then what has been generated.
    prompt_length: int
    sampler: Sampler
    is_paused: Callable[[], bool]
    # If another server computed the prompt, this is the KV of all but the last token.
    received: bytes | memoryview | None = None
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # This many tokens have their keys and values in `blocks`.
    reused: int | None = None  # The prefix cache gave this many of them, when it first ran.
    chain: list[bytes] = field(default_factory=list)

    def digests(self, tokens: int) -> list[bytes]:
        """Return the hashes of the full blocks among so many leading tokens."""
        rest = self.tokens[len(self.chain) * BLOCK_TOKENS : tokens]
        self.chain += digests(rest, self.chain[-1] if self.chain else b"")
        return self.chain[: tokens // BLOCK_TOKENS]


@dataclass(frozen=True, slots=True)
class Chunk:
    """Some consecutive tokens of one sequence. It is a copy, for the step's thread to read."""

    sequence: Sequence
    start: int
    tokens: list[int]
    blocks: list[int]
    logit_rows: int  # The sampler gets the logits of this many of its last tokens.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Scheduler:
    def __init__(
        self,
        block_manager: BlockManager,
        max_batch_size: int,
        max_num_tokens: int,
        store: Callable[[Sequence, bytes | memoryview], None],
    ) -> None:
        """`store` writes what a sequence has received to its blocks, from `computed` on."""
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []  # The oldest is first.
        self._blocks = block_manager
        self._max_batch_size = max_batch_size
        self._max_num_tokens = max_num_tokens
        self._store = store

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Stop running a sequence, but let it keep its blocks."""
        for queue in (self.waiting, self.running):
            if sequence in queue:
                queue.remove(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.finish(sequence)
        self._blocks.free(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0

    def schedule(self) -> list[Chunk]:
        """Return the next step's chunks. There are none if every sequence is waiting or paused."""
        self._grow()
        chunks: list[Chunk] = []
        budget = self._max_num_tokens
        # Decoding sequences go first, and prompts share what is left of the token budget.
        queue = sorted(self.running, key=lambda s: len(s.tokens) - s.computed > 1)
        while budget and (sequence := queue.pop(0) if queue else self._admit()):
            if not sequence.is_paused():
                start = sequence.computed
                tokens = sequence.tokens[start : start + budget]
                end = start + len(tokens)
                blocks = sequence.blocks[: blocks_for(end)]
                rows = max(1, end - max(start, sequence.sampler.next_position))
                chunks.append(Chunk(sequence, start, tokens, blocks, rows))
                budget -= len(tokens)
        return chunks

    def update(self, chunk: Chunk) -> bool:
        """Note that a chunk has been computed. Return whether its sequence is still running."""
        if is_running := chunk.sequence in self.running:
            self._note_computed(chunk.sequence, chunk.end)
        return is_running

    def _grow(self) -> None:
        """Give a block to each sequence that has filled its last. If need be, preempt the youngest.

        What a preempted sequence had computed stays in the cache until it is evicted.
        """
        for sequence in list(self.running):
            while sequence.blocks and len(sequence.blocks) < blocks_for(len(sequence.tokens)):
                if blocks := self._blocks.allocate(1):
                    sequence.blocks += blocks
                else:
                    self.remove(youngest := self.running[-1])
                    self.waiting.insert(0, youngest)

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self._max_batch_size:
            return None
        sequence = self.waiting[0]
        known = sequence.sampler.next_position  # The cache has no logits, so the rest is computed.
        shared = self._blocks.find(sequence.digests(known))
        blocks = self._blocks.allocate(blocks_for(len(sequence.tokens)) - len(shared), shared)
        if blocks is None:
            return None
        self.running.append(self.waiting.pop(0))
        sequence.blocks, sequence.computed = blocks, len(shared) * BLOCK_TOKENS
        if sequence.reused is None:
            sequence.reused = sequence.computed
        if sequence.received is not None:
            self._store(sequence, sequence.received)
            sequence.received = None
            self._note_computed(sequence, known)
        return sequence

    def _note_computed(self, sequence: Sequence, end: int) -> None:
        if (first := sequence.computed // BLOCK_TOKENS) < end // BLOCK_TOKENS:
            for number, digest in enumerate(sequence.digests(end)[first:], first):
                self._blocks.cache_block(sequence.blocks[number], digest)
        sequence.computed = end
