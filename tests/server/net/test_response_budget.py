"""How long stalled readers may pause a model, on Trio's mock clock."""

from types import SimpleNamespace

import pytest
import trio
from trio.testing import MockClock

from tercet.scheduler.errors import InferenceError
from tercet.server.net.memory import ResponseBudget

TIMEOUT = 30


class Model:
    spec = SimpleNamespace(name="large")

    def __init__(self):
        self.running = trio.Event()
        self.running.set()

    def pause(self, wait_for_space):
        self.running = trio.Event()

    def resume(self, wait_for_space):
        self.running.set()


async def answer(budget, model, count, stall, steps=1):
    """Give responses of an eighth of the budget to readers that stall. Return how many arrive."""
    arrived = []

    async def send(claim):
        with claim:
            for _ in range(steps):
                with budget.wait_for_reader(2 * TIMEOUT) as wait:
                    await trio.sleep(stall)
                if wait.cancelled_caught:
                    return
            arrived.append(claim)

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            await model.running.wait()
            nursery.start_soon(send, budget.claim(model, 8))
    return len(arrived)


def run(scenario):
    async def main():
        await scenario(ResponseBudget(64, TIMEOUT), Model())

    trio.run(main, clock=MockClock(autojump_threshold=0))


def test_a_hundred_stalled_readers_have_others_refused_for_one_timeout():
    async def scenario(budget, model):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(answer, budget, model, 100, 1000)
            await trio.sleep(TIMEOUT - 1)
            with pytest.raises(InferenceError, match="paused"):
                budget.check(model)
            await trio.sleep(1)
            for _ in range(30):
                await trio.sleep(0.5)
                budget.check(model)
            assert model.running.is_set()

    run(scenario)


def test_readers_that_keep_reading_lose_nothing_and_have_nobody_refused():
    async def scenario(budget, model):
        async def ask():
            while True:
                await trio.sleep(0.3)
                budget.check(model)

        await answer(budget, model, 20, 1000)  # It is strict now.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask)
            assert await answer(budget, model, 100, 0.5, steps=100) == 100
            nursery.cancel_scope.cancel()

    run(scenario)


def test_late_readers_lose_nothing_once_the_strictness_has_passed():
    async def scenario(budget, model):
        await answer(budget, model, 20, 1000)
        assert await answer(budget, model, 4, TIMEOUT - 1) == 4  # These fit in the budget.
        await trio.sleep(10 * TIMEOUT)
        assert await answer(budget, model, 100, TIMEOUT - 1) == 100

    run(scenario)
