"""A worker's end of the link to one front end. It offers models, and routes each message."""

import logging
from collections.abc import Callable

import trio

from tercet.model_repo.ipc import link
from tercet.server.system.terminal import printable
from tercet.server.workers.protocol import messages
from tercet.server.workers.protocol.frames import TooLongError
from tercet.server.workers.protocol.multiplexer import Multiplexer
from tercet.server.workers.protocol.settings import Address
from tercet.server.workers.worker.catalog import Catalog, Offered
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
        wire: Multiplexer[messages.ToWorker],
        address: Address,
        on_verdict: Callable[["FrontEndConnection"], None],
    ) -> None:
        self.wire = wire
        self.address = address
        self.accepted: set[int] = set()  # These two hold the channels of models.
        self.refused: dict[int, str] = {}
        # The front end has a session for each instance that it uses, and for each loading process.
        self.shares: dict[int, tuple[Relay, FrontEndSession]] = {}
        self._visits: dict[int, tuple[ChildCallRouter, FrontEndSession]] = {}
        self._catalog = catalog
        self._on_verdict = on_verdict

    @property
    def is_settled(self) -> bool:
        """Whether the front end has answered every offer."""
        return len(self.accepted) + len(self.refused) == len(self._catalog.models)

    async def run(self, name: str) -> str:
        """Serve until the link ends, then cancel its work and return why it ended."""
        self.wire.post(0, messages.Hello(name))
        if self._catalog.is_open:
            self.offer_all()
        self._catalog.connections[self] = None
        self._catalog.news.unpark_all()
        try:
            async with trio.open_nursery() as self._nursery:
                ending = await self.wire.run(self._handle, fenced=True)
                self._nursery.cancel_scope.cancel()
        finally:
            del self._catalog.connections[self]
            for relay, share in self.shares.values():
                relay.close(share)
            for router, share in self._visits.values():
                share.is_open = False
                router.close(share)
            self._catalog.allot()
        return ending

    def offer_all(self) -> None:
        for model in self._catalog.models.values():
            self.offer(model)

    def offer(self, model: Offered) -> None:
        try:
            self.wire.post(model.channel, model.offer)
        except TooLongError as error:
            about = f"the config, labels and first states of model '{model.spec.name}'"
            self._note_refusal(model, f"{about} have {error}")
            self._announce_verdict()

    def visit(self, model: str, router: ChildCallRouter) -> FrontEndSession:
        share = FrontEndSession(self.wire, next(self._catalog.channels))
        self._visits[share.channel] = router, share
        share.post(messages.Visiting(model))
        return share

    def end_visit(self, share: FrontEndSession) -> None:
        del self._visits[share.channel]
        share.post(messages.Gone(died=False))

    def open_session(self, model: Offered, channel: int) -> None:
        relay, share = model.relays[channel], FrontEndSession(self.wire, channel)
        self.shares[channel] = relay, share
        share.post(messages.Joined(model.channel, relay.instance.concurrency))
        relay.open(share)

    def unshare(self, channel: int, *, died: bool) -> None:
        _, share = self.shares.pop(channel)
        share.post(messages.Gone(died))

    def _handle(self, channel: int, message: messages.ToWorker) -> None:
        # A message for an unknown channel is ignored: it was sent before `Gone` arrived.
        if isinstance(message, messages.ToInstance):
            if channel in self.shares:
                relay, share = self.shares[channel]
                relay.handle(share, message)
            elif channel in self._visits and isinstance(message, link.Reply):
                router, share = self._visits[channel]
                router.deliver(share, message)
        elif isinstance(message, messages.Returned):
            if channel in self.shares:
                relay, share = self.shares[channel]
                self.unshare(channel, died=False)
                relay.close(share)
                self._catalog.allot()
        elif (model := self._catalog.models.get(channel)) and channel not in self.accepted:
            if isinstance(message, messages.Accepted):
                self._take_acceptance(model)
            else:
                self._take_refusal(model, printable(message.reason, keep=""))
            self._announce_verdict()

    def _announce_verdict(self) -> None:
        self._on_verdict(self)
        self._catalog.news.unpark_all()

    def _take_acceptance(self, model: Offered) -> None:
        self.accepted.add(model.channel)
        self.refused.pop(model.channel, None)
        log.info("serving model '%s' for %s", model.spec.name, self.address)
        model.allot()

    def _take_refusal(self, model: Offered, reason: str) -> None:
        async def offer_again() -> None:
            await trio.sleep(_OFFER_AGAIN)
            self.wire.post(model.channel, model.offer)

        self._note_refusal(model, reason)
        self._nursery.start_soon(offer_again)

    def _note_refusal(self, model: Offered, reason: str) -> None:
        if self.refused.get(model.channel) != reason:
            log.error("refused by %s: %s", self.address, reason)
        self.refused[model.channel] = reason
