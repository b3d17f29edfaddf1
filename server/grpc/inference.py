"""`ModelInfer` and `ModelStreamInfer`."""

import logging
import math

import msgspec
import trio

from tercet.scheduler.call import Call
from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.model import Model
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.tensors import LARGE, Data
from tercet.scheduler.validation import Prepared, is_slow_to_prepare, prepare
from tercet.server.extensions.headers import HeaderRules
from tercet.server.extensions.shared_memory import Regions
from tercet.server.grpc import responses
from tercet.server.grpc.limits import MAX_STREAM_REQUEST_BYTES, MAX_STREAM_REQUESTS
from tercet.server.grpc.requests import Decoded, parse_version
from tercet.server.grpc.rpc import Rpc
from tercet.server.grpc.status import RpcError, Status, status_of
from tercet.server.offload import offload

log = logging.getLogger("tercet")


class Inference:
    def __init__(self, engine: Engine, regions: Regions, rules: HeaderRules) -> None:
        self._engine = engine
        self._regions = regions
        self._rules = rules

    async def infer(self, rpc: Rpc) -> None:
        # In two steps, so that only the encoded response is held while it waits for its reader.
        await rpc.send(*await self._answer(rpc))

    async def infer_stream(self, rpc: Rpc) -> None:
        rpc.begin()
        rpc.stream.flush()
        await _Exchange(self, rpc).run()
        if not rpc.stream.exhausted:
            message = "Server is stopping: requests that have no answer were not started"
            raise RpcError(Status.UNAVAILABLE, message)

    def find(self, decoded: Decoded) -> Model:
        return self._engine.model(decoded.model_name, parse_version(decoded.model_version))

    async def admit(
        self, rpc: Rpc, model: Model, decoded: Decoded, *, ordered: bool = False
    ) -> Call:
        """A checkpoint only for a large request."""
        request = decoded.request()
        if decoded.options is not None:
            await decoded.options.fetch(request, self._regions)
        if self._rules.annotates:
            self._rules.annotate(request, rpc.head.metadata.items())
        prepared: Request | Prepared = request
        if (decoded.size >= LARGE or decoded.options) and is_slow_to_prepare(request):
            prepared = await offload(True, prepare, model.spec, request)
        if rpc.stream.closed:  # It was reset as this task was waking.
            raise RpcError(Status.CANCELLED, "the client has left")
        log.debug("request %r for model %r", decoded.id, model.spec.name)
        call = self._engine.infer(model, prepared, rpc.deadline, ordered=ordered)
        rpc.calls[call] = None
        return call

    async def _answer(self, rpc: Rpc) -> list[Data]:
        decoded = await rpc.receive_one(Decoded)
        model = self.find(decoded)
        if model.spec.decoupled and not model.spec.open_ended:
            raise InferenceError(
                "ModelInfer RPC doesn't support models with decoupled transaction policy: "
                f"use ModelStreamInfer for model '{model.spec.name}'",
                Code.UNSUPPORTED,
            )
        call = await self.admit(rpc, model, decoded)
        response = await (call.sole_result() if model.spec.decoupled else call.result())
        rpc.calls.clear()
        if decoded.options is not None:
            response = await decoded.options.deliver(call.model, response)
        return responses.encode(call.model.spec, decoded.id, response)


class _Pending(msgspec.Struct):
    decoded: Decoded
    outcome: Call | Response  # The response is the error of a request that was not admitted.


class _Exchange:
    """The requests of one stream, which run concurrently.

    As in Triton, ordinary models answer in the order of their requests, and decoupled models
    whenever they have something to say.
    """

    def __init__(self, inference: Inference, rpc: Rpc) -> None:
        self._inference = inference
        self._rpc = rpc
        self._errors_end_it = rpc.head.metadata.get(b"triton_grpc_error") == b"true"
        self._sending = trio.StrictFIFOLock()
        # `_unanswered` is its bound.
        self._in_order, self._next_in_order = trio.open_memory_channel[_Pending](math.inf)
        self._unanswered = 0
        self._unanswered_bytes = 0
        self._has_room = trio.lowlevel.ParkingLot()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._relay_in_order)
            while await self._start_next(nursery):
                while (
                    self._unanswered >= MAX_STREAM_REQUESTS
                    or self._unanswered_bytes >= MAX_STREAM_REQUEST_BYTES
                ):
                    await self._has_room.park()
            self._in_order.close()

    async def _start_next(self, nursery: trio.Nursery) -> bool:
        if (decoded := await self._rpc.receive(Decoded)) is None:
            return False
        self._unanswered += 1
        self._unanswered_bytes += decoded.size
        decoupled = False
        try:
            model = self._inference.find(decoded)
            decoupled = model.spec.decoupled
            call = await self._inference.admit(self._rpc, model, decoded, ordered=True)
            pending = _Pending(decoded, call)
        except InferenceError as error:
            pending = _Pending(decoded, Response.failure(error.message, error.code))
        if decoupled:
            nursery.start_soon(self._relay, pending)
        else:
            self._in_order.send_nowait(pending)
        return True

    async def _relay_in_order(self) -> None:
        async for pending in self._next_in_order:
            await self._relay(pending)
            del pending  # An idle stream holds no request.

    async def _relay(self, pending: _Pending) -> None:
        decoded, outcome = pending.decoded, pending.outcome
        if isinstance(outcome, Response):
            await self._send(None, decoded, outcome)
        else:
            while not await self._relay_one(outcome, decoded):
                pass
            self._rpc.calls.pop(outcome, None)
        self._unanswered -= 1
        self._unanswered_bytes -= decoded.size
        self._has_room.unpark_all()

    async def _relay_one(self, call: Call, decoded: Decoded) -> bool:
        """Whether that was the last. To read a response lets the model make another."""
        response, spec = await anext(call), call.model.spec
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
            await self._send(spec, decoded, response)
        return response.final

    async def _send(self, spec: ModelSpec | None, decoded: Decoded, response: Response) -> None:
        try:
            self._sending.acquire_nowait()
        except trio.WouldBlock:
            await self._sending.acquire()
        await self._rpc.send(*responses.encode_for_stream(spec, decoded.id, response))
        self._rpc.stream.flush(at_once=response.final and self._unanswered == 1)
        # Not in a `finally`: nothing may follow a message that was cut short.
        self._sending.release()
