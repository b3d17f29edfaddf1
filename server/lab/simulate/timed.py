"""A simulated instance that takes the time that is drawn, and stops as its model would."""

import math
from collections.abc import Sequence

import trio

from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.statistics import Cause
from tercet.server.lab.simulate.instance import SimulatedInstance, Work
from tercet.server.lab.simulate.replay import ReplayedService, ReplayedWorkload
from tercet.server.lab.simulate.scenario import Model
from tercet.server.lab.simulate.workload import Demand, Service, Workload, blobs


class TimedInstance(SimulatedInstance):
    def __init__(
        self, spec: ModelSpec, model: Model, workload: Workload | ReplayedWorkload, engine: Engine
    ) -> None:
        super().__init__(spec)
        self._engine = engine
        self._model = model
        self._workload = workload

    async def execute(self, batch: list[Work]) -> None:
        for work in batch:
            if not work.started:
                self.release(work)
        works = [work for work in batch if work.started]
        services = [self._workload.service(self._model, work.request.id) for work in works]
        try:
            for callees in services[0].calls if works else ():
                await self._call_models(callees, works)
        except InferenceError as error:
            for work in works:
                self.respond(work, Response.failure(error.message, error.code))
            return
        if self.spec.decoupled:
            async with trio.open_nursery() as nursery:
                for work, service in zip(works, services, strict=True):
                    nursery.start_soon(self._stream, work, service)
        elif works:
            await self._call(works, [service.next(trio.current_time()) for service in services])

    async def _call_models(self, callees: Sequence[str], works: list[Work]) -> None:
        """Call each model for the whole batch, side by side, and read all of their answers."""
        first, children = works[0].request, []
        try:
            for callee in callees:
                inputs = blobs(self._engine.model(callee).spec.inputs, first.size)
                request = Request(inputs, (), first.id)
                children.append(self.invoke(self._engine, works, callee, request, blocks=False))
            for child in children:
                async for response in child:
                    response.raise_error()
        finally:
            for child in children:
                if child.cause is None:  # The instance has died, or another call has failed.
                    child.cancel(Cause.CLIENT_LEFT)

    async def _call(self, works: list[Work], demands: list[Demand]) -> None:
        if await self._compute(works, demands):
            for work, demand in zip(works, demands, strict=True):
                self.respond(work, self._response(work, demand, final=True))

    async def _stream(self, work: Work, service: Service | ReplayedService) -> None:
        for _ in range(service.responses):
            demand = service.next(trio.current_time())
            if not await self._compute([work], [demand]):
                return
            self.respond(work, self._response(work, demand, final=False))
            if demand.fails:
                return
            await self.until(lambda: not work.must_wait)
        if (last := service.end(trio.current_time())) is None or await self._compute(
            [work], [last]
        ):
            fails = last is not None and last.fails
            self.respond(work, self._failure() if fails else Response())

    async def _compute(self, works: list[Work], demands: list[Demand]) -> bool:
        """Return whether the batch finished. It stops early only if every member can."""
        began = trio.current_time()
        seconds = self._workload.batch_seconds(self._model, demands)

        def can_stop() -> bool:
            heeded = ("cancel", "interrupt") if self.interrupted else ("cancel",)
            return all(w.cancelled for w in works) and all(d.heeds in heeded for d in demands)

        with trio.move_on_at(began + seconds):
            await self.until(can_stop)
            if period := self._model.check_every_ms / 1000:
                checks = math.ceil((trio.current_time() - began) / max(period, 1e-9))
                with trio.move_on_at(began + checks * period):
                    await self.until(lambda: self.interrupted)
            if lag := demands[0].lag:
                await trio.sleep(lag)
            return False
        return True

    def _response(self, work: Work, demand: Demand, *, final: bool) -> Response:
        if demand.fails:
            return self._failure()
        return Response(blobs(work.request.outputs, demand.size), final)

    def _failure(self) -> Response:
        return Response.failure(f"a simulated error in model '{self.spec.name}'")
