"""Which tokens go into the next step. It decides, and does no computing or waiting.

Blocks are handed out only by `plan`, which is called between steps. So a sequence may be removed at
any time: a running step can then write only to blocks that nobody owns.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from tercet.model_repo.backends.llm.blocks import BLOCK_TOKENS, BlockPool, blocks_for, digests
from tercet.model_repo.backends.llm.request import Options


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # The prompt, and then what has been generated.
    prompt_length: int
    options: Options
    is_paused: Callable[[], bool]
    # The keys and values of all but the last token, if another server has computed them.
    received: bytes | memoryview | None = None
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # How many tokens have their keys and values in `blocks`.
    reused: int | None = None  # How many of them the cache gave, when it first ran.
    chain: list[bytes] = field(default_factory=list)

    def digests(self, tokens: int) -> list[bytes]:
        """Those of the full blocks among so many leading tokens."""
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
    is_last: bool  # So its logits choose the next token.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Batcher:
    def __init__(
        self,
        pool: BlockPool,
        max_batch_size: int,
        max_num_tokens: int,
        store: Callable[[Sequence, bytes | memoryview], None],
    ) -> None:
        """`store` writes what a sequence has received to its blocks, from `computed` on."""
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []  # The oldest first.
        self._pool = pool
        self._max_batch_size = max_batch_size
        self._max_num_tokens = max_num_tokens
        self._store = store

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def retire(self, sequence: Sequence) -> None:
        """Run it no more, but let it keep its blocks."""
        for line in (self.waiting, self.running):
            if sequence in line:
                line.remove(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.retire(sequence)
        self._pool.give_back(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0

    def plan(self) -> list[Chunk]:
        """Nothing, if no sequence can move until one is added, removed or no longer paused."""
        self._grow()
        chunks: list[Chunk] = []
        room = self._max_num_tokens
        # Those that are decoding go first, and prompts share what they leave.
        line = sorted(self.running, key=lambda s: len(s.tokens) - s.computed > 1)
        while room and (sequence := line.pop(0) if line else self._admit()):
            if not sequence.is_paused():
                start = sequence.computed
                tokens = sequence.tokens[start : start + room]
                end = start + len(tokens)
                blocks = sequence.blocks[: blocks_for(end)]
                chunks.append(Chunk(sequence, start, tokens, blocks, end == len(sequence.tokens)))
                room -= len(tokens)
        return chunks

    def advance(self, chunk: Chunk) -> bool:
        """Note that a chunk has been computed. Return whether its sequence is still running."""
        if is_running := chunk.sequence in self.running:
            self._note_computed(chunk.sequence, chunk.end)
        return is_running

    def _grow(self) -> None:
        """Find a block for each that has filled its last. If need be, the youngest go back to wait.

        What such a sequence had computed stays in the cache for as long as there is room.
        """
        for sequence in list(self.running):
            while sequence.blocks and len(sequence.blocks) < blocks_for(len(sequence.tokens)):
                if blocks := self._pool.take(1):
                    sequence.blocks += blocks
                else:
                    self.remove(youngest := self.running[-1])
                    self.waiting.insert(0, youngest)

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self._max_batch_size:
            return None
        sequence = self.waiting[0]
        known = len(sequence.tokens) - 1  # The last is always computed, for its logits.
        shared = self._pool.find(sequence.digests(known))
        blocks = self._pool.take(blocks_for(len(sequence.tokens)) - len(shared), shared)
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
                self._pool.publish(sequence.blocks[number], digest)
        sequence.computed = end
