"""A simulated instance that takes the time that is drawn, and stops as its model would."""

import math

import trio

from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.statistics import Cause
from tercet.server.lab.simulate.instance import SimulatedInstance, Work
from tercet.server.lab.simulate.scenario import Model
from tercet.server.lab.simulate.workload import Demand, Workload, blobs


class TimedInstance(SimulatedInstance):
    def __init__(self, spec: ModelSpec, model: Model, workload: Workload, engine: Engine) -> None:
        super().__init__(spec)
        self._engine = engine
        self._model = model
        self._workload = workload

    async def execute(self, batch: list[Work]) -> None:
        for work in batch:
            if not work.started:
                self.release(work)
        works = [work for work in batch if work.started]
        try:
            for callee in self._model.calls if works else ():
                await self._call_model(callee, works)
        except InferenceError as error:
            for work in works:
                self.respond(work, Response.failure(error.message, error.code))
            return
        if self.spec.decoupled:
            async with trio.open_nursery() as nursery:
                for work in works:
                    nursery.start_soon(self._stream, work)
        elif works:
            await self._call(works)

    async def _call_model(self, callee: str, works: list[Work]) -> None:
        """Make one call for the whole batch, and read all of its answer."""
        inputs = blobs(self._engine.model(callee).spec.inputs, works[0].request.size)
        request = Request(inputs, (), works[0].request.id)
        child = self.invoke(self._engine, works, callee, request, blocks=False)
        try:
            async for response in child:
                response.raise_error()
        finally:
            if child.cause is None:  # The instance has died.
                child.cancel(Cause.CLIENT_LEFT)

    async def _call(self, works: list[Work]) -> None:
        now = trio.current_time()
        demands = [self._workload.service(self._model, w.request.id).next(now) for w in works]
        if await self._compute(works, demands):
            for work, demand in zip(works, demands, strict=True):
                self.respond(work, self._response(work, demand, final=True))

    async def _stream(self, work: Work) -> None:
        service = self._workload.service(self._model, work.request.id)
        for _ in range(self._model.responses or 0):
            demand = service.next(trio.current_time())
            if not await self._compute([work], [demand]):
                return
            self.respond(work, self._response(work, demand, final=False))
            if demand.fails:
                return
            await self.until(lambda: not work.must_wait)
        self.respond(work, Response())

    async def _compute(self, works: list[Work], demands: list[Demand]) -> bool:
        """Return whether the batch finished. It stops early only if every member can."""
        began = trio.current_time()
        seconds = max(demand.seconds for demand in demands)
        seconds += (len(works) - 1) * self._model.per_item_ms / 1000

        def can_stop() -> bool:
            heeded = ("cancel", "interrupt") if self.interrupted else ("cancel",)
            return all(w.cancelled for w in works) and all(d.heeds in heeded for d in demands)

        with trio.move_on_at(began + seconds):
            await self.until(can_stop)
            if period := self._model.check_every_ms / 1000:
                checks = math.ceil((trio.current_time() - began) / max(period, 1e-9))
                with trio.move_on_at(began + checks * period):
                    await self.until(lambda: self.interrupted)
            return False
        return True

    def _response(self, work: Work, demand: Demand, *, final: bool) -> Response:
        if demand.fails:
            return Response.failure(f"a simulated error in model '{self.spec.name}'")
        return Response(blobs(work.request.outputs, self._model.output_bytes), final)
