"""What a running model asks of the server: calls to other models, and model control.

The host pulls a call's responses one at a time, so the call's own window bounds a stream.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import trio

from tercet.model_repo.ipc import link
from tercet.scheduler.call import Call
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.instance_state import Seat
from tercet.scheduler.messages import Response
from tercet.scheduler.statistics import Cause

if TYPE_CHECKING:
    from tercet.model_repo.repository.control import Control


class Errands:
    """For one instance. It has no `seat` while it loads."""

    def __init__(
        self,
        control: Control,
        model: str,
        reply: Callable[[link.Reply], None],
        nursery: trio.Nursery,
    ) -> None:
        self.seat: Seat | None = None
        self._control = control
        self._model = model
        self._reply = reply
        self._nursery = nursery
        self._calls: dict[int, Call] = {}

    def handle(self, errand: link.Errand) -> None:
        if isinstance(errand, link.Invoke):
            if self.seat is None:
                self._nursery.start_soon(self._invoke_while_loading, errand)
            else:
                self._invoke(errand)
        elif isinstance(errand, link.Manage):
            self._nursery.start_soon(self._manage, errand)
        elif (call := self._calls.get(errand.number)) is None:
            pass  # It was abandoned just as it ended.
        elif isinstance(errand, link.Abandon):
            call.cancel(Cause.CLIENT_LEFT)
            if errand.for_good:
                del self._calls[errand.number]
        else:
            self._nursery.start_soon(self._relay, errand.number, call, False)

    def abandon_all(self) -> None:
        for call in self._calls.values():
            call.cancel(Cause.CLIENT_LEFT)

    def _invoke(self, invoke: link.Invoke) -> None:
        """Not async, so that calls are admitted in the order that they came, as sequences need."""
        engine, seat = self._control.engine, self.seat
        try:
            sponsors = seat.sponsors(invoke.tickets, cleanup=invoke.cleanup) if seat else []
            if seat and invoke.tickets and not (sponsors or invoke.cleanup):
                message = f"Request was cancelled: its caller left (model '{invoke.model}')"
                raise InferenceError(message, Code.CANCELLED)
            call = engine.call_from_model(
                sponsors,
                invoke.model,
                invoke.version,
                invoke.request,
                stream=invoke.stream,
                blocks=seat if invoke.blocking else None,
                cleanup=invoke.cleanup,
            )
        except InferenceError as error:
            self._reply(link.Reply(invoke.number, Response.failure(error.message, error.code)))
        else:
            self._calls[invoke.number] = call
            self._nursery.start_soon(self._relay, invoke.number, call, invoke.blocking)

    async def _invoke_while_loading(self, invoke: link.Invoke) -> None:
        try:
            await self._control.wait_for_load(invoke.model, self._model)
        except InferenceError as error:
            self._reply(link.Reply(invoke.number, Response.failure(error.message, error.code)))
        else:
            self._invoke(invoke)

    async def _relay(self, number: int, call: Call, blocking: bool) -> None:
        response = await anext(call, Response())
        if response.final:
            self._calls.pop(number, None)
        self._reply(link.Reply(number, response))
        if blocking and self.seat:
            self.seat.block_on(None)

    async def _manage(self, order: link.Manage) -> None:
        control, response = self._control, Response()
        try:
            if order.action == "load":
                parameters = {"config": order.config, **order.files}
                await control.load(order.model, parameters, "" if self.seat else self._model)
            elif order.action == "unload":
                by = self.seat.sponsors(order.tickets) if self.seat else []
                control.unload(order.model, {"unload_dependents": order.dependents}, by)
            elif not control.engine.model(order.model, order.version).ready:
                raise InferenceError("Model version not ready", Code.UNAVAILABLE)
        except InferenceError as error:
            response = Response.failure(error.message, error.code)
        self._reply(link.Reply(order.number, response))


@asynccontextmanager
async def open_errands(
    control: Control, model: str, reply: Callable[[link.Reply], None]
) -> AsyncIterator[Errands]:
    """Leaving the block cancels all that the instance had asked for."""
    async with trio.open_nursery() as nursery:
        errands = Errands(control, model, reply, nursery)
        try:
            yield errands
        finally:
            errands.abandon_all()
            nursery.cancel_scope.cancel()
