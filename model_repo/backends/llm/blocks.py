"""Allocates the blocks of the KV cache. The keys and values themselves are in `model_runner`.

A block is free, held by one or more sequences, or cached: full, held by nobody, and kept for the
next prompt that starts the same way. A full block never changes, so it can be shared.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Collection, Iterator, MutableSequence, Sequence
from itertools import takewhile

BLOCK_TOKENS = 32


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def digests(tokens: Sequence[int], before: bytes = b"") -> Iterator[bytes]:
    """Hash each full block with the hash before it, so that a hash stands for a whole prefix."""
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        block = array("i", tokens[end - BLOCK_TOKENS : end])
        before = hashlib.sha256(before + block.tobytes()).digest()
        yield before


def index_entry(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "little")


def indexed_tokens(index: Collection[int], tokens: Sequence[int]) -> int:
    """Count the leading tokens that a cache with this index holds."""
    found = takewhile(index.__contains__, map(index_entry, digests(tokens)))
    return BLOCK_TOKENS * len(list(found))


class BlockManager:
    def __init__(self, size: int, index: MutableSequence[int] | None = None) -> None:
        """Keep each block's `index_entry` in `index`, for another process to read."""
        self.size = size
        self._index = [0] * size if index is None else index
        self._free = list(reversed(range(size)))
        self._ref_counts: dict[int, int] = {}
        # The least recently used block is first.
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._ref_counts)

    @property
    def cached(self) -> int:
        return len(self._cached)

    def find(self, chain: Sequence[bytes]) -> list[int]:
        """Return the blocks of the longest prefix that is cached."""
        return [self._by_digest[key] for key in takewhile(self._by_digest.__contains__, chain)]

    def allocate(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold the shared blocks and `count` new ones. Return None if they do not fit."""
        if self.held + count + sum(block in self._cached for block in shared) > self.size:
            return None
        for block in shared:
            self._cached.pop(block, None)
        blocks = [*shared, *(self._take_block() for _ in range(count))]
        for block in blocks:
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1
        return blocks

    def cache_block(self, block: int, digest: bytes) -> None:
        """Make a block that has just been filled reusable, unless an equal block already is."""
        if digest not in self._by_digest:
            self._by_digest[digest], self._digest_of[block] = block, digest
            self._index[block] = index_entry(digest)

    def free(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # A prefix is evicted from its end.
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                del self._ref_counts[block]
                if block in self._digest_of:
                    self._cached[block] = None
                else:
                    self._free.append(block)

    def _take_block(self) -> int:
        if self._free:
            return self._free.pop()
        block, _ = self._cached.popitem(last=False)
        del self._by_digest[self._digest_of.pop(block)]
        self._index[block] = 0
        return block
