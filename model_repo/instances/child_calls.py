"""The server's end of a model's child calls, and of its requests to load and unload models.

The host pulls a call's responses one at a time, so the call's own window bounds a stream.
"""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Protocol

import trio

from tercet.model_repo.instances.process import HostProcess
from tercet.model_repo.ipc import link
from tercet.scheduler.call import Call
from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.instance_state import InstanceState
from tercet.scheduler.messages import Response
from tercet.scheduler.statistics import Cause


class ModelControl(Protocol):
    """What child calls need from the repository. `repository.control.Control` provides it."""

    engine: Engine

    async def load(self, name: str, parameters: Mapping[str, object], waiter: str) -> None: ...

    def unload(self, name: str, parameters: Mapping[str, object], by: Sequence[Call]) -> None: ...

    async def wait_for_load(self, name: str, waiter: str) -> None: ...


@dataclass(eq=False)
class ChildCallServer:
    """This runs the child calls of one instance, which has no `instance_state` while it loads."""

    _control: ModelControl
    _model: str
    _reply: Callable[[link.Reply], None]
    _nursery: trio.Nursery
    instance_state: InstanceState | None = None
    _calls: dict[int, Call] = field(default_factory=dict)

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
        """Admit a call. This is not async, since a sequence needs its calls admitted in order."""
        engine, state = self._control.engine, self.instance_state
        try:
            owners = state.owners(invoke.job_ids, cleanup=invoke.cleanup) if state else []
            if state and invoke.job_ids and not (owners or invoke.cleanup):
                message = f"Request was cancelled: its caller left (model '{invoke.model}')"
                raise InferenceError(message, Code.CANCELLED)
            call = engine.call_from_model(
                owners,
                invoke.model,
                invoke.version,
                invoke.request,
                stream=invoke.stream,
                blocks=state if invoke.blocking else None,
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

    async def _manage(self, manage: link.Manage) -> None:
        control, state, response = self._control, self.instance_state, Response()
        try:
            if manage.action == "load":
                parameters = {"config": manage.config, **manage.files}
                await control.load(manage.model, parameters, "" if state else self._model)
            elif manage.action == "unload":
                by = state.owners(manage.job_ids) if state else []
                control.unload(manage.model, {"unload_dependents": manage.dependents}, by)
            elif not control.engine.model(manage.model, manage.version).ready:
                raise InferenceError("Model version not ready", Code.UNAVAILABLE)
        except InferenceError as error:
            response = Response.failure(error.message, error.code)
        self._reply(link.Reply(manage.number, response))


@asynccontextmanager
async def open_child_calls(
    control: ModelControl, model: str, host: HostProcess
) -> AsyncIterator[ChildCallServer]:
    """Run a host's child calls. Leaving the block cancels them all."""
    async with trio.open_nursery() as nursery:
        child_calls = ChildCallServer(control, model, host.reply, nursery)
        host.on_child_call = child_calls.handle
        try:
            yield child_calls
        finally:
            child_calls.abandon_all()
            nursery.cancel_scope.cancel()
