"""What callers do. Each action checks its own answers, and returns how it ended.

A request that is held, like an endless stream, ends only by a cancel. So if the server misses one,
it never comes to rest.
"""

import asyncio
import random
import re
import time
from contextlib import aclosing, suppress

import aiohttp
import numpy as np

from tests.soak import catalog
from tests.soak.http_loads import HTTP_MIX, HttpLoads
from tests.soak.ledger import Refusal, Wrong
from tests.support.server import PATIENCE

_ENDLESS = 1 << 40


class Action(HttpLoads):
    def __init__(self, name, seed, clients, deployment):
        self.name = name
        self.random = random.Random(seed)
        self.clients = clients
        self.deployment = deployment
        self.needs = set()  # The models whose faults may reach it.
        self.choices_made = []

    async def run(self, kind, ledger):
        since = time.monotonic()
        try:
            async with asyncio.timeout(PATIENCE):
                try:
                    outcome = await getattr(self, kind)() or "right"
                except Refusal as refusal:
                    outcome = ledger.explain(refusal, self.needs, since)
        except Exception as error:
            ledger.record_wrong(kind, f"{self.name} ({', '.join(self.choices_made)}): {error!r}")
        else:
            ledger.outcomes[kind, outcome] += 1

    async def unary(self):
        await self._infer(self._client(), self._model(catalog.UNARY), self._x())

    async def burst(self):
        """Enough at once for batches, and for a queue."""
        client, model = self._client(), self._model(catalog.UNARY)
        requests = [self._infer(client, model, self._x(4), f"-{number}") for number in range(12)]
        errors = [e for e in await asyncio.gather(*requests, return_exceptions=True) if e]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, Refusal))

    async def lasting(self):
        client = self._choose(
            {"one stream": self.clients.one_stream, "one connection": self.clients.one_connection}
        )
        await self._infer(client, self._model(catalog.UNARY[:1]), self._x())

    async def large(self):
        client, model = self._client(), self._model(catalog.UNARY[:5])
        is_json = self.choices_made[0].endswith(("JSON", "gzip"))
        await self._infer(
            client, model, self._x(self.random.randint(1, 4) << (14 if is_json else 19))
        )

    async def cached(self):
        """Half are asked again and again, and the rest push those out."""
        self.needs, editions = {"cached"}, self.deployment.editions
        x = self._x(256)
        if self.random.random() < 0.5:
            x[:] = self.random.randrange(4)
        oldest = editions.served
        y = await self._client().infer("cached", self.name, x, {})
        if not any(np.array_equal(y, x + n) for n in range(oldest, editions.written + 1)):
            raise Wrong(f"edition {(y - x).flat[0]}, when {oldest} was already served")

    async def failure(self):
        model = self._model(catalog.UNARY)
        parameters = {"fail": self.random.choice(model.controllable)}
        await self._expect(".*asked to fail", self._client(), model.name, self._x(), parameters)
        return "its own error"

    async def mistake(self):
        model, x = self._model(catalog.UNARY), self._x().reshape(1, 1, -1)
        await self._expect("INVALID_ARGUMENT: .*shape", self._client(), model.name, x, {})
        return "its own error"

    async def deadline(self):
        model, parameters = self._held()
        parameters["deadline_ms"] = self.random.randint(1, 60)
        await self._expect("DEADLINE_EXCEEDED", self._client(), model.name, self._x(), parameters)
        return "its own error"

    async def hang_up(self):
        model, parameters = self._held()
        return await self._leave(self._client().infer(model.name, self.name, self._x(), parameters))

    async def race(self):
        """Hang up at about the time of the answer, perhaps while a large body is on its way."""
        x = self._x(1 << 16 if self.random.random() < 0.05 else None)
        with suppress(TimeoutError):
            async with asyncio.timeout(self.random.uniform(0, 0.05)):
                return await self._infer(self._client(), self._model(catalog.UNARY), x)
        return "left"

    async def stream(self):
        await self._read(self._x(), self.random.randint(0, 8), pause_ms=self.random.randint(0, 20))

    async def left_stream(self):
        return await self._leave(self._read(self._x(), _ENDLESS, pause_ms=10))

    async def slow_reader(self):
        await self._read(self._x(4096), 40, lambda: asyncio.sleep(0.02))

    async def stalled_reader(self):
        """Read once, and then not until the server has given up."""

        async def stall():
            while not gone and await self.clients.is_live(self.name):  # noqa: ASYNC110
                await asyncio.sleep(0.5)
            gone.append(True)

        gone = []
        try:
            await self._read(self._x(4096), _ENDLESS, stall)
        except Refusal as refusal:
            if not re.search("slow reader|^CANCELLED", str(refusal)):
                raise
        except aiohttp.ClientPayloadError:  # After twice as long, the socket is closed too.
            if not gone:
                raise
        return "its own error"

    async def sequence(self):
        """Some are left open to time out, and some are left in the middle of a request."""
        model = self._choose({name: name for name in catalog.SEQUENCES})
        self.needs, total, length = {model}, 0, self.random.randint(1, 6)
        ending = self.random.choices(["end", "idle", "hang up"], [8, 1, 1])[0]
        sent = time.monotonic()
        for number in range(length):
            x, is_last = self._x(1), number == length - 1
            total += x
            parameters = {
                "sequence_id": self.name,
                "sequence_start": not number,
                "sequence_end": is_last and ending == "end",
            }
            before, sent = sent, time.monotonic()
            try:
                if is_last and ending == "hang up":
                    parameters["hold"] = model
                    return await self._leave(self._client().infer(model, self.name, x, parameters))
                _compare(await self._client().infer(model, self.name, x, parameters), total)
            except Refusal as refusal:
                if "idle" in str(refusal) and time.monotonic() - before > catalog.SEQUENCE_IDLE:
                    return "its own error"  # This process was kept waiting that long.
                raise
            await asyncio.sleep(self.random.uniform(0, 0.1))
        return None

    async def _infer(self, client, model, x, suffix=""):
        _compare(await client.infer(model.name, self.name + suffix, x, {}), model.right(x))

    async def _expect(self, pattern, client, model, x, parameters):
        try:
            await client.infer(model, self.name, x, parameters)
        except Refusal as refusal:
            if not re.match(pattern, str(refusal)):
                raise
        else:
            raise Wrong(f"an answer, and not {pattern}")

    async def _leave(self, waiting):
        with suppress(TimeoutError):
            await asyncio.wait_for(waiting, self.random.uniform(0, 0.08))
            raise Wrong("work that only a cancel can end has ended")
        return "left"

    async def _read(self, x, count, between=None, **parameters):
        client, model = self._choose(self.clients.streaming), self._model(catalog.STREAMS)
        responses, number = (
            client.stream(model.name, self.name, x, parameters | {"count": count}),
            0,
        )
        async with aclosing(responses):
            async for y in responses:
                _compare(y, model.right(x + number))
                number += 1
                if between:
                    await between()
        if number != count:
            raise Wrong(f"{number} responses of {count}")

    def _held(self):
        model = self._model([*catalog.UNARY, catalog.DEAF])
        return model, {"hold": self.random.choice(model.controllable)}

    def _x(self, size=None):
        """Whole numbers, so that sums are exact, and hardly ever those of another request."""
        size = size or self.random.randint(1, 16)
        values = np.random.default_rng(self.random.getrandbits(32)).integers(0, 1 << 16, (1, size))
        return values.astype(np.float32)

    def _client(self):
        return self._choose(self.clients.unary)

    def _model(self, models):
        model = self._choose({model.name: model for model in models})
        self.needs |= model.needs
        return model

    def _choose(self, choices):
        self.choices_made.append(self.random.choice(list(choices)))
        return choices[self.choices_made[-1]]


def _compare(y, right):
    if not np.array_equal(y, right):
        raise Wrong(f"{y!r} instead of {right!r}")


# Each kind's share of the actions.
MIX = HTTP_MIX | {
    "unary": 300,
    "burst": 5,
    "lasting": 150,
    "large": 3,
    "cached": 120,
    "failure": 30,
    "mistake": 20,
    "deadline": 60,
    "hang_up": 80,
    "race": 80,
    "stream": 60,
    "left_stream": 40,
    "slow_reader": 2,
    "stalled_reader": 1,
    "sequence": 49,
}
