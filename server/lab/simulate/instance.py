"""An `Instance` that runs in tasks instead of a process. A subclass runs the batches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Job, Request, Response, SequenceId
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.window import Window


class Work:
    """A job, as its instance knows it."""

    started = False
    cancelled = False

    def __init__(self, job: Job) -> None:
        self.job_id = job.job_id
        self.request = job.request
        self.slot = job.slot
        self.window = Window(job.credit, job.credit_bytes)

    @property
    def must_wait(self) -> bool:
        return self.window.full and not self.cancelled


class SimulatedInstance(ABC):
    """An instance, from its start to its termination. A restart makes a new one."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.concurrency = spec.concurrency
        self.interrupted = False
        self.works: dict[int, Work] = {}
        self._submitted, self._batches = trio.open_memory_channel[list[Work]](math.inf)
        self._scope = trio.CancelScope()
        self._waiters: dict[trio.Event, Callable[[], bool]] = {}

    @abstractmethod
    async def execute(self, batch: list[Work]) -> None:
        """Run the jobs that have `started`. Any that is not yet released is released afterwards."""

    async def run(self, model: DynamicBatcher, index: int | None = None) -> None:
        """Serve until terminated."""
        with model.attach(self, index) as self.instance_state, self._scope:
            async with trio.open_nursery() as nursery:
                for _ in range(self.concurrency):
                    nursery.start_soon(self._run_batches)

    # The scheduler calls the methods below.

    def submit(self, batch: list[Job]) -> None:
        works = [Work(job) for job in batch]
        self.works.update((work.job_id, work) for work in works)
        self._submitted.send_nowait(works)

    def cancel(self, job_id: int) -> None:
        self.works[job_id].cancelled = True
        self._wake()

    def credit(self, job_id: int, count: int, size: int) -> None:
        self.works[job_id].window.grant(count, size)
        self._wake()

    def end_sequence(self, sequence: SequenceId, why: str) -> None:  # noqa: B027
        """Do nothing, since a simulated model keeps no state."""

    def interrupt(self) -> None:
        self.interrupted = True
        self._wake()

    def terminate(self) -> None:
        self._scope.cancel()

    # A subclass's `execute` calls the methods below.

    async def until(self, condition: Callable[[], bool]) -> None:
        """Wait until the scheduler makes the condition true. If it is true now, do not yield."""
        while not condition():
            met = trio.Event()
            self._waiters[met] = condition
            try:
                await met.wait()
            finally:
                del self._waiters[met]

    def respond(self, work: Work, response: Response) -> None:
        work.window.spend(response)
        self.instance_state.responded(work.job_id, response)

    def release(self, work: Work, *, rescheduled: bool = False) -> None:
        if self.works.pop(work.job_id, None) is not None:
            self.instance_state.released(work.job_id, rescheduled=rescheduled)

    def invoke(
        self,
        engine: Engine,
        batch: list[Work],
        name: str,
        request: Request,
        *,
        blocks: bool,
        cleanup: bool = False,
    ) -> Call:
        """Call a model for the batch, as a host would. Raises `InferenceError`."""
        job_ids = [work.job_id for work in batch]
        if not (owners := self.instance_state.owners(job_ids, cleanup=cleanup)):
            raise InferenceError("Request was cancelled: its caller left", Code.CANCELLED)
        blocked = self.instance_state if blocks else None
        return engine.call_from_model(
            owners, name, None, request, stream=True, blocks=blocked, cleanup=cleanup
        )

    def _wake(self) -> None:
        for met, condition in self._waiters.items():
            if condition():
                met.set()

    async def _run_batches(self) -> None:
        async for batch in self._batches:
            began = trio.current_time()
            wanted = [work for work in batch if not work.cancelled]
            for work in wanted:
                work.started = True
            if wanted:
                self.instance_state.started([work.job_id for work in wanted])
            await self.execute(batch)
            for work in batch:
                self.release(work)
            # An interrupt is for all the work that was running, and for none that comes later.
            self.interrupted &= any(work.started for work in self.works.values())
            seconds = trio.current_time() - began if wanted else None
            self.instance_state.finished(batch[0].job_id, seconds)
