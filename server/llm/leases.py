"""A context server's hold on the KV blocks of a prompt, until a generation server has them.

The blocks belong to a `Call`, and a lease is the task that keeps that call open. It ends when the
blocks have been sent, when it is cancelled, or when nobody has come for them in time. Once a
transfer has begun, only the end of that transfer ends it.
"""

import math
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.statistics import Cause
from tercet.scheduler.window import WINDOW


class Lease:
    def __init__(self, call: Call, timeout: float) -> None:
        self.call = call
        self.nonce = secrets.token_hex(16)  # A caller chooses the id, and may choose it again.
        self._timeout = timeout
        self._is_claimed = False
        self._scope = trio.CancelScope()

    @property
    def is_on_offer(self) -> bool:
        scope = self._scope  # It has a deadline only between `offer` and `transfer`.
        is_running = not scope.cancel_called and scope.deadline < math.inf
        return is_running and self.call.cause is None

    def offer(self) -> None:
        """Start the timeout, now that the prompt has been computed."""
        self._scope.deadline = trio.current_time() + self._timeout

    def cancel(self) -> None:
        if not self._is_claimed:
            self.call.cancel(Cause.CLIENT_LEFT)
            self._scope.cancel()

    @contextmanager
    def transfer(self) -> Iterator[Call]:
        """Read the blocks from the call, within this block. The lease must be on offer."""
        assert self.is_on_offer
        self._is_claimed = True
        self._scope.deadline = math.inf
        try:
            with self.call:
                self.call.grant(WINDOW, 0)
                yield self.call
        finally:
            self._scope.cancel()

    async def keep(self) -> None:
        with self.call:
            with self._scope:
                await trio.sleep_forever()
            self.call.cancel(Cause.DEADLINE, ": its KV lease has run out")


class Leases:
    def __init__(self, nursery: trio.Nursery, timeout: float) -> None:
        self._nursery = nursery
        self._timeout = timeout
        self._leases: dict[int, Lease] = {}

    def __len__(self) -> int:
        return len(self._leases)

    def get(self, number: int) -> Lease | None:
        return self._leases.get(number)

    @contextmanager
    def prefill(self, number: int, call: Call) -> Iterator[Lease]:
        """Own a context request. The block should `offer` the lease, or else it ends there.

        The lease is known from the start, so a cancel that overtakes the reply still finds it.
        """
        assert number not in self._leases
        lease = self._leases[number] = Lease(call, self._timeout)
        self._nursery.start_soon(self._keep, number, lease, name=f"KV lease {number}")
        try:
            yield lease
        finally:
            if not lease.is_on_offer:
                lease.cancel()

    async def _keep(self, number: int, lease: Lease) -> None:
        try:
            await lease.keep()
        finally:
            del self._leases[number]
