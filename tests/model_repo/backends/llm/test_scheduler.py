"""The block manager, the scheduler and the step loop, under the mock clock.

In place of keys and values, each position of a block holds a hash of the tokens up to it. So a
block that is wrongly shared, evicted or overwritten shows as soon as any step reads it.
"""

from collections import Counter
from contextlib import asynccontextmanager

import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from tercet.model_repo.backends.llm.blocks import (
    BLOCK_TOKENS,
    BlockManager,
    blocks_for,
    digests,
    indexed_tokens,
)
from tercet.model_repo.backends.llm.request import GenerationRequest, Options
from tercet.model_repo.backends.llm.sampling import Sampler
from tercet.model_repo.backends.llm.scheduler import Scheduler, Sequence
from tercet.model_repo.backends.llm.step_loop import Callbacks, StepLoop


def kv_of(tokens):
    kv = [0]
    for token in tokens:
        kv.append(hash((kv[-1], token)))
    return kv[1:]


def alone(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(kv_of(tokens)[-1] % 3)
    return tokens[len(prompt) :]


class FakeRunner:
    """A step takes one second."""

    def __init__(self, blocks, max_batch_size, max_num_tokens):
        self.index = [0] * blocks
        self.pool = BlockManager(blocks, self.index)
        self.scheduler = Scheduler(self.pool, max_batch_size, max_num_tokens, self._store)
        self.step_loop = StepLoop(self, self.scheduler, lambda _: self._check())
        self.steps = []
        self.faults = []
        self._limits = max_batch_size, max_num_tokens
        self._memory = {}
        self._sequences = []

    async def generate(self, prompt, count, *, hold=0, pause=0, received=False):
        """`hold` keeps the blocks afterwards, as a lease does. `pause` is a reader that lags."""
        made, ended, resume_at = [], trio.Event(), trio.current_time() + pause
        sequence = Sequence(
            list(prompt),
            len(prompt),
            Sampler(GenerationRequest(prompt, Options())),
            lambda: bool(made) and trio.current_time() < resume_at,
        )

        def on_token(token):
            made.append(token)
            sequence.sampler.accept(token)
            sequence.tokens.append(token)
            if len(made) == count:
                self.scheduler.finish(sequence)
                ended.set()

        if received and count > 1:
            sequence.received = kv_of(prompt)
            on_token(alone(prompt, 1)[0])
        self._sequences.append(sequence)
        async with self.step_loop.join(sequence, Callbacks(on_token, self.faults.append)):
            await trio.sleep_until(resume_at)
            self.step_loop.wake()
            await ended.wait()
            await trio.sleep(hold)
            assert self._read(sequence.blocks, sequence.computed) == kv_of(sequence.tokens[:-1])
        return made, sequence

    async def step(self, chunks):
        assert len(chunks) <= self._limits[0]
        assert sum(len(chunk.tokens) for chunk in chunks) <= self._limits[1]
        self.steps.append([len(chunk.tokens) for chunk in chunks])
        await trio.sleep(1)
        results = []
        for chunk in chunks:
            kv = kv_of(chunk.sequence.tokens[: chunk.end])
            assert self._read(chunk.blocks, chunk.start) == kv[: chunk.start]
            self._write(chunk.blocks, chunk.start, kv)
            results.append((chunk, kv[-1] % 3 if chunk.end == len(chunk.sequence.tokens) else None))
        return results

    def drop(self, sequence):
        pass  # The worst case: the step goes on, and writes to blocks that were given back.

    def _store(self, sequence, kv):
        self._write(sequence.blocks, sequence.computed, kv)

    def _read(self, blocks, count):
        return [self._memory[blocks[at // BLOCK_TOKENS], at % BLOCK_TOKENS] for at in range(count)]

    def _write(self, blocks, start, kv):
        for at in range(start, len(kv)):
            self._memory[blocks[at // BLOCK_TOKENS], at % BLOCK_TOKENS] = kv[at]

    def _check(self):
        owners = Counter(block for sequence in self._sequences for block in sequence.blocks)
        assert self.pool.held == len(owners)
        assert self.pool.held + self.pool.cached <= self.pool.size


@asynccontextmanager
async def open_runner(blocks=8, max_batch_size=4, max_num_tokens=64):
    runner = FakeRunner(blocks, max_batch_size, max_num_tokens)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(runner.step_loop.run)
        with trio.fail_after(100_000):
            yield runner
        nursery.cancel_scope.cancel()
    assert runner.faults == []
    assert runner.pool.held == 0


moments = st.integers(0, 24).map(lambda halves: halves / 2)
callers = st.fixed_dictionaries(
    {
        "arrives": moments,
        "leaves": st.none() | moments,
        "shared": st.sampled_from([0, 31, 32, 33, 64]),
        "own": st.lists(st.integers(0, 2), min_size=1, max_size=24),
        "count": st.integers(1, 40),
        "behavior": st.fixed_dictionaries(
            {"hold": moments, "pause": moments, "received": st.booleans()}
        ),
    }
)


@given(st.lists(callers, max_size=8), st.integers(4, 9), st.integers(1, 5), st.integers(2, 80))
def test_whoever_stays_gets_its_own_answer_and_nothing_leaks(callers, blocks, batch, tokens):
    async def call(runner, arrives, leaves, shared, own, count, behavior):
        await trio.sleep(arrives)
        prompt = [7] * shared + own
        with trio.move_on_after(float("inf") if leaves is None else leaves) as scope:
            made, _ = await runner.generate(prompt, count, **behavior)
            assert made == alone(prompt, count)
        if scope.cancelled_caught:
            assert trio.current_time() <= scope.deadline + 1  # It left at the next step.

    async def main():
        async with open_runner(blocks, batch, tokens) as runner, trio.open_nursery() as nursery:
            for caller in callers:
                nursery.start_soon(lambda caller=caller: call(runner, **caller))
        assert sorted(runner.pool.allocate(blocks)) == list(range(blocks))
        assert not any(runner.index)

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


async def test_a_long_prompt_is_chunked_and_does_not_hold_up_decoding(autojump_clock):
    async with open_runner(max_num_tokens=40) as runner, trio.open_nursery() as nursery:
        nursery.start_soon(runner.generate, [1], 5)
        await trio.sleep(0.5)
        await runner.generate([2] * 100, 1)
    assert runner.steps == [[1], [1, 39], [1, 39], [1, 22], [1]]


async def test_a_shared_prefix_is_computed_once(autojump_clock):
    async with open_runner(max_num_tokens=200) as runner:
        await runner.generate([1] * 70, 1)
        assert (runner.pool.held, runner.pool.cached) == (0, 2)
        assert indexed_tokens(runner.index, [1] * 63 + [2] * 40) == 32
        _, sequence = await runner.generate([1] * 64 + [2] * 5, 1)
        await runner.generate([1] * 64, 1)
    assert sequence.reused == 64
    assert runner.steps == [[70], [5], [32]]


async def test_requests_wait_for_a_full_pool(autojump_clock):
    async with open_runner(blocks=2) as runner, trio.open_nursery() as nursery:
        nursery.start_soon(lambda: runner.generate([1] * 40, 1, hold=50))
        await trio.sleep(2)
        await runner.generate([2], 1)
        assert trio.current_time() == 52


async def test_a_failed_step_fails_only_its_members(autojump_clock):
    async def no_memory(chunks):
        del runner.step
        raise MemoryError

    async with open_runner() as runner:
        runner.step = no_memory
        with trio.move_on_after(5):
            await runner.generate([1], 1)
        assert isinstance(runner.faults.pop(), MemoryError)
        assert (await runner.generate([1], 3))[0] == alone([1], 3)


def test_the_cache_gives_up_the_end_of_its_oldest_prefix_first():
    pool = BlockManager(4)
    chains = [list(digests([token] * 64)) for token in (1, 2)]
    for chain in chains:
        blocks = pool.allocate(blocks_for(64))
        for block, digest in zip(blocks, chain, strict=True):
            pool.cache_block(block, digest)
        pool.free(blocks)
    pool.allocate(1)
    assert [len(pool.find(chain)) for chain in chains] == [1, 2]
