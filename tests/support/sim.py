"""The real scheduler under the mock clock, with instances that are tasks instead of processes.

A model's response is its input x, with its name appended and, in a stream, the response's number.
A request's parameters, named `MODEL.key`, say how it behaves there:
seconds, count and size (a stream's), fail, omit, and deaf (1 ignores cancels, 2 interrupts too).
"""

import math
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import trio

from tercet.scheduler.engine import open_engine
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.runtime import Limits
from tercet.scheduler.spec import ModelSpec, StepSpec, TensorSpec
from tercet.scheduler.tensors import Tensor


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


@dataclass
class _Job:
    ticket: int
    request: Request
    room: int
    room_bytes: int
    started: bool = False
    cancelled: bool = False
    changed: trio.Event = field(default_factory=trio.Event)

    def wake(self):
        self.changed.set()
        self.changed = trio.Event()


class SimInstance:
    def __init__(self, world, spec, seconds, blocking):
        self.concurrency = spec.concurrency
        self._world, self._spec, self._seconds, self._blocking = world, spec, seconds, blocking
        self._jobs = {}
        self._submitted, self._batches = trio.open_memory_channel(math.inf)
        self._life = trio.CancelScope()
        self._interrupted = False

    def submit(self, batch):
        for job in batch:
            self._note("submit", job)
            self._jobs[job.ticket] = _Job(job.ticket, job.request, job.room, job.room_bytes)
        self._submitted.send_nowait([self._jobs[job.ticket] for job in batch])

    def cancel(self, ticket):
        job = self._jobs[ticket]
        self._note("told", job)
        job.cancelled = True
        job.wake()

    def credit(self, ticket, count, size):
        job = self._jobs[ticket]
        job.room += count
        job.room_bytes += size
        job.wake()

    def interrupt(self):
        self._interrupted = True
        for job in self._jobs.values():
            self._note("interrupt", job)
            job.wake()

    def terminate(self):
        for job in self._jobs.values():
            if job.started:
                self._note("killed", job)
        self._life.cancel()

    async def run(self, model):
        with model.attach(self) as self._seat, self._life:
            async with trio.open_nursery() as nursery:
                for _ in range(self.concurrency):
                    nursery.start_soon(self._run_batches)

    async def _run_batches(self):
        async for batch in self._batches:
            began = trio.current_time()
            jobs = [job for job in batch if not job.cancelled]
            if jobs:
                self._seat.started([job.ticket for job in jobs])
                self._world.batches.append((self._spec.name, [job.request.id for job in jobs]))
            for job in jobs:
                job.started = True
                self._note("start", job)
            for job in batch:
                if job.started:
                    await self._execute(job)
                    self._note("end", job)
                del self._jobs[job.ticket]
                self._seat.released(job.ticket)
            self._interrupted = False
            self._seat.finished(batch[0].ticket, trio.current_time() - began if jobs else None)

    async def _execute(self, job):
        def option(key, default=0):
            return job.request.parameters.get(f"{self._spec.name}.{key}", default)

        def must_stop():
            return job.cancelled and option("deaf") < 1 + self._interrupted

        text = "&".join(tensor.data.decode().replace(" ", "") for tensor in job.request.inputs)
        text += f">{self._spec.name}"
        for number in range(option("count", 3) if self._spec.decoupled else 1):
            with trio.move_on_after(option("seconds", self._seconds)):
                while not must_stop():
                    await job.changed.wait()
            if option("fail") or must_stop():
                self._seat.responded(job.ticket, Response.failure(f"{self._spec.name} failed"))
                return
            if not self._spec.decoupled:
                rows = 1 if self._spec.max_batch_size else None
                outputs = [] if option("omit") else [text_tensor("y", text, rows)]
                self._seat.responded(job.ticket, Response(outputs))
                return
            while (job.room <= 0 or job.room_bytes <= 0) and not job.cancelled:
                if self._blocking:
                    self._seat.jammed(job.ticket)
                await job.changed.wait()
            response = Response([text_tensor("y", f"{text}{number}".ljust(option("size")))], False)
            job.room -= 1
            job.room_bytes -= response.size
            self._note("sent", job)
            self._seat.responded(job.ticket, response)
        self._seat.responded(job.ticket, Response())

    def _note(self, kind, job):
        self._world.note(kind, self._spec.name, job.request.id)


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
