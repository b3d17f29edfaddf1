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
from tercet.scheduler.instance_state import InstanceState
from tercet.scheduler.messages import Response
from tercet.scheduler.statistics import Cause

if TYPE_CHECKING:
    from tercet.model_repo.repository.control import Control


class ChildCallServer:
    """For one instance. It has no `instance_state` while it loads."""

    def __init__(
        self,
        control: Control,
        model: str,
        reply: Callable[[link.Reply], None],
        nursery: trio.Nursery,
    ) -> None:
        self.instance_state: InstanceState | None = None
        self._control = control
        self._model = model
        self._reply = reply
        self._nursery = nursery
        self._calls: dict[int, Call] = {}

    def handle(self, child_call: link.ChildCallMessage) -> None:
        if isinstance(child_call, link.Invoke):
            if self.instance_state is None:
                self._nursery.start_soon(self._invoke_while_loading, child_call)
            else:
                self._invoke(child_call)
        elif isinstance(child_call, link.Manage):
            self._nursery.start_soon(self._manage, child_call)
        elif (call := self._calls.get(child_call.number)) is None:
            pass  # It was abandoned just as it ended.
        elif isinstance(child_call, link.Abandon):
            call.cancel(Cause.CLIENT_LEFT)
            if child_call.for_good:
                del self._calls[child_call.number]
        else:
            self._nursery.start_soon(self._relay, child_call.number, call, False)

    def abandon_all(self) -> None:
        for call in self._calls.values():
            call.cancel(Cause.CLIENT_LEFT)

    def _invoke(self, invoke: link.Invoke) -> None:
        """Not async, so that calls are admitted in the order that they came, as sequences need."""
        engine, instance_state = self._control.engine, self.instance_state
        try:
            owners = (
                instance_state.owners(invoke.job_ids, cleanup=invoke.cleanup)
                if instance_state
                else []
            )
            if instance_state and invoke.job_ids and not (owners or invoke.cleanup):
                message = f"Request was cancelled: its caller left (model '{invoke.model}')"
                raise InferenceError(message, Code.CANCELLED)
            call = engine.call_from_model(
                owners,
                invoke.model,
                invoke.version,
                invoke.request,
                stream=invoke.stream,
                blocks=instance_state if invoke.blocking else None,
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
        if blocking and self.instance_state:
            self.instance_state.block_on(None)

    async def _manage(self, order: link.Manage) -> None:
        control, response = self._control, Response()
        try:
            if order.action == "load":
                parameters = {"config": order.config, **order.files}
                await control.load(
                    order.model, parameters, "" if self.instance_state else self._model
                )
            elif order.action == "unload":
                by = self.instance_state.owners(order.job_ids) if self.instance_state else []
                control.unload(order.model, {"unload_dependents": order.dependents}, by)
            elif not control.engine.model(order.model, order.version).ready:
                raise InferenceError("Model version not ready", Code.UNAVAILABLE)
        except InferenceError as error:
            response = Response.failure(error.message, error.code)
        self._reply(link.Reply(order.number, response))


@asynccontextmanager
async def open_child_calls(
    control: Control, model: str, reply: Callable[[link.Reply], None]
) -> AsyncIterator[ChildCallServer]:
    """Leaving the block cancels all that the instance had asked for."""
    async with trio.open_nursery() as nursery:
        child_calls = ChildCallServer(control, model, reply, nursery)
        try:
            yield child_calls
        finally:
            child_calls.abandon_all()
            nursery.cancel_scope.cancel()
