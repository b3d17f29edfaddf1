"""Who owns each block of the KV pool. The keys and values themselves are in `network`.

A block is free, held by one or more sequences, or cached: full, held by nobody, and kept for the
next prompt that starts the same way. A full block never changes, so it can be shared.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterator, MutableSequence, Sequence
from itertools import takewhile

BLOCK_TOKENS = 32


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def digests(tokens: Sequence[int], before: bytes = b"") -> Iterator[bytes]:
    """One for each full block, chained to the one before, so that it stands for a whole prefix."""
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        block = array("i", tokens[end - BLOCK_TOKENS : end])
        before = hashlib.sha256(before + block.tobytes()).digest()
        yield before


def index_entry(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "little")


def indexed_tokens(index: Sequence[int], tokens: Sequence[int]) -> int:
    """How many leading tokens a pool with this index has."""
    entries = set(index)
    found = takewhile(entries.__contains__, map(index_entry, digests(tokens)))
    return BLOCK_TOKENS * len(list(found))


class BlockPool:
    def __init__(self, size: int, index: MutableSequence[int] | None = None) -> None:
        """`index` is kept filled with each block's `index_entry`, for another process to read."""
        self.size = size
        self._index = [0] * size if index is None else index
        self._free = list(reversed(range(size)))
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # The least recently held first.
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._cached)

    def find(self, chain: Sequence[bytes]) -> list[int]:
        """The blocks of the longest prefix that the pool has."""
        return [self._by_digest[key] for key in takewhile(self._by_digest.__contains__, chain)]

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold the shared blocks and `count` new ones, or nothing if there is no room."""
        if self.held + count + sum(block in self._cached for block in shared) > self.size:
            return None
        for block in shared:
            self._cached.pop(block, None)
        blocks = [*shared, *(self._vacate() for _ in range(count))]
        for block in blocks:
            self._holders[block] = self._holders.get(block, 0) + 1
        return blocks

    def publish(self, block: int, digest: bytes) -> None:
        """Offer a block that has just been filled. Of two alike, the first is the one reused."""
        if digest not in self._by_digest:
            self._by_digest[digest], self._digest_of[block] = block, digest
            self._index[block] = index_entry(digest)

    def give_back(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # A prefix is evicted from its end.
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._digest_of:
                    self._cached[block] = None
                else:
                    self._free.append(block)

    def _vacate(self) -> int:
        if self._free:
            return self._free.pop()
        block, _ = self._cached.popitem(last=False)
        del self._by_digest[self._digest_of.pop(block)]
        self._index[block] = 0
        return block
