"""A worker's end of the link to one front end. It offers models, and routes each message."""

import logging
from collections.abc import Callable

import trio

from tercet.model_repo.ipc import link
from tercet.server.net.addresses import Address
from tercet.server.system.terminal import printable
from tercet.server.workers.protocol import messages
from tercet.server.workers.protocol.frames import TooLongError
from tercet.server.workers.protocol.multiplexer import Multiplexer
from tercet.server.workers.worker.catalog import Catalog, OfferedModel
from tercet.server.workers.worker.child_call_router import ChildCallRouter
from tercet.server.workers.worker.relay import Relay
from tercet.server.workers.worker.sessions import FrontEndSession

log = logging.getLogger("tercet")

# A refused model is offered again this often: the workers that it disagreed with may have left.
_OFFER_AGAIN = 2


class FrontEndConnection:
    def __init__(
        self,
        catalog: Catalog,
        mux: Multiplexer[messages.ToWorker],
        address: Address,
        on_answer: Callable[["FrontEndConnection"], None],
    ) -> None:
        self.mux = mux
        self.address = address
        self.accepted: set[int] = set()  # These two hold the channels of models.
        self.refused: dict[int, str] = {}
        # The front end has a session for each instance that it uses, and for each loading process.
        self.sessions: dict[int, tuple[Relay, FrontEndSession]] = {}
        self._startup_sessions: dict[int, tuple[ChildCallRouter, FrontEndSession]] = {}
        self._catalog = catalog
        self._on_answer = on_answer

    @property
    def is_settled(self) -> bool:
        """Whether the front end has answered every offer."""
        return len(self.accepted) + len(self.refused) == len(self._catalog.models)

    async def run(self, name: str) -> str:
        """Serve until the link ends, then cancel its work and return why it ended."""
        self.mux.send(0, messages.Hello(name))
        if self._catalog.is_open:
            self.offer_all()
        self._catalog.connections[self] = None
        self._catalog.changed.unpark_all()
        try:
            async with trio.open_nursery() as self._nursery:
                ending = await self.mux.run(self._handle, fenced=True)
                self._nursery.cancel_scope.cancel()
        finally:
            del self._catalog.connections[self]
            for relay, session in self.sessions.values():
                relay.close(session)
            for router, session in self._startup_sessions.values():
                session.is_open = False
                router.close(session)
            self._catalog.assign_instances()
        return ending

    def offer_all(self) -> None:
        for model in self._catalog.models.values():
            self.offer(model)

    def offer(self, model: OfferedModel) -> None:
        try:
            self.mux.send(model.channel, model.offer)
        except TooLongError as error:
            about = f"the config, labels and first states of model '{model.spec.name}'"
            self._note_refusal(model, f"{about} have {error}")
            self._notify_answer()

    def open_startup_session(self, model: str, router: ChildCallRouter) -> FrontEndSession:
        session = FrontEndSession(self.mux, next(self._catalog.channels))
        self._startup_sessions[session.channel] = router, session
        session.send(messages.StartupChannel(model))
        return session

    def close_startup_session(self, session: FrontEndSession) -> None:
        del self._startup_sessions[session.channel]
        session.send(messages.ChannelClosed(died=False))

    def open_session(self, model: OfferedModel, channel: int) -> None:
        relay, session = model.relays[channel], FrontEndSession(self.mux, channel)
        self.sessions[channel] = relay, session
        session.send(messages.InstanceAdded(model.channel, relay.instance.concurrency))
        relay.open(session)

    def close_session(self, channel: int, *, died: bool) -> None:
        _, session = self.sessions.pop(channel)
        session.send(messages.ChannelClosed(died))

    def _handle(self, channel: int, message: messages.ToWorker) -> None:
        # A message for an unknown channel is ignored: it was sent before `ChannelClosed` arrived.
        if isinstance(message, messages.ToInstance):
            if channel in self.sessions:
                relay, session = self.sessions[channel]
                relay.handle(session, message)
            elif channel in self._startup_sessions and isinstance(message, link.Reply):
                router, session = self._startup_sessions[channel]
                router.deliver(session, message)
        elif isinstance(message, messages.InstanceReturned):
            if channel in self.sessions:
                relay, session = self.sessions[channel]
                self.close_session(channel, died=False)
                relay.close(session)
                self._catalog.assign_instances()
        elif (model := self._catalog.models.get(channel)) and channel not in self.accepted:
            if isinstance(message, messages.Accepted):
                self._handle_accepted(model)
            else:
                self._handle_refused(model, printable(message.reason, keep=""))
            self._notify_answer()

    def _notify_answer(self) -> None:
        self._on_answer(self)
        self._catalog.changed.unpark_all()

    def _handle_accepted(self, model: OfferedModel) -> None:
        self.accepted.add(model.channel)
        self.refused.pop(model.channel, None)
        log.info("serving model '%s' for %s", model.spec.name, self.address)
        model.assign_instances()

    def _handle_refused(self, model: OfferedModel, reason: str) -> None:
        async def offer_again() -> None:
            await trio.sleep(_OFFER_AGAIN)
            self.mux.send(model.channel, model.offer)

        self._note_refusal(model, reason)
        self._nursery.start_soon(offer_again)

    def _note_refusal(self, model: OfferedModel, reason: str) -> None:
        if self.refused.get(model.channel) != reason:
            log.error("refused by %s: %s", self.address, reason)
        self.refused[model.channel] = reason
