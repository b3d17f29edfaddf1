"""The requests of one `ModelStreamInfer`, which run concurrently.

As in Triton, ordinary models answer in the order of their requests, and decoupled models whenever
they have something to say. A response is in the memory account from when its model gives it, even
while it waits behind others.
"""

from collections import deque
from typing import TYPE_CHECKING

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Response
from tercet.scheduler.model import Model
from tercet.server.grpc import responses
from tercet.server.grpc.requests import Decoded, decode, decode_if_short
from tercet.server.grpc.transport.limits import (
    MAX_STREAM_REQUEST_BYTES,
    MAX_STREAM_REQUESTS,
    UNCOUNTED,
)
from tercet.server.grpc.transport.rpc import Rpc
from tercet.server.grpc.transport.status import RpcError, Status, status_of
from tercet.server.net.memory import ResponseClaim

if TYPE_CHECKING:
    from tercet.server.grpc.inference import Inference

_UNCOUNTED_REQUESTS = 8  # While a stream has more, even its small responses are counted.
_REFUSAL_SECONDS = 50e-6


class _Pending:
    """A request that has not had its last response."""

    claim: ResponseClaim | None = None

    def __init__(self, decoded: Decoded, outcome: Call | Response) -> None:
        self.decoded = decoded
        self.outcome = outcome  # The response is the error of a request that was not admitted.


class InferStream:
    def __init__(self, inference: "Inference", rpc: Rpc) -> None:
        self._inference = inference
        self._rpc = rpc
        self._budget = rpc.stream.quota.resources.memory.responses
        self._errors_end_it = rpc.head.metadata.get(b"triton_grpc_error") == b"true"
        self._sending = trio.StrictFIFOLock()
        self._unanswered: set[_Pending] = set()
        self._unanswered_bytes = 0
        self._in_order: deque[_Pending] = deque()
        self._has_relay = False
        self._has_ended = False
        self._has_next = trio.lowlevel.ParkingLot()
        self._has_capacity = trio.lowlevel.ParkingLot()
        self._watchdog: trio.CancelScope | None = None

    async def run(self) -> None:
        resources = self._rpc.stream.quota.resources
        resources.streams += 1
        try:
            async with trio.open_nursery() as self._nursery:
                while await self._start_next():
                    while (
                        len(self._unanswered) >= MAX_STREAM_REQUESTS
                        or self._unanswered_bytes >= MAX_STREAM_REQUEST_BYTES
                    ):
                        await self._has_capacity.park()
                self._has_ended = True
                self._has_next.unpark_all()
        finally:
            resources.streams -= 1
            for pending in self._unanswered:
                self._release(pending)

    def _has_unread(self) -> bool:
        return any(p.claim is not None and p.claim.size > UNCOUNTED for p in self._unanswered)

    async def _start_next(self) -> bool:
        if (decoded := await self._rpc.receive(decode_if_short, decode)) is None:
            return False
        while self._budget.held > self._budget.limit and self._has_unread():
            await self._budget.has_shrunk.park()
        decoupled = False
        try:
            model = self._inference.find(decoded)
            decoupled = model.spec.decoupled
            call = await self._inference.admit(self._rpc, model, decoded, ordered=True)
            pending = _Pending(decoded, call)
            call.responses.on_response = lambda response: self._count(pending, model, response)
        except InferenceError as error:
            decoded.drop_request()
            self._rpc.stream.quota.time.spend(_REFUSAL_SECONDS)
            pending = _Pending(decoded, failure := Response.failure(error.message, error.code))
            self._count(pending, None, failure)
        self._rpc.stream.release_message()
        self._unanswered.add(pending)
        self._unanswered_bytes += decoded.size
        if decoupled:
            self._nursery.start_soon(self._relay, pending)
        else:
            self._in_order.append(pending)
            self._has_next.unpark_all()
            if not self._has_relay:  # A stream that is never used costs one task.
                self._has_relay = True
                self._nursery.start_soon(self._relay_in_order)
        return True

    def _count(self, pending: _Pending, model: Model | None, response: Response) -> None:
        size = response.size
        if response.final:  # The call keeps its request, which its model no longer counts.
            size += pending.decoded.size + (pending.decoded.growth or 0)
        if pending.claim is not None:
            pending.claim.resize(pending.claim.size + size)
        elif size > UNCOUNTED or len(self._unanswered) > _UNCOUNTED_REQUESTS:
            pending.claim = self._budget.claim(model, size + UNCOUNTED)
        if pending.claim is not None and self._watchdog is None and self._in_order:
            self._watchdog = trio.CancelScope()
            self._nursery.start_soon(self._watch_order, self._watchdog)

    def _release(self, pending: _Pending) -> None:
        if isinstance(pending.outcome, Call):
            pending.outcome.responses.on_response = None
        if pending.claim is not None:
            pending.claim.release()

    async def _relay_in_order(self) -> None:
        while self._in_order or not self._has_ended:
            if self._in_order:
                await self._relay(self._in_order.popleft())
            else:
                await self._has_next.park()
        if self._watchdog is not None:
            self._watchdog.cancel()

    async def _watch_order(self, scope: trio.CancelScope) -> None:
        """End the stream if queued responses have paused the model whose answer they wait for."""
        timeout, budget, stuck_at = self._rpc.stream.limits.send_timeout, self._budget, None
        with scope:
            while self._in_order:
                is_stuck = (
                    budget.held > budget.limit
                    and not self._sending.locked()
                    and any(pending.claim for pending in self._in_order)
                )
                if is_stuck and stuck_at is self._in_order[0].decoded:
                    raise RpcError(
                        Status.UNAVAILABLE,
                        f"over {budget.limit} bytes of responses are waiting, and this stream's "
                        f"have waited {timeout:g} seconds for the answer to an earlier request",
                    )
                stuck_at = self._in_order[0].decoded if is_stuck else None
                await trio.sleep(timeout)
        self._watchdog = None

    async def _relay(self, pending: _Pending) -> None:
        if isinstance(outcome := pending.outcome, Response):
            await self._send(None, pending.decoded, outcome)
        else:
            while not await self._relay_one(outcome, pending):
                pass
            self._rpc.disown(outcome)
        self._release(pending)
        self._unanswered.remove(pending)
        self._unanswered_bytes -= pending.decoded.size
        self._has_capacity.unpark_all()

    async def _relay_one(self, call: Call, pending: _Pending) -> bool:
        """Send one response, which lets the model make another. Return whether it was the last."""
        response = given = await anext(call)
        decoded, spec = pending.decoded, call.model.spec
        if decoded.options is not None:
            try:
                response = await decoded.options.deliver(call.model, response)
            except InferenceError as error:
                call.fail(error.message, error.code)
                response = Response.failure(error.message, error.code)
        if response.error is not None and self._errors_end_it:
            call.fail(response.error, response.code)
            raise RpcError(status_of(response.code), response.error)
        if not (response.empty and spec.decoupled) or decoded.wants_empty_final:
            await self._send(call.model, decoded, response)
        if pending.claim is not None and not response.final:
            pending.claim.resize(max(0, pending.claim.size - given.size))
        return response.final

    async def _send(self, model: Model | None, decoded: Decoded, response: Response) -> None:
        try:
            self._sending.acquire_nowait()
        except trio.WouldBlock:
            await self._sending.acquire()
        parts = responses.encode_for_stream(model.spec if model else None, decoded.id, response)
        await self._rpc.send(*parts, is_counted=True, model=model)
        self._rpc.stream.flush(at_once=response.final and len(self._unanswered) == 1)
        # This is not in a `finally`, since nothing may follow a message that was cut short.
        self._sending.release()
