"""Leases on the real scheduler and the real block pool, under the mock clock."""

from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from tercet.model_repo.backends.llm.blocks import BlockManager
from tercet.scheduler.engine import open_engine
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.statistics import Cause
from tercet.scheduler.tensors import Tensor
from tercet.scheduler.validation import Prepared
from tercet.server.lab.simulate.instance import SimulatedInstance
from tercet.server.llm.leases import Leases

PREFILL, TIMEOUT, BLOCKS = 2, 5, 20


class ContextServer(SimulatedInstance):
    """It notes when it gave back each request's blocks."""

    def __init__(self, engine, nursery):
        super().__init__(ModelSpec("llm", 1, {}, {}, decoupled=True, concurrency=99))
        self.engine, self.model = engine, engine.add_model(self.spec)
        self.pool = BlockManager(99 * BLOCKS)
        self.leases = Leases(nursery, TIMEOUT)
        self.freed_at = {}

    async def execute(self, batch):
        [work] = batch
        if work.started:
            blocks = self.pool.allocate(BLOCKS)
            with trio.move_on_after(PREFILL):
                await self.until(lambda: work.cancelled)
            for _ in range(1 + BLOCKS):  # The first token, and then each block.
                self.respond(work, Response([Tensor("piece", "UINT8", (1,), b"x")], final=False))
                await self.until(lambda: not work.must_wait)
            self.pool.free(blocks)
            self.respond(work, Response())
        self.freed_at[int(work.request.id)] = trio.current_time()
        self.release(work)

    async def prefill(self, number):
        request = Prepared(Request([], id=str(number)), 1)
        with self.leases.prefill(number, self.engine.infer(self.model, request, window=0)) as lease:
            if (await anext(lease.call)).error is None:
                lease.offer()
        return lease


@asynccontextmanager
async def open_server():
    async with open_engine() as engine, trio.open_nursery() as nursery:
        server = ContextServer(engine, nursery)
        nursery.start_soon(server.run, server.model)
        await trio.testing.wait_all_tasks_blocked()
        yield server
        await trio.sleep(100)  # With no new traffic.
        assert (server.pool.held, len(server.leases), engine.statistics().live) == (0, 0, 0)
        nursery.cancel_scope.cancel()


def moments(offset):
    """The offsets keep two different events from falling at the same time."""
    return st.none() | st.integers(0, 12).map(lambda whole: whole + offset)


@given(st.lists(st.tuples(moments(0.1), moments(0.2), moments(0.3), moments(0.4)), max_size=5))
def test_a_lease_ends_at_its_first_cause_and_never_in_mid_transfer(stories):
    async def live(server, number, hang_up_at, cancel_at, fetch_at, give_up_after):
        received = []

        async def prefill():
            with trio.move_on_at(hang_up_at or float("inf")):
                await server.prefill(number)

        async def cancel():
            await trio.sleep_until(cancel_at)
            if lease := server.leases.get(number):
                lease.cancel()

        async def fetch():
            await trio.sleep_until(fetch_at)
            if (lease := server.leases.get(number)) and lease.is_on_offer:
                with trio.move_on_after(give_up_after or float("inf")), lease.transfer() as call:
                    assert not lease.is_on_offer
                    await trio.sleep(8)  # Longer than the lease's own timeout.
                    received.extend([response async for response in call])

        async with trio.open_nursery() as nursery:
            for task, is_wanted in ((prefill, True), (cancel, cancel_at), (fetch, fetch_at)):
                if is_wanted:
                    nursery.start_soon(task)
        await trio.sleep(30)

        early = hang_up_at if hang_up_at and hang_up_at < PREFILL else None
        end = min(filter(None, [PREFILL + TIMEOUT, early, cancel_at]))
        is_fetched = fetch_at and PREFILL < fetch_at < end
        if is_fetched:
            end = fetch_at + min(8, give_up_after or 8)
        assert server.freed_at[number] == pytest.approx(end)
        is_whole = is_fetched and (give_up_after or 9) > 8
        expected = [(None, False)] * BLOCKS + [(None, True)] if is_whole else []
        assert [(response.error, response.final) for response in received] == expected

    async def main():
        async with open_server() as server, trio.open_nursery() as nursery:
            for number, story in enumerate(stories):
                nursery.start_soon(live, server, number, *story)

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


async def test_each_end_is_recorded_by_its_cause(autojump_clock):
    async with open_server() as server:
        sent = await server.prefill(1)
        with sent.transfer() as call:
            [response async for response in call]
        cancelled = await server.prefill(2)
        cancelled.cancel()
        forgotten = await server.prefill(3)
    causes = [lease.call.cause for lease in (sent, cancelled, forgotten)]
    assert causes == [Cause.DONE, Cause.CLIENT_LEFT, Cause.DEADLINE]
