"""An instance that does nothing by itself. It lists what it could do next, and the search chooses.

It stands for every model at once. After a cancel it may stop, or go on as if it had not heard. So
a start or a response can cross a cancel, and a model can ignore one.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Job, Request, Response, SequenceId
from tercet.scheduler.statistics import Cause
from tercet.server.lab.explore.answers import answer, tensors, texts_of
from tercet.server.lab.explore.judge import Judge
from tercet.server.lab.explore.scenario import Setup
from tercet.server.lab.simulate.instance import Work
from tercet.server.lab.trace.invariants import Invariant


class Action(NamedTuple):
    """An outside event that could happen now."""

    name: str
    happen: Callable[[], object]
    due: bool  # It is sure to happen in the end, so the scheduler may wait for it.


class Surroundings(Protocol):
    setup: Setup
    engine: Engine
    judge: Judge
    nursery: trio.Nursery

    def notice(self) -> None:
        """The scheduler has sent an instance something that the event log may not show."""

    def excuse(self, requests: list[str]) -> None:
        """A fault has hit the work of these requests, so they may fail."""


class _Work(Work):
    sent = 0
    answered = False

    @property
    def requests(self) -> list[str]:
        """The callers' requests that it serves. A child call's id has those of all its owners."""
        return re.findall(r"r\d", self.request.id)


class _Batch:
    started = False
    child: Call | None = None  # The call for which the model is waiting.
    failure: Response | None = None  # The error of one of its calls.

    def __init__(self, works: list[_Work], calls: list[tuple[str, bool]]) -> None:
        self.first = works[0].job_id
        self.works = works  # Those that are not yet released.
        self.calls = calls  # Each that is still to be made, and whether it is a clean-up call.


class SteppedInstance:
    leaving = False  # The scheduler has terminated it, or has let it go after a drain.

    def __init__(self, world: Surroundings, model: DynamicBatcher) -> None:
        self.model = model
        self.spec = model.spec
        self.concurrency = model.spec.concurrency
        self.works: dict[int, _Work] = {}
        self._world = world
        self._batches: list[_Batch] = []
        self._sequences: set[SequenceId] = set()  # It holds the state of these.
        self._attachment = model.attach(self)
        self.state = self._attachment.__enter__()
        self.name = f"{self.spec.name}#{self.state.number}"

    # The scheduler calls the methods below.

    def submit(self, batch: list[Job]) -> None:
        model, works = self._world.setup.models[self.spec.name], list(map(_Work, batch))
        self.works.update((work.job_id, work) for work in works)
        calls = [(name, False) for name in model.calls]
        self._batches.append(_Batch(works, calls + [(name, True) for name in model.cleanup_calls]))
        for job in batch:
            problem = f"{job.request.id} was sent to '{self.spec.name}' after its deadline"
            self._world.judge.expect(job.timeout > 0, Invariant.NO_LATE_START, problem)

    def cancel(self, job_id: int) -> None:
        self.works[job_id].cancelled = True

    def credit(self, job_id: int, count: int, size: int) -> None:
        self.works[job_id].window.grant(count, size)
        self._world.notice()

    def end_sequence(self, sequence: SequenceId, why: str) -> None:
        self._sequences.discard(sequence)
        self._world.notice()

    def interrupt(self) -> None:
        """Do nothing, since cancelled work may already stop at any moment, or never."""

    def terminate(self) -> None:
        self.leaving = True

    # The search calls the methods below.

    def actions(self, *, may_fail: Callable[[], None] | None) -> Iterator[Action]:
        """`may_fail` is given while the model has an error to spend, and spends it."""
        if self.leaving:
            return
        running = [batch for batch in self._batches if batch.started]
        waiting = self._batches[len(running) :]
        if waiting and len(running) < self.concurrency:
            name = f"{self.name} starts {_names(waiting[0].works)}"
            yield Action(name, partial(self._start, waiting[0]), True)
        for batch in waiting:
            for work in batch.works:
                if work.cancelled:
                    name = f"{self.name} drops {_names([work])}"
                    yield Action(name, partial(self._release, batch, work), False)
        for batch in running:
            yield from self._running_actions(batch, may_fail)

    def detach(self, *, is_fault: bool, cut_off: bool = False) -> None:
        """Its process has gone. If that is a fault, the requests that it had begun may fail."""
        self.state.cut_off = cut_off
        for work in self.works.values() if is_fault else ():
            if work.started or cut_off:
                self._world.excuse(work.requests)
        for batch in self._batches:
            if batch.child is not None:
                batch.child.cancel(Cause.CLIENT_LEFT)
        self.works.clear()
        self._attachment.__exit__(None, None, None)

    def _running_actions(
        self, batch: _Batch, may_fail: Callable[[], None] | None
    ) -> Iterator[Action]:
        if batch.calls and batch.child is None:
            name = f"{self.name} calls {batch.calls[0][0]} for {_names(batch.works)}"
            yield Action(name, partial(self._call, batch), any(map(self._is_due, batch.works)))
        is_calling = bool(batch.calls or batch.child)
        must_clean_up = is_calling and self._world.setup.models[self.spec.name].cleanup_calls
        for work in batch.works:
            name, due = _names([work]), self._is_due(work)
            if work.answered or (work.cancelled and not must_clean_up):
                yield Action(
                    f"{self.name} releases {name}", partial(self._release, batch, work), due
                )
            if work.answered or is_calling:
                continue
            if (
                response := batch.failure or self._next_response(work)
            ).final or not work.window.full:
                respond = partial(self._respond, work, response)
                yield Action(f"{self.name} responds to {name}", respond, due)
            if may_fail is not None and not work.cancelled:
                yield Action(
                    f"{self.name} fails {name}", partial(self._fail, work, may_fail), False
                )

    def _is_due(self, work: _Work) -> bool:
        """With a grace period, the scheduler may not count on cancelled work to stop by itself."""
        return not work.cancelled or self.spec.cancel_grace is None

    def _start(self, batch: _Batch) -> None:
        batch.started = True
        for work in batch.works:
            work.started = True
            if self.spec.sequencing:
                self._check_state_is_kept(work)
        self.state.started([work.job_id for work in batch.works])

    def _check_state_is_kept(self, work: _Work) -> None:
        parameters = work.request.parameters
        sequence = parameters["sequence_id"]
        assert isinstance(sequence, int | str)
        is_kept = parameters["sequence_start"] or sequence in self._sequences
        is_kept = is_kept and parameters["sequence_start"] == (parameters["turn"] == 0)
        problem = f"{work.request.id} went on without the state of its sequence"
        self._world.judge.expect(is_kept or work.cancelled, Invariant.ISOLATION, problem)
        self._sequences.add(sequence)

    def _next_response(self, work: _Work) -> Response:
        if work.sent == self._world.setup.models[self.spec.name].responses:
            return Response()
        text = answer(self.spec, texts_of(work.request.inputs), work.sent)
        return Response(tensors(dict.fromkeys(work.request.outputs, text)), not self.spec.decoupled)

    def _respond(self, work: _Work, response: Response) -> None:
        work.sent += 1
        work.answered = response.final
        work.window.spend(response)
        self.state.responded(work.job_id, response)

    def _fail(self, work: _Work, spend: Callable[[], None]) -> None:
        spend()
        self._world.excuse(work.requests)
        self._respond(work, Response.failure(f"a simulated error in model '{self.spec.name}'"))

    def _release(self, batch: _Batch, work: _Work) -> None:
        """A batch finishes with its last job. If none of it ran, it first waits for its turn."""
        batch.works.remove(work)
        del self.works[work.job_id]
        self.state.released(work.job_id)
        seconds = self._world.setup.models[self.spec.name].service_ms / 1000
        while done := next((b for b in self._begun_or_next() if not b.works), None):
            self._batches.remove(done)
            self.state.finished(done.first, seconds if done.started else None)

    def _begun_or_next(self) -> list[_Batch]:
        running = sum(batch.started for batch in self._batches)
        return self._batches[: min(running + 1, self.concurrency)]

    def _call(self, batch: _Batch) -> None:
        world, (callee, cleanup) = self._world, batch.calls.pop(0)
        name = "+".join(work.request.id for work in batch.works) + f"/{callee}"
        request = Request(tensors(dict.fromkeys(world.setup.specs[callee].inputs, name)), (), name)
        owners = self.state.owners([work.job_id for work in batch.works], cleanup=cleanup)
        try:
            if not owners:
                raise InferenceError("Request was cancelled: its caller left", Code.CANCELLED)
            batch.child = world.engine.call_from_model(
                owners, callee, None, request, stream=True, cleanup=cleanup
            )
        except InferenceError as error:
            self._give_up(batch, Response.failure(error.message, error.code))
        else:
            world.nursery.start_soon(self._read, batch, batch.child, cleanup)

    async def _read(self, batch: _Batch, child: Call, cleanup: bool) -> None:
        async for response in child:
            if response.error is not None:
                self._give_up(batch, Response.failure(response.error, response.code))
        if cleanup and self.works and child.cause is not Cause.SHUTDOWN:
            problem = f"the clean-up call {child.request.id} was cancelled"
            self._world.judge.expect(child.cancelled_at is None, Invariant.ISOLATION, problem)
        batch.child = None

    def _give_up(self, batch: _Batch, failure: Response) -> None:
        """After a failed call, the model makes only its clean-up calls and passes the error on."""
        batch.failure = batch.failure or failure
        batch.calls = [(name, cleanup) for name, cleanup in batch.calls if cleanup]


def _names(works: list[_Work]) -> str:
    return ", ".join(f"{work.request.id} (job {work.job_id})" for work in works)
