"""Leases and ordering, on streams that do nothing until the test says so."""

import struct
from collections import deque

import numpy as np
import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet import InferenceError, cuda
from tercet.model_repo.backends.cuda.kernels import read_kernels
from tercet.model_repo.backends.cuda.lease import MAX_QUEUED, DeviceFault, OutOfMemory, Pool

KERNELS = read_kernels(
    ".entry increment(.param .u64 a, .param .u32 n, .param .align 8 .b8 c[16])",
    {"increment": [0, 8, 16]},
)


class LateStream:
    def __init__(self, number=1, pinned=512):
        self.memory = range(number << 20, (number << 20) + 4096)
        self.pinned = np.zeros(pinned, np.uint8)
        self.flags, self.flags_address = np.zeros(10, np.int32), number
        self.queue = deque()
        self.faulty = False
        self._device = np.full(len(self.memory), 0xEE, np.uint8)
        self._waiters = trio.lowlevel.ParkingLot()

    def copy_in(self, address, pinned):
        self._add(lambda: np.copyto(self._at(address, pinned.size), pinned))

    def copy_out(self, pinned, address):
        self._add(lambda: np.copyto(pinned, self._at(address, pinned.size)))

    def clear(self, address, size):
        self._add(lambda: self._at(address, size).fill(0))

    def launch(self, name, grid, block, shared, arguments):
        address, size, flags_address, _ = struct.unpack("<Qi4xQq", arguments)
        assert flags_address == self.flags_address
        data = self._at(address, size)
        self._add(lambda: self.flags[0] or np.add(data, 1, out=data))

    async def wait(self):
        if self.queue:
            await self._waiters.park()
        if self.faulty:
            raise DeviceFault

    def advance(self, count):
        for _ in range(min(count, len(self.queue))):
            self.queue.popleft()()
        if not self.queue:
            self._waiters.unpark_all()

    def _add(self, operation):
        assert not self.flags[0], "queued after every request had left"
        self.queue.append(operation)
        assert len(self.queue) <= MAX_QUEUED

    def _at(self, address, size):
        assert self.memory.start <= address <= address + size <= self.memory.stop
        return self._device[address - self.memory.start :][:size]


class Call:
    """Uploads arrays, increments each a number of times, and downloads them."""

    def __init__(self, seed, rows, sizes, launches, in_parallel):
        random = np.random.default_rng(seed)
        self.arrays = [random.integers(0, 100, size, np.uint8) for size in sizes]
        self.rows, self.launches, self.in_parallel = rows, launches, in_parallel
        self.scope, self.left = trio.CancelScope(), set()
        self.lease = self.stream = self.outcome = None

    async def run(self, pool, holders):
        try:
            with self.scope:
                async with pool.lease(self.rows) as self.lease:
                    self.stream = self.lease._stream
                    assert not self.stream.queue, "leased with work still queued"
                    assert holders.setdefault(self.stream, self) is self
                    for member in self.left:
                        self.lease.cancel_request(member)
                    await self._work()
                    self.outcome = "done"
        except* OutOfMemory:
            self.outcome = "too large"
        except* InferenceError:
            pass
        self.outcome = self.outcome or "cancelled"
        if self.stream is not None:
            assert not holders.pop(self.stream).stream.queue, "released with work still queued"

    async def _work(self):
        async with trio.open_nursery() as nursery:
            for array in self.arrays:
                if self.in_parallel:
                    nursery.start_soon(self._round_trip, array)
                else:
                    await self._round_trip(array)

    async def _round_trip(self, array):
        ours, blank = await self.lease.upload(array), await self.lease.zeros(3, np.uint8)
        for _ in range(self.launches):
            await self.lease.launch("increment", 1, 1, 0, [ours, array.size, cuda.CANCEL])
        found, zeros = await self.lease.download([ours, blank])
        assert (found.tolist(), zeros.tolist()) == ((array + self.launches).tolist(), [0, 0, 0])

    def leave(self, member):
        """As the signal thread does it, even long after the lease has ended."""
        self.left.add(member % len(self.rows))
        if self.lease is not None:
            self.lease.cancel_request(member % len(self.rows))

    def tell_trio(self):
        if len(self.left) == len(self.rows):
            self.scope.cancel()

    def check_flags(self):
        each = np.repeat([member in self.left for member in range(len(self.rows))], self.rows)
        expected = [len(self.left) == len(self.rows), *each]
        assert self.stream.flags[: len(expected)].tolist() == expected


CALLS = st.tuples(
    st.lists(st.integers(1, 3), min_size=1, max_size=3),
    st.lists(st.sampled_from([0, 1, 255, 257, 512, 1300, 5000]), min_size=1, max_size=2),
    st.sampled_from([0, 1, 2, MAX_QUEUED + 1]),
    st.booleans(),
)
MOVES = st.tuples(
    st.sampled_from(["advance", "advance", "leave", "tell", "give up"]),
    st.integers(0, 4),
    st.integers(1, 6),
)


@settings(max_examples=settings().max_examples // 2)
@given(
    st.integers(1, 3),
    st.sampled_from([300, 512, 4096]),
    st.lists(CALLS, min_size=1, max_size=5),
    st.lists(MOVES, max_size=40),
)
async def test_whatever_the_order_of_completions_and_cancels(count, pinned, plans, moves):
    streams = [LateStream(number + 1, pinned) for number in range(count)]
    pool, holders = Pool(streams, KERNELS), {}
    calls = [Call(seed, *plan) for seed, plan in enumerate(plans)]
    async with trio.open_nursery() as nursery:
        for call in calls:
            nursery.start_soon(call.run, pool, holders)
        try:
            for move, which, amount in moves:
                await trio.testing.wait_all_tasks_blocked()
                if move == "advance":
                    streams[which % count].advance(amount)
                elif move == "leave":
                    calls[which % len(calls)].leave(amount)
                elif move == "tell":
                    calls[which % len(calls)].tell_trio()
                else:  # As a timeout in the model would, with every caller still there.
                    calls[which % len(calls)].scope.cancel()
                for call in holders.values():
                    if call.lease._present:  # Else it is ending, with every flag up.
                        call.check_flags()
        finally:
            with trio.CancelScope(shield=True):
                while nursery.child_tasks:
                    for stream in streams:
                        stream.advance(MAX_QUEUED)
                    await trio.testing.wait_all_tasks_blocked()
    for call in calls:
        if len(call.left) < len(call.rows) and not call.scope.cancel_called:
            assert call.outcome == (
                "too large" if any(a.size > 4096 for a in call.arrays) else "done"
            )
    assert pool._free.statistics().current_buffer_used == count


async def test_a_cancelled_call_holds_its_stream_until_the_kernel_ends(nursery):
    stream = LateStream(pinned=4096)
    pool, holders = Pool([stream], KERNELS), {}
    first, second = Call(0, [1], [8], 1, False), Call(1, [1], [8], 1, False)
    for call in (first, second):
        nursery.start_soon(call.run, pool, holders)
        await trio.testing.wait_all_tasks_blocked()
    first.leave(0)
    first.tell_trio()
    stream.advance(len(stream.queue) - 1)
    await trio.testing.wait_all_tasks_blocked()
    assert (first.outcome, second.lease) == (None, None)
    for call, outcome in ((first, "cancelled"), (second, "done")):
        stream.advance(MAX_QUEUED)
        await trio.testing.wait_all_tasks_blocked()
        assert call.outcome == outcome


async def test_a_model_s_own_timeout_ends_the_wait_but_not_the_lease(autojump_clock):
    stream = LateStream()
    async with Pool([stream], KERNELS).lease([0]) as lease:
        array = await lease.upload(np.arange(4, dtype=np.uint8))
        await lease.launch("increment", 1, 1, 0, [array, 4, cuda.CANCEL])
        with trio.move_on_after(1) as scope:
            await lease.download([array])
        assert scope.cancelled_caught
        assert not stream.flags[0]
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_advancing, stream)
            [found] = await lease.download([array])
            nursery.cancel_scope.cancel()
        assert found.tolist() == [1, 2, 3, 4]


async def keep_advancing(stream):
    while True:
        await trio.sleep(1)
        stream.advance(1)


async def test_a_fault_cannot_be_swallowed():
    stream = LateStream()
    stream.faulty = True

    async def ignore_it():
        async with Pool([stream], KERNELS).lease([0]) as lease:
            await lease.zeros(1, np.uint8)
            stream.advance(1)
            with pytest.raises(DeviceFault):
                await lease.download([])

    with pytest.raises(DeviceFault):
        await ignore_it()


async def test_what_a_kernel_cannot_take_is_refused():
    async with Pool([LateStream()], KERNELS).lease([0]) as lease:
        array = lease.empty((), np.uint8)
        with pytest.raises(TypeError, match="cannot read the dtype object"):
            await lease.upload(np.array([b"text"], object))
        with pytest.raises(ValueError, match=r"a shape takes whole numbers, zero or more; got -1"):
            lease.empty(-1, np.uint8)
        with pytest.raises(ValueError, match=r"a grid takes whole numbers.* got 1\.5"):
            await lease.launch("increment", 1.5, 1, 0, [array, 1, cuda.CANCEL])
        with pytest.raises(ValueError, match=r"up to \(2147483647, 65535, 65535\); got \(1, 65536"):
            await lease.launch("increment", (1, 65536), 1, 0, [array, 1, cuda.CANCEL])
        with pytest.raises(ValueError, match=r"1 to 1024 threads; got \(64, 32\)"):
            await lease.launch("increment", 1, (64, 32), 0, [array, 1, cuda.CANCEL])
        with pytest.raises(TypeError, match=r"takes arrays on the device; got \[Array"):
            await lease.download([[array]])
        for arguments, message in [
            ([array, 1], "takes 3 arguments; got 2"),
            ([array, 1.0, cuda.CANCEL], "32-bit integer, which cannot hold 1.0"),
            ([array, 2**31, cuda.CANCEL], "cannot hold 2147483648"),
            ([array, array, cuda.CANCEL], "argument 2 .* cannot hold an array"),
            ([cuda.CANCEL, 1, cuda.CANCEL], "cannot hold the cancel flags"),
            ([np.zeros(2), 1, cuda.CANCEL], "cannot hold a NumPy array, which is on the host"),
        ]:
            with pytest.raises(TypeError, match=message):
                await lease.launch("increment", 1, 1, 0, arguments)


def test_the_api_says_where_it_works():
    with pytest.raises(RuntimeError, match="only inside `infer`"):
        cuda.empty(1, np.uint8)
    with pytest.raises(RuntimeError, match="is being loaded"):
        cuda.resident([1])
