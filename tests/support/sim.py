"""The real scheduler under the mock clock, with instances that are tasks instead of processes.

A model's response is its input x, with its name appended and, in a stream, the response's number.
A request's parameters, named `MODEL.key`, say how it behaves there:
seconds, count and size (a stream's), fail, omit, and deaf (1 ignores cancels, 2 interrupts too).
"""

from contextlib import asynccontextmanager
from typing import NamedTuple

import trio

from tercet.scheduler.engine import open_engine
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.runtime import Limits
from tercet.scheduler.spec import ModelSpec, StepSpec, TensorSpec
from tercet.scheduler.tensors import Tensor
from tercet.server.tools.simulate.instance import SimulatedInstance


class Event(NamedTuple):
    time: float
    kind: str
    model: str
    request: str


def text_tensor(name, text, rows=None):
    data = text.encode() * (rows or 1)
    return Tensor(name, "UINT8", (len(data),) if rows is None else (rows, len(text)), data)


def text_of(response):
    return response.outputs[0].data.decode().replace(" ", "")


def _tensors(*names, batched=False):
    shape = (-1, -1) if batched else (-1,)
    return {name: TensorSpec(name, "UINT8", shape, optional=name == "z") for name in names}


class SimInstance(SimulatedInstance):
    """Notes all that it is told and does, and runs a batch's members one after another."""

    def __init__(self, world, spec, seconds, blocking):
        super().__init__(spec)
        self._world, self._seconds, self._blocking = world, seconds, blocking

    def submit(self, batch):
        for job in batch:
            self._note("submit", job)
        super().submit(batch)

    def cancel(self, ticket):
        self._note("told", self.works[ticket])
        super().cancel(ticket)

    def interrupt(self):
        for work in self.works.values():
            self._note("interrupt", work)
        super().interrupt()

    def terminate(self):
        for work in self.works.values():
            if work.started:
                self._note("killed", work)
        super().terminate()

    async def execute(self, batch):
        if started := [work for work in batch if work.started]:
            self._world.batches.append((self.spec.name, [work.request.id for work in started]))
        for work in started:
            self._note("start", work)
        for work in batch:
            if work.started:
                await self._answer(work)
                self._note("end", work)
            self.release(work)

    async def _answer(self, work):
        name = self.spec.name

        def option(key, default=0):
            return work.request.parameters.get(f"{name}.{key}", default)

        def must_stop():
            return work.cancelled and option("deaf") < 1 + self.interrupted

        text = "&".join(tensor.data.decode().replace(" ", "") for tensor in work.request.inputs)
        text += f">{name}"
        for number in range(option("count", 3) if self.spec.decoupled else 1):
            with trio.move_on_after(option("seconds", self._seconds)):
                await self.until(must_stop)
            if option("fail") or must_stop():
                self.respond(work, Response.failure(f"{name} failed"))
                return
            if not self.spec.decoupled:
                rows = 1 if self.spec.max_batch_size else None
                outputs = [] if option("omit") else [text_tensor("y", text, rows)]
                self.respond(work, Response(outputs))
                return
            if self._blocking and work.must_wait:
                self.seat.jammed(work.ticket)
            await self.until(lambda: not work.must_wait)
            self._note("sent", work)
            padded = f"{text}{number}".ljust(option("size"))
            self.respond(work, Response([text_tensor("y", padded)], False))
        self.respond(work, Response())

    def _note(self, kind, work):
        self._world.note(kind, self.spec.name, work.request.id)


class World:
    def __init__(self, engine, nursery):
        self.engine = engine
        self.log = []
        self.batches = []
        self.instances = {}
        self._nursery = nursery

    def note(self, kind, model, request):
        self.log.append(Event(trio.current_time(), kind, model, request))

    def seen(self, kind, model=None):
        return [e.request for e in self.log if e.kind == kind and model in (None, e.model)]

    def times(self, kind):
        return [round(event.time, 6) for event in self.log if event.kind == kind]

    def add_model(self, name, seconds=1, *, blocking=False, **fields):
        batched = fields.get("max_batch_size", 0) > 0
        inputs, outputs = _tensors("x", "z", batched=batched), _tensors("y", batched=batched)
        spec = ModelSpec(name, 1, inputs, outputs, **fields)
        model = self.engine.add_model(spec)

        async def keep(index):
            while True:
                self.instances[name, index] = SimInstance(self, spec, seconds, blocking)
                await self.instances[name, index].run(model)

        for index in range(spec.instances):
            self._nursery.start_soon(keep, index)
        return model

    def add_ensemble(self, name, *steps, outputs=("y",), limit=0):
        """A step is `(model, source, target)`, where the source may be a pair."""
        specs = []
        for model, source, target in steps:
            sources = (source,) if isinstance(source, str) else source
            specs.append(
                StepSpec(model, None, dict(zip("xz", sources, strict=False)), {"y": target})
            )
        return self.engine.add_ensemble(
            ModelSpec(
                name, 1, _tensors("x"), _tensors(*outputs), steps=tuple(specs), max_inflight=limit
            )
        )

    def call(self, model, request_id, parameters=None, *, text=None, rows=None, outputs=()):
        model = self.engine.model(model)
        rows = rows or (1 if model.spec.max_batch_size else None)
        x = text_tensor("x", text or request_id, rows)
        return self.engine.infer(model, Request([x], outputs, request_id, parameters or {}))

    async def assert_clean(self):
        """Once all work has had time to stop, nothing is held."""
        await trio.sleep(10_000)
        for model in self.engine.statistics().models:
            assert (model.name, model.live, model.tokens_held) == (model.name, 0, 0)
            assert self.engine.model(model.name).budget.held == 0


@asynccontextmanager
async def open_world(limits=None, **options):
    async with (
        open_engine(Limits(**limits or {}), **options) as engine,
        trio.open_nursery() as nursery,
    ):
        yield World(engine, nursery)
        nursery.cancel_scope.cancel()
