"""Runs a Python program's async generator as an `Instance`. Each job is a task."""

import logging
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any

import trio

from tercet.model_repo.backends.native.context import Context
from tercet.model_repo.config.source import to_json
from tercet.model_repo.host.backend import describe_exception
from tercet.model_repo.host.child_calls import ChildCallClient
from tercet.model_repo.host.controls import Controls
from tercet.model_repo.ipc import link
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.exception_groups import unwrap_group
from tercet.scheduler.messages import Job, Response, SequenceId
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.window import Window
from tercet.server.workers.worker.child_calls import ProgramCaller
from tercet.server.workers.worker.loops import Event, TrioLoop
from tercet.server.workers.worker.relay import Relay
from tercet.server.workers.worker.values import from_handler, to_handler

log = logging.getLogger("tercet")

Handler = Callable[[dict[str, Any], Context], AsyncGenerator[Mapping[str, Any], None]]
SequenceHook = Callable[[SequenceId, str], object]

# A generator that never awaits is paused at a `yield` this often, to send and to be cancelled.
_TURN = 0.001


class _Work:
    """A job in progress. Trio grants its credit, which the program's loop spends."""

    has_credit: Event | None = None
    last: Response | None = None

    def __init__(self, job: Job) -> None:
        self.job = job
        self.scope = trio.CancelScope()
        self.window = Window(job.credit, job.credit_bytes)


class HandlerInstance:
    on_child_call: Callable[[link.ChildCallMessage], None]

    def __init__(
        self,
        handler: Handler,
        sequence_ended: SequenceHook | None,
        spec: ModelSpec,
        endpoint: str,
        loop: TrioLoop,
    ) -> None:
        self._sequence_ended = sequence_ended
        self.concurrency = spec.concurrency
        self._handler = handler
        self._spec = spec
        self._config = to_json(spec.config)
        self._endpoint = endpoint
        self._loop = loop
        self._controls = Controls(self._config) if spec.sequencing else None
        self._calls = ChildCallClient(lambda call: loop.call_in_trio(self.on_child_call, call))
        self._works: dict[int, _Work] = {}
        self._waiting: deque[list[_Work]] = deque()
        self._running = 0
        self._starter = trio.lowlevel.ParkingLot()

    def submit(self, batch: list[Job]) -> None:
        works = {job.job_id: _Work(job) for job in batch}
        self._works |= works
        self._waiting.append(list(works.values()))
        self._starter.unpark()

    def cancel(self, job_id: int) -> None:
        self._works[job_id].scope.cancel()

    def credit(self, job_id: int, count: int, size: int) -> None:
        if work := self._works.get(job_id):
            work.window.grant(count, size)
            if (has_credit := work.has_credit) is not None:
                self._loop.call_in_program(has_credit.set)

    def reply(self, reply: link.Reply) -> None:
        self._calls.reply(reply)

    def end_sequence(self, sequence: SequenceId, why: str) -> None:
        if self._sequence_ended is not None:
            self._loop.call_in_program(lambda: self._call_sequence_ended(sequence, why))

    def interrupt(self) -> None:
        """Do nothing, since a task can only be cancelled, and it has been."""

    def terminate(self) -> None:
        """Do nothing. The program owns the process, so its models have no grace period."""

    async def serve(self, relay: Relay) -> None:
        self._relay = relay
        async with trio.open_nursery() as nursery:
            while True:
                while self._waiting and self._running < self.concurrency:
                    self._start(self._waiting.popleft(), nursery)
                # The start is written now, so that a request that crashes a worker is not retried.
                relay.flush()
                await self._starter.park()

    def _start(self, batch: list[_Work], nursery: trio.Nursery) -> None:
        first_job_id, began = batch[0].job.job_id, time.perf_counter()
        unended = {work.job.job_id: work for work in batch if not work.scope.cancel_called}
        for work in batch:
            if work.job.job_id not in unended:
                self._release(work)
        if not unended:
            self._relay.finished(first_job_id, None)
            return

        async def run(work: _Work) -> None:
            with work.scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                await self._loop.run(self._generate, work)
            last = work.last or Response.failure("the worker cancelled it", Code.UNAVAILABLE)
            self._relay.responded(work.job.job_id, last)
            self._release(unended.pop(work.job.job_id))
            if not unended:
                self._running -= 1
                self._relay.finished(first_job_id, time.perf_counter() - began)
                if self._waiting:
                    self._starter.unpark()

        self._running += 1
        self._relay.started(list(unended))
        for work in unended.values():
            nursery.start_soon(run, work, name=self._spec.name)

    def _release(self, work: _Work) -> None:
        del self._works[work.job.job_id]
        self._relay.released(work.job.job_id)

    # The methods below run on the program's loop.

    def _call_sequence_ended(self, sequence: SequenceId, why: str) -> None:
        assert self._sequence_ended is not None
        try:
            self._sequence_ended(sequence, why)
        except Exception:
            log.exception("sequence_ended failed")

    async def _generate(self, work: _Work) -> None:
        request = work.job.request
        caller = ProgramCaller(self._calls, work.job.job_id, work.scope, self._loop)
        try:
            if self._controls is not None:
                self._controls.add_to(request)
            context = Context(request.parameters, (request.id,), self._config, caller)
            arguments = to_handler(request, self._spec.name, self._endpoint)
            respond = self._stream_responses if self._spec.decoupled else self._single_response
            async with aclosing(self._handler(arguments, context)) as stream:
                last = await respond(work, stream)
            work.last = last
        except* Exception as group:  # A cancel in the same group still propagates.
            work.last = self._failure(group)

    async def _stream_responses(self, work: _Work, stream: AsyncGenerator[Any, None]) -> Response:
        loop, turn_ends = self._loop, time.perf_counter() + _TURN
        async for item in stream:
            response = from_handler(item, work.job.request.outputs, self._spec.name)
            work.window.spend(response)
            loop.call_in_trio(self._relay.responded, work.job.job_id, response)
            del item, response
            if time.perf_counter() > turn_ends:
                await loop.checkpoint()
                turn_ends = time.perf_counter() + _TURN
            while work.window.full:
                has_credit = work.has_credit = loop.event()
                if work.window.full:  # Credit may have come before the event existed.
                    await has_credit.wait()
                work.has_credit = None
        return Response()

    async def _single_response(self, work: _Work, stream: AsyncGenerator[Any, None]) -> Response:
        response, count = None, 0
        async for item in stream:
            if (count := count + 1) > 1:
                break
            response = from_handler(item, work.job.request.outputs, self._spec.name)
        if response is None or count > 1:
            message = f"model '{self._spec.name}' is not decoupled, so it must yield exactly once"
            raise InferenceError(message, Code.INTERNAL)
        response.final = True
        return response

    def _failure(self, error: BaseException) -> Response:
        error = unwrap_group(error)
        if isinstance(error, InferenceError):
            return Response.failure(error.message, error.code)
        log.error("%s failed to process a request", self._endpoint, exc_info=error)
        return Response.failure(
            f"Failed to process the request(s) for model '{self._spec.name}', "
            f"message: {describe_exception(error)}"
        )
