"""Native models: an `infer` that runs under Trio, where a cancel is an ordinary `Cancelled`."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import trio

from tercet.model_repo.backends.arrays import response_for
from tercet.model_repo.backends.native.calling import calling
from tercet.model_repo.backends.native.child_calls import TrioCaller, is_shielded
from tercet.model_repo.backends.native.context import Context
from tercet.model_repo.backends.native.plain import signature_of
from tercet.model_repo.backends.native.sequence_rows import SequenceRows
from tercet.model_repo.backends.parameters import max_concurrency
from tercet.model_repo.backends.splitting import split_failed
from tercet.model_repo.host.backend import (
    STREAM_CONCURRENCY,
    Backend,
    model_file,
    when_all_cancelled,
)
from tercet.model_repo.host.calls import ModelCall, serving
from tercet.model_repo.host.session import Batch, Session, Work
from tercet.model_repo.ipc import link
from tercet.scheduler.messages import Parameters, Response

_SCHEDULER_PARAMETERS = ("deadline_ms", "priority", "timeout")


class _ThreadCallbacks(trio.abc.Instrument):
    """This instrument runs callbacks from other threads before any task's next step.

    `run_sync_soon` alone would queue them behind the model's task, which could then pass a
    checkpoint after its cancel had arrived.
    """

    def __init__(self) -> None:
        self._callbacks: deque[Callable[[], None]] = deque()
        self._token = trio.lowlevel.current_trio_token()
        trio.lowlevel.add_instrument(self)

    def schedule(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        self._token.run_sync_soon(self.after_io_wait, 0, idempotent=True)

    def after_io_wait(self, timeout: float) -> None:
        while self._callbacks:
            self._callbacks.popleft()()


class _TrioCall(ModelCall):
    scope: trio.CancelScope  # It is cancelled with the call's requests.

    def is_shielded(self) -> bool:
        return (
            threading.get_ident() == self.thread
            and trio.current_effective_deadline() != -math.inf
            and is_shielded(self.scope)
        )


class NativeBackend(Backend):
    def __init__(self, load: link.Load, infer: Callable[..., Any]) -> None:
        super().__init__(load)
        self._signature = signature_of(infer, str(model_file(load)), self.config)
        self._infer = calling(infer)

    def describe(self) -> link.Described:
        any_shape = self._signature.complete(self.config)
        # Code that runs in threads takes one call at a time, since it may not be thread-safe.
        is_async_stream = self._signature.streams and not self._signature.blocks
        default = STREAM_CONCURRENCY if is_async_stream else 1
        self.concurrency = max_concurrency(self.config, default)
        calls = self._signature.context is not None
        return link.Described(self.config, self.concurrency, any_shape, calls_models=calls)

    def serve(self, session: Session) -> None:
        self._session = session
        self._rows = SequenceRows(self.config)
        trio.run(self._serve)

    async def _serve(self) -> None:
        session = self._session
        self._from_thread = _ThreadCallbacks()
        async with trio.open_nursery() as nursery:
            while True:
                while (command := session.poll()) is None:
                    await trio.lowlevel.wait_readable(session.work_socket)
                if not isinstance(command, link.Submit):
                    return
                if self.concurrency > 1:  # The server never sends more batches than that.
                    await nursery.start(self._run_beside_others, command)
                elif batch := session.begin(command):
                    await self._run(batch)
                command = batch = None  # An idle host keeps no tensors.

    async def _run_beside_others(self, submit: link.Submit, task_status: trio.TaskStatus) -> None:
        batch = self._session.begin(submit)
        task_status.started()
        if batch is not None:
            await self._run(batch)
        self._session.flush()

    async def _run(self, batch: Batch) -> None:
        if self._signature.streams:
            async with trio.open_nursery() as nursery:
                for work in batch.works:
                    if not work.filler:
                        nursery.start_soon(self._stream, work)
        else:
            for works in self._groups(batch.works):
                await self._call(works)
        self._session.end(batch)

    async def _call(self, works: list[Work]) -> None:
        session, call = self._session, _TrioCall(self, self._session, works)
        scope = call.scope = trio.CancelScope()
        call.wake = lambda: self._from_thread.schedule(scope.cancel)
        when_all_cancelled(session, works, call.wake)
        parts: Iterable[list[Work]] = ()
        try:
            with call, scope:
                if not all(work.cancelled for work in works):
                    await self._answer(works)
                    return
            session.fail(works, "cancelled")
        except BaseException as error:
            parts = split_failed(self, session, works, error)
        for part in parts:
            await self._call(part)

    async def _answer(self, works: list[Work]) -> None:
        returned = await self._infer.call(self._arguments(works))
        if self._signature.context is not None:
            self._rows.note_answered(works)
        responses = self._signature.responses(works, returned, self.config)
        for work, response in zip(works, responses, strict=True):
            if isinstance(response, Exception):
                self.fail(self._session, [work], response)
            else:
                self._session.respond(work, response)

    async def _stream(self, work: Work) -> None:
        session, scope, credit = self._session, trio.CancelScope(), trio.lowlevel.ParkingLot()

        def on_signal() -> None:
            if work.cancelled:
                scope.cancel()
            credit.unpark_all()

        session.watch([work], lambda: self._from_thread.schedule(on_signal))
        call = _TrioCall(self, session, [work])
        call.scope, call.wake = scope, lambda: self._from_thread.schedule(scope.cancel)
        try:
            with call, scope:
                await self._produce(work, credit)
        except StopAsyncIteration:
            pass
        except BaseException as error:
            self.fail(session, [work], error)
        session.respond(work, Response())
        session.flush()

    async def _produce(self, work: Work, credit: trio.lowlevel.ParkingLot) -> None:
        async def send(item: object) -> bool:
            outputs = self._signature.outputs(item)
            self._session.respond(work, response_for(work, outputs, final=False))
            self._session.flush()
            await trio.lowlevel.checkpoint()
            while work.must_wait:
                await credit.park()
            return not work.cancelled

        if not work.cancelled:
            await self._infer.stream(self._arguments([work]), send)

    def _groups(self, works: list[Work]) -> Iterable[list[Work]]:
        """Split a batch by its requests' parameters, if the model can see those in a `Context`.

        A sequence has its own row in its call, unless the model keeps its state by id.
        """
        if self._signature.context is None or len(works) == 1:
            return [works]
        groups: dict[str, list[Work]] = {}
        for work in works:
            if not work.filler:
                groups.setdefault(repr(sorted(_own_parameters(work).items())), []).append(work)
        # The groups are made one by one, since the first call may show how state is kept.
        in_rows = self._session.in_rows
        return (group if self._rows.by_id else in_rows(group) for group in groups.values())

    def _arguments(self, works: list[Work]) -> dict[str, Any]:
        signature = self._signature
        arguments = signature.inputs(works, self.config)
        if signature.context is not None:
            real = [work for work in works if not work.filler]
            ids = tuple(work.request.id for work in real)
            parameters = _own_parameters(real[0])
            if not signature.streams:
                parameters = self._rows.watch(parameters, works)
            call = serving.get()
            assert isinstance(call, _TrioCall)
            caller = TrioCaller(self._session.child_calls, [w.job_id for w in real], call.scope)
            arguments[signature.context] = Context(parameters, ids, self.config, caller)
        return arguments


def _own_parameters(work: Work) -> Parameters:
    parameters = work.request.parameters
    return {key: value for key, value in parameters.items() if key not in _SCHEDULER_PARAMETERS}
