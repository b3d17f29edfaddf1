"""A front end's end of the link to one worker.

It registers the worker's models, attaches their instances to the scheduler, and drains them when
the worker stops.
"""

import logging
from collections.abc import Callable

import trio

from tercet.model_repo.instances.child_calls import ChildCallServer
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import LoadError
from tercet.server.system.terminal import printable
from tercet.server.workers.frontend.registry import Entry, Provider, Registry
from tercet.server.workers.frontend.remote_instance import RemoteInstance
from tercet.server.workers.protocol import messages
from tercet.server.workers.protocol.frames import LinkError
from tercet.server.workers.protocol.multiplexer import Multiplexer
from tercet.server.workers.protocol.offers import spec_of

log = logging.getLogger("tercet")

_MAX_TEXT = 2000


class WorkerConnection:
    def __init__(
        self, registry: Registry, mux: Multiplexer[messages.FromWorker], peer: str
    ) -> None:
        self._registry = registry
        self._mux = mux
        self._name = self._peer = peer
        self._models: dict[int, Provider] = {}
        self._instances: dict[int, RemoteInstance] = {}
        self._provider_of: dict[int, Provider] = {}  # The keys are the instances' channels.
        self._startup_channels: dict[int, ChildCallServer] = {}
        self._refusals: dict[int, str] = {}
        self._is_stopping = False

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            try:
                ending = await self._mux.run(self._handle)
            finally:
                lost = sum(len(instance.state.job_ids) for instance in self._instances.values())
                self._close()
            self._nursery.cancel_scope.cancel()
        if self._is_stopping and not lost:
            log.info("worker %s has left", self._name)
        else:
            log.warning("lost worker %s, which had %d requests: %s", self._name, lost, ending)

    def _close(self) -> None:
        for instance in self._instances.values():
            instance.state.cut_off = True
            instance.state.drain()  # One instance's requeued jobs must not go to another here.
        for provider in self._models.values():
            provider.is_stopping = True
        for channel in list(self._instances):
            self._detach(channel)
        for child_calls in self._startup_channels.values():
            child_calls.abandon_all()
        for provider in self._models.values():
            self._registry.unregister(provider)

    def _handle(self, channel: int, message: messages.FromWorker) -> None:
        if channel in self._instances and isinstance(message, messages.FromInstance):
            self._instances[channel].report(message)
        elif channel not in self._startup_channels:
            self._handle_membership(channel, message)
        elif isinstance(message, link.ChildCallMessage):
            self._startup_channels[channel].handle(message)
        else:
            self._startup_channels.pop(channel).abandon_all()

    def _handle_membership(self, channel: int, message: messages.FromWorker) -> None:
        match message:
            case messages.Hello(name):
                self._name = f"{_shown(name)} ({self._peer})"
            case messages.Offer():
                self._handle_offer(channel, message)
            case messages.StartupChannel(model):
                _, self._startup_channels[channel] = self._connect(channel, model, 0, lambda: None)
            case messages.InstanceAdded():
                self._attach(channel, message)
            case messages.RevokeInstance():
                instance = self._find_instance(channel)
                self._nursery.start_soon(self._return_instance, channel, instance)
            case messages.ChannelClosed(died):
                self._note_loss(self._detach(channel).entry, died=died)
            case messages.Outage(reason):
                provider = self._find_model(channel)
                provider.problem = _shown(reason)
                self._registry.refresh(provider.entry)
            case messages.Draining():
                self._begin_stopping()
            case _:
                raise LinkError("it spoke of an instance that had not joined")

    def _find_model(self, channel: int) -> Provider:
        if channel not in self._models:
            raise LinkError("it spoke of a model that was not accepted")
        return self._models[channel]

    def _find_instance(self, channel: int) -> RemoteInstance:
        if channel not in self._instances:
            raise LinkError("it spoke of an instance that had not joined")
        return self._instances[channel]

    def _handle_offer(self, channel: int, offer: messages.Offer) -> None:
        if self._is_stopping or channel in self._models:
            return
        try:
            provider = self._registry.register(spec_of(offer))
        except LoadError as error:
            if self._refusals.get(channel) != (reason := _shown(error)):
                log.error("refused a model of worker %s: %s", self._name, reason)
            self._refusals[channel] = reason
            self._mux.send(channel, messages.Refused(reason))
            return
        self._models[channel] = provider
        self._registry.refresh(provider.entry)
        self._mux.send(channel, messages.Accepted())
        where = "" if offer.endpoint is None else f" at endpoint '{_shown(offer.endpoint)}'"
        name = provider.entry.spec.name
        log.info("worker %s offers model '%s' version %d%s", self._name, name, offer.version, where)

    def _connect(
        self, channel: int, model: str, slots: int, on_busy_change: Callable[[], None]
    ) -> tuple[RemoteInstance, ChildCallServer]:
        instance = RemoteInstance(self._mux, channel, slots, on_busy_change)
        control = self._registry.repository.control
        child_calls = ChildCallServer(control, model, instance.reply, self._nursery)
        instance.on_child_call = child_calls.handle
        return instance, child_calls

    def _attach(self, channel: int, added: messages.InstanceAdded) -> None:
        provider = self._find_model(added.model)
        if (model := provider.entry.model) is None or added.concurrency < 1:
            raise LinkError("it offered an instance that cannot exist")
        if channel in self._instances:
            raise LinkError("it offered an instance twice")
        slots = added.concurrency
        instance, calls = self._connect(channel, model.spec.name, slots, model.dispatch)
        instance.attach(model, calls)
        self._instances[channel] = provider.instances[channel] = instance
        self._provider_of[channel] = provider
        provider.problem = None
        if provider.is_draining:
            instance.state.drain()
        self._registry.refresh(provider.entry)

    def _detach(self, channel: int) -> Provider:
        instance, provider = self._find_instance(channel), self._provider_of.pop(channel)
        del self._instances[channel], provider.instances[channel]
        instance.detach()
        return provider

    def _note_loss(self, entry: Entry, *, died: bool) -> None:
        if died and entry.model is not None:
            entry.model.counters.restarts += 1
            log.warning("worker %s is replacing an instance of '%s'", self._name, entry.spec.name)
        self._registry.refresh(entry)

    async def _return_instance(self, channel: int, instance: RemoteInstance) -> None:
        await instance.drain()
        if self._instances.get(channel) is instance:
            self._mux.send(channel, messages.InstanceReturned())

    def _begin_stopping(self) -> None:
        if self._is_stopping:
            return
        log.info("worker %s is leaving", self._name)
        self._is_stopping = True
        for provider in self._models.values():
            provider.is_stopping = True
        for provider in self._models.values():
            self._registry.refresh(provider.entry)
        self._nursery.start_soon(self._drain_worker)

    async def _drain_worker(self) -> None:
        # A model that no other worker serves is drained last, since this worker's other models may
        # still call it. A Python program does not declare which models it calls.
        for step in (self._finish_admitted, self._drain):
            async with trio.open_nursery() as nursery:
                for provider in self._models.values():
                    nursery.start_soon(step, provider)
        self._mux.close("it has finished its work")

    async def _finish_admitted(self, provider: Provider) -> None:
        if (model := provider.entry.model) is not None and not provider.entry.is_served:
            # No other worker can take what has been accepted, so this one serves it all.
            await self._registry.wait_for_callers(model)
        else:
            await self._drain(provider)

    async def _drain(self, provider: Provider) -> None:
        provider.is_draining = True
        for instance in provider.instances.values():
            instance.state.drain()
        while busy := [each for each in provider.instances.values() if not each.state.idle]:
            await busy[0].drain()


def _shown(text: object) -> str:
    return printable(str(text)[:_MAX_TEXT], keep="")
