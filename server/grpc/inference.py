"""Serves `ModelInfer` and `ModelStreamInfer`, by admitting their requests to the engine."""

import logging
from time import perf_counter

from google.protobuf.message import DecodeError

from tercet.scheduler.call import Call
from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.model import Model
from tercet.scheduler.tensors import LARGE
from tercet.scheduler.validation import Prepared, is_slow_to_prepare, prepare
from tercet.server.extensions.headers import HeaderRules
from tercet.server.extensions.shared_memory import Regions
from tercet.server.grpc import responses
from tercet.server.grpc.requests import Decoded, decode, decode_if_short, parse_version
from tercet.server.grpc.stream_infer import InferStream
from tercet.server.grpc.transport.framing import too_large
from tercet.server.grpc.transport.limits import UNCOUNTED
from tercet.server.grpc.transport.rpc import UNPARSABLE, Rpc
from tercet.server.grpc.transport.status import RpcError, Status
from tercet.server.net.offload import SHORT, offload

log = logging.getLogger("tercet")

_TYPED_BYTE_SECONDS = 0.1e-6


class Inference:
    def __init__(self, engine: Engine, regions: Regions, rules: HeaderRules) -> None:
        self._engine = engine
        self._regions = regions
        self._rules = rules

    async def infer(self, rpc: Rpc) -> None:
        decoded = await rpc.receive_one(decode_if_short, decode)
        model, response = await self._answer(rpc, decoded)
        if (size := response.size + 2 * len(decoded.id)) <= UNCOUNTED and decoded.options is None:
            await rpc.send(*responses.encode(model.spec, decoded.id, response), is_counted=True)
            return
        with rpc.stream.quota.resources.memory.responses.claim(model, size):
            if decoded.options is not None:
                response = await decoded.options.deliver(model, response)
            parts = responses.encode(model.spec, decoded.id, response)
            del decoded  # A long id now waits for the reader only as bytes.
            await rpc.send(*parts, is_counted=True, model=model)

    async def infer_stream(self, rpc: Rpc) -> None:
        rpc.begin()
        rpc.stream.flush()
        await InferStream(self, rpc).run()
        if not rpc.stream.exhausted:
            why = rpc.stream.refusal.message if rpc.stream.refusal else "Server is stopping"
            message = f"{why}: requests that have no answer were not started"
            raise RpcError(Status.UNAVAILABLE, message)

    def find(self, decoded: Decoded) -> Model:
        return self._engine.model(decoded.model_name, parse_version(decoded.model_version))

    async def admit(
        self, rpc: Rpc, model: Model, decoded: Decoded, *, ordered: bool = False
    ) -> Call:
        """Start a request in the engine. This is a checkpoint only if the request is large."""
        stream = rpc.stream
        stream.quota.resources.memory.responses.check(model)
        request = decoded.take_request() if decoded.growth is None else await _unpack(rpc, decoded)
        if decoded.options is not None:
            with stream.quota.resources.memory.requests.claim() as claim:
                await decoded.options.fetch(request, self._regions, claim)
                fetched = claim.size
            stream.charge(fetched)
        if self._rules.annotates:
            self._rules.annotate(request, rpc.head.metadata.items())
        prepared: Request | Prepared = request
        if (decoded.size >= LARGE or decoded.options) and is_slow_to_prepare(request):
            prepared = await offload(request.size, prepare, model.spec, request)
        if stream.closed or stream.quota.has_left:  # It was reset as this task was waking.
            raise RpcError(Status.CANCELLED, "the client has left")
        log.debug("request %r for model %r", decoded.id, model.spec.name)
        start = perf_counter()
        try:
            call = self._engine.infer(
                model, prepared, rpc.deadline, ordered=ordered, in_callers_task=not ordered
            )
        finally:
            stream.quota.time.spend(perf_counter() - start)
        rpc.own(call)
        stream.release_message()  # The model's budget counts it now.
        return call

    async def _answer(self, rpc: Rpc, decoded: Decoded) -> tuple[Model, Response]:
        """Return only the response, so that the request is freed while a slow client reads it."""
        model = self.find(decoded)
        if model.spec.decoupled and not model.spec.open_ended:
            raise InferenceError(
                "ModelInfer RPC doesn't support models with decoupled transaction policy: "
                f"use ModelStreamInfer for model '{model.spec.name}'",
                Code.UNSUPPORTED,
            )
        call = await self.admit(rpc, model, decoded)
        response = await call.result()
        rpc.disown(call)
        return call.model, response


async def _unpack(rpc: Rpc, decoded: Decoded) -> Request:
    """Pack typed contents within the limits. One byte on the wire may become eight."""
    growth, limit = decoded.growth or 0, rpc.stream.limits.max_message
    if growth > limit:
        raise too_large(f"{growth} vs. {limit} once its typed contents are unpacked", limit)
    rpc.stream.charge(growth)
    rpc.stream.quota.time.spend(min(decoded.effort, SHORT) * _TYPED_BYTE_SECONDS)
    try:
        return await offload(decoded.effort, decoded.take_request)
    except DecodeError as error:
        raise RpcError(Status.INTERNAL, f"{UNPARSABLE}: {error}") from None
