"""The real scheduler under the mock clock, with instances that are tasks instead of processes.

A model's response is its input x, with its name appended and, in a stream, the response's number.
A request's parameters, named `MODEL.key`, say how it behaves there:
seconds, count and size (a stream's), fail and code, omit, and deaf (1 ignores cancels, 2 interrupts
too). With `calls`, the model first passes x through the model of that name, in a call made for its
whole batch, and `depth` times over if it is reached again. With `forgets` it does not wait for it.
With `cleans`, it calls the model of that name in a clean-up call before it answers, come what may.

A model with sequences puts all the sequence's earlier inputs before x. As real models do, it goes
on with no state if it has none.
"""

from contextlib import asynccontextmanager
from itertools import count
from typing import NamedTuple

import trio

from tercet.scheduler.engine import open_engine
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.runtime import Limits
from tercet.scheduler.spec import ModelSpec, StepSpec, TensorSpec
from tercet.scheduler.statistics import Cause
from tercet.scheduler.tensors import Tensor
from tercet.server.lab.simulate.instance import SimulatedInstance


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


def in_sequence(sequence, flags=""):
    """A request's parameters. The flags are S for start and E for end."""
    return {"sequence_id": sequence, "sequence_start": "S" in flags, "sequence_end": "E" in flags}


# For `Sequencing.states`: the server keeps what the model would.
STATES = {"next": text_tensor("memory", "")}


def _tensors(*names, batched=False):
    shape = (-1, -1) if batched else (-1,)
    return {name: TensorSpec(name, "UINT8", shape, optional=name == "z") for name in names}


class SimInstance(SimulatedInstance):
    """Notes all that it is told and does, and runs a batch's members one after another."""

    def __init__(self, world, spec, seconds, blocking):
        super().__init__(spec)
        self.memory = {}
        self.silent = False
        self._world, self._seconds, self._blocking = world, seconds, blocking
        self._reporting = []
        self._doomed = {}

    def fall_silent(self):
        """As across a partition: it stays attached, and reports nothing more."""
        self.silent = self.instance_state.cut_off = True
        for scope in self._reporting:
            scope.cancel()

    def end_sequence(self, sequence, why):
        self._world.note(why, self.spec.name, sequence)
        self.memory.pop(sequence, None)

    def submit(self, batch):
        for job in batch:
            self._note("submit", job)
        super().submit(batch)

    def cancel(self, job_id):
        self._note("told", self.works[job_id])
        super().cancel(job_id)

    def interrupt(self):
        for work in self.works.values():
            self._note("interrupt", work)
        super().interrupt()

    def terminate(self):
        for work in self.works.values():
            if work.started:
                self._note("killed", work)
        super().terminate()

    async def _run_batches(self):
        with trio.CancelScope() as scope:
            self._reporting.append(scope)
            if not self.silent:
                await super()._run_batches()
        await trio.sleep_forever()

    async def execute(self, batch):
        if started := [work for work in batch if work.started]:
            self._world.batches.append((self.spec.name, [work.request.id for work in started]))
        for work in started:
            self._note("start", work)
        for work in batch:
            again = work.started and await self._answer(work, started)
            if work.started:
                self._note("end", work)
            self.release(work, rescheduled=bool(again))

    async def _answer(self, work, batch):
        """Return whether to reschedule it."""
        name = self.spec.name

        def option(key, default=0):
            return work.request.parameters.get(f"{name}.{key}", default)

        def must_stop():
            return work.cancelled and option("deaf") < 1 + self.interrupted

        inputs = {t.name: t.data.decode().replace(" ", "") for t in work.request.inputs}
        memory = inputs.pop("memory", None)
        text, state = "&".join(inputs.values()), []
        if self.spec.sequencing and self.spec.sequencing.iterative:
            return await self._iterate(work, text, option("count", 3))
        if self.spec.sequencing:
            text = self._remember(work.request.parameters, text, memory)
            state = [] if memory is None else [text_tensor("next", text)]
        if option("calls") and work not in self._doomed:
            try:
                text = await self._call(work, batch, text, option)
            except InferenceError as error:
                # As if the call had been for them all: it is cancelled only when none is left.
                failed = batch if error.code is Code.CANCELLED else [work]
                self._doomed |= dict.fromkeys(failed, Response.failure(error.message, error.code))
        if work in self._doomed:
            self.respond(work, self._doomed.pop(work))
            return False
        text += f">{name}"
        for number in range(option("count", 3) if self.spec.decoupled else 1):
            with trio.move_on_after(option("seconds", self._seconds)):
                await self.until(must_stop)
            if not number:
                await self._clean_up(work)
            if option("fail") or must_stop():
                self.respond(
                    work, Response.failure(f"{name} failed", option("code", Code.INTERNAL))
                )
                return False
            if not self.spec.decoupled:
                rows = 1 if self.spec.max_batch_size else None
                outputs = [] if option("omit") else [text_tensor("y", text, rows)]
                self.respond(work, Response(outputs + state))
                return False
            if self._blocking and work.must_wait:
                self.instance_state.send_blocked(work.job_id)
            await self.until(lambda: not work.must_wait)
            self._note("sent", work)
            padded = f"{text}{number}".ljust(option("size"))
            self.respond(work, Response([text_tensor("y", padded)], False))
        self.respond(work, Response())
        return False

    async def _clean_up(self, work):
        if callee := work.request.parameters.get(f"{self.spec.name}.cleans"):
            rows = 1 if self._world.specs[callee].max_batch_size else None
            name, parameters = f"{work.request.id}/clean", self._world.child_parameters
            request = Request([text_tensor("x", "undo", rows)], (), name, dict(parameters))
            try:
                engine = self._world.engine
                child = self.invoke(engine, [work], callee, request, blocks=False, cleanup=True)
            except InferenceError as error:
                self._world.cleanups.append(error.message)
                return
            with child:
                self._world.cleanups += [r.error async for r in child if r.final]

    def _remember(self, parameters, text, memory):
        sequence = parameters["sequence_id"]
        if memory is None:
            memory = "" if parameters["sequence_start"] else self.memory.get(sequence, "")
        self.memory[sequence] = text = f"{memory}+{text}".lstrip("+")
        if parameters["sequence_end"]:
            del self.memory[sequence]
        return text

    async def _iterate(self, work, text, count):
        parameters = work.request.parameters
        sequence = parameters["sequence_id"]
        number = 0 if parameters["sequence_start"] else self.memory.pop(sequence)
        await trio.sleep(self._seconds)
        self.respond(work, Response([text_tensor("y", f"{text}{number}")], number + 1 == count))
        if number + 1 < count:
            self.memory[sequence] = number + 1
        return number + 1 < count

    async def _call(self, work, batch, text, option):
        """The callee's last response, or the text itself if there is none to wait for."""
        name, callee, engine = self.spec.name, option("calls"), self._world.engine
        parameters = {k: v for k, v in work.request.parameters.items() if k != "deadline_ms"}
        parameters[f"{name}.depth"] = option("depth", 1) - 1
        if not parameters[f"{name}.depth"]:
            del parameters[f"{name}.calls"]
        parameters |= self._world.child_parameters
        rows = 1 if self._world.specs[callee].max_batch_size else None
        request = Request([text_tensor("x", text, rows)], (), f"{work.request.id}/", parameters)
        blocks = self._blocking and not option("forgets")
        child = self.invoke(engine, batch, callee, request, blocks=blocks)
        if option("forgets"):
            return text
        try:
            async for response in child:
                if blocks:
                    blocks = self.instance_state.block_on(None)
                response.raise_error()
                text = text_of(response) if response.outputs else text
        finally:
            if child.cause is None and not self.silent:
                child.cancel(Cause.CLIENT_LEFT)
        return text

    def _note(self, kind, work):
        self._world.note(kind, self.spec.name, work.request.id)


class World:
    def __init__(self, engine, nursery):
        self.engine = engine
        self.log = []
        self.batches = []
        self.instances = {}  # By model and index, the newest of each.
        self.serving = []  # All that are attached.
        self.models = []  # All that there have been.
        self.closed_with_work = []
        self.cleanups = []  # The error of each clean-up call, or None.
        self.specs = {}
        self.child_parameters = {}  # What every model adds to the calls that it makes.
        self._recipes = {}
        self._worker_numbers = count(100)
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
        self.specs[name], self._recipes[name] = spec, (seconds, blocking)
        self.reload(name)
        return self.engine.model(name)

    def reload(self, name):
        """Replace a model by its like, and then each ensemble that held it."""
        if (spec := self.specs[name]).steps:
            self.models.append(self.engine.add_ensemble(spec))
        else:
            self.models.append(model := self.engine.add_model(spec))
            self._nursery.start_soon(self._keep, model)
        for other in list(self.specs.values()):
            if any(step.model == name for step in other.steps):
                self.reload(other.name)

    def join(self, name):
        """Add an instance that, like a remote worker, is not restarted. Return its index."""
        self._nursery.start_soon(
            self._serve, self.engine.model(name), index := next(self._worker_numbers)
        )
        return index

    def leave(self, instance):
        """Drain it, and then let it go."""

        async def wait(drained):
            await drained.wait()
            instance.terminate()

        self._nursery.start_soon(wait, instance.instance_state.drain())

    def partition(self, instance, seconds):
        async def drop():
            await trio.sleep(seconds)
            instance.terminate()

        instance.fall_silent()
        self._nursery.start_soon(drop)

    async def _keep(self, model):
        async def keep(index):
            while not model.closed.is_set():
                await self._serve(model, index)

        async with trio.open_nursery() as nursery:
            for index in range(model.spec.instances):
                nursery.start_soon(keep, index)
            await model.closed.wait()
            self.closed_with_work += [model.spec.name] * bool(model.live)
            for instance in self.serving:
                if instance.model is model:
                    instance.terminate()

    async def _serve(self, model, index):
        name = model.spec.name
        instance = SimInstance(self, model.spec, *self._recipes[name])
        instance.model = model
        if model.retired_at is None:
            self.instances[name, index] = instance
        self.serving.append(instance)
        try:
            await instance.run(model, index if index < model.spec.instances else None)
        finally:
            self.serving.remove(instance)

    def add_ensemble(self, name, *steps, outputs=("y",), limit=0):
        """A step is `(model, source, target)`, where the source may be a pair."""
        specs = []
        for model, source, target in steps:
            sources = (source,) if isinstance(source, str) else source
            specs.append(
                StepSpec(model, None, dict(zip("xz", sources, strict=False)), {"y": target})
            )
        spec = ModelSpec(
            name, 1, _tensors("x"), _tensors(*outputs), steps=tuple(specs), max_inflight=limit
        )
        self.models.append(model := self.engine.add_ensemble(spec))
        self.specs[name] = spec
        return model

    def call(
        self, model, request_id, parameters=None, *, text=None, rows=None, outputs=(), **options
    ):
        model = self.engine.model(model)
        rows = rows or (1 if model.spec.max_batch_size else None)
        x = text_tensor("x", text or request_id, rows)
        return self.engine.infer(
            model, Request([x], outputs, request_id, parameters or {}), **options
        )

    async def assert_clean(self):
        """Once all work has had time to stop, nothing is held."""
        await trio.sleep(10_000)
        for model in self.engine.statistics().models:
            assert (model.name, model.live, model.tokens_held) == (model.name, 0, 0)
        assert self.closed_with_work == []
        for model in self.models:
            assert model.budget.held == 0
            assert model.closed.is_set() == (model.retired_at is not None)


@asynccontextmanager
async def open_world(limits=None, **options):
    async with (
        open_engine(Limits(**limits or {}), **options) as engine,
        trio.open_nursery() as nursery,
    ):
        yield World(engine, nursery)
        nursery.cancel_scope.cancel()
