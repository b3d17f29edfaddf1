"""Rounds of traffic and faults, with a rest and a sample after each, and then the verdict."""

import asyncio
import itertools
import json
import random
import re
import subprocess
import sys
import time
from collections import deque
from contextlib import redirect_stdout

from tests.soak import gauges
from tests.soak.actions import MIX, Action
from tests.soak.clients import open_clients
from tests.soak.deployment import FAULTS, deploy
from tests.soak.ledger import Ledger
from tests.support.server import PATIENCE, TERCET

_MOST_AT_ONCE = 128
_ALARMING = re.compile(r".*(?: ERROR | CRITICAL |Exception ignored|Exception in thread).*")


class Soak:
    def __init__(self, *, seconds, seed, rate, fault_secs, round_secs):
        self.ledger = Ledger()
        self.samples = []
        self.trace = self.history = ""
        self._seconds, self._round_secs = seconds, round_secs
        self._rate, self._fault_secs = rate, fault_secs
        self._random, self._fault_random = random.Random(seed), random.Random(f"faults {seed}")
        # One of each comes first, so that a short run has them all.
        drawn = iter(lambda: self._random.choices(list(MIX), list(MIX.values()))[0], None)
        self._actions = enumerate(itertools.chain(MIX, drawn))
        shuffled = iter(lambda: self._fault_random.sample(FAULTS, len(FAULTS)), None)
        self._faults = itertools.chain(FAULTS, itertools.chain.from_iterable(shuffled))

    def run(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        # The tests' helpers print each process's output when it has ended.
        with (
            (folder / "output").open("w") as output,
            redirect_stdout(output),
            deploy(folder, self.ledger) as deployment,
        ):
            asyncio.run(self._rounds(deployment))
            server = deployment.server
            self.cache_hits = server.metric("nv_cache_num_hits_per_model")
            server.process.terminate()
            if status := server.process.wait(PATIENCE):
                self.ledger.record_wrong("stop", f"the server exited with {status}")
        for line in _ALARMING.findall((folder / "output").read_text()):
            self.ledger.record_wrong("log", line)
        command = [*TERCET, "trace", folder / "events.jsonl"]
        self.trace = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ).stdout
        if "ok: no violation" not in self.trace:
            self.ledger.record_wrong("trace", "the event log is not clean")
        if self.ledger.wrong:
            with (folder / "events.jsonl").open() as log:
                self.history = _history(log, self.ledger.wrong[0].split()[1])

    async def _rounds(self, deployment):
        start = time.monotonic()
        async with open_clients(deployment.server.ports) as clients:
            while (left := start + self._seconds - time.monotonic()) > 0:
                end = time.monotonic() + min(left, self._round_secs)
                async with clients.pools(), asyncio.TaskGroup() as group:
                    injector = group.create_task(self._inject_faults(deployment, end))
                    await self._call(clients, deployment, group, injector)
                self.samples.append(now := await asyncio.to_thread(gauges.sample, deployment))
                shown = ", ".join(f"{name} {now[name]:.0f}" for name in gauges.SLACK)
                done = self.ledger.outcomes.total()
                print(
                    f"{time.monotonic() - start:5.0f} s, {done} actions: {shown}", file=sys.stderr
                )

    async def _call(self, clients, deployment, group, injector):
        """Start actions at random times, for as long as faults are being injected."""
        slots, due = asyncio.Semaphore(_MOST_AT_ONCE), time.monotonic()
        while not injector.done():
            await slots.acquire()
            number, kind = next(self._actions)
            action = Action(f"{kind}-{number}", self._random.getrandbits(64), clients, deployment)
            task = group.create_task(action.run(kind, self.ledger))
            task.add_done_callback(lambda _: slots.release())
            due = max(due, time.monotonic() - 1) + self._random.expovariate(self._rate)
            await asyncio.sleep(due - time.monotonic())

    async def _inject_faults(self, deployment, end):
        """The first round lasts until it has had one fault of each kind."""
        while True:
            pause = self._fault_random.uniform(0, 2 * self._fault_secs)
            if time.monotonic() + pause > end and len(self.ledger.faults) >= len(set(FAULTS)):
                return await asyncio.sleep(end - time.monotonic())
            await asyncio.sleep(pause)
            await asyncio.to_thread(getattr(deployment, next(self._faults)), self._fault_random)


def _history(log, action):
    """The last events of an action's requests."""
    numbers, lines = set(), deque(maxlen=60)
    for line in log:
        event = json.loads(line)
        if f"{event.get('id')}-".startswith(f"{action}-"):
            numbers.add(event["request"])
        if numbers & {event.get("request"), event.get("parent")}:
            lines.append(line)
    return "".join(lines)
