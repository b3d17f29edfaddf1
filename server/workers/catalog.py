"""What a worker offers, and what it has said of that to each front end."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

import trio

from tercet.model_repo import link
from tercet.model_repo.remote import messages
from tercet.model_repo.remote.courier import Courier
from tercet.model_repo.remote.frames import TooLongError
from tercet.model_repo.remote.relay import Relay, Runner
from tercet.model_repo.remote.shares import Share
from tercet.model_repo.remote.wire import Wire
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.statistics import Tally
from tercet.server.terminal import printable
from tercet.server.workers.settings import Address

log = logging.getLogger("tercet")

# A refused model is offered again this often: the workers that it disagreed with may have left.
_OFFER_AGAIN = 2


class Catalog:
    def __init__(self, nursery: trio.Nursery) -> None:
        self.nursery = nursery
        self.channels = count(1)
        self.models: dict[int, Offered] = {}
        self.uplinks: dict[Uplink, None] = {}
        self.is_open = False
        self.is_complete = False
        self.news = trio.lowlevel.ParkingLot()  # Of loads, links and verdicts.

    def add(self, spec: ModelSpec, offer: messages.Offer) -> "Offered":
        model = Offered(self, spec, offer)
        self.models[model.channel] = model
        for uplink in self.uplinks if self.is_open else ():
            uplink.offer(model)
        return model

    def open(self, *, complete: bool = False) -> None:
        """Offer the models, from now on. `complete` says that there will be no more."""
        self.is_complete |= complete
        if not self.is_open:
            self.is_open = True
            for uplink in self.uplinks:
                uplink.offer_all()


class Offered:
    """One version of a model. To whoever runs its instances, this stands for the scheduler."""

    def __init__(self, catalog: Catalog, spec: ModelSpec, offer: messages.Offer) -> None:
        self.spec = spec
        self.offer = offer
        self.channel = next(catalog.channels)
        self.relays: dict[int, Relay] = {}
        self.tally = Tally()
        self._catalog = catalog
        self._recalled: set[int] = set()
        self._problem: str | None = None

    @contextmanager
    def attach(self, instance: Runner) -> Iterator[Relay]:
        catalog, scope = self._catalog, trio.CancelScope()
        channel = next(catalog.channels)
        relay = self.relays[channel] = Relay(instance, self.spec)

        async def keep_time() -> None:
            with scope:
                await relay.keep_time()

        catalog.nursery.start_soon(keep_time)
        self._problem = None
        self.allot()
        try:
            yield relay
        finally:
            scope.cancel()
            del self.relays[channel]
            for uplink in self._uplinks():
                if channel in uplink.shares:
                    uplink.unshare(channel, died=True)

    def report_outage(self, reason: str) -> None:
        self._problem = reason
        self.allot()

    def allot(self) -> None:
        """Give the instances to the front ends that have accepted the model."""
        uplinks = self._uplinks()
        for uplink in uplinks if self._problem else ():
            uplink.wire.post(self.channel, messages.Outage(str(self._problem)))
        if self.spec.sequencing is None:
            for uplink in uplinks:
                for channel in self.relays:
                    if channel not in uplink.shares:
                        uplink.share(self, channel)
        elif uplinks and self.relays:
            self._deal(uplinks)

    def _deal(self, uplinks: list["Uplink"]) -> None:
        """Sequence ids and slots are one front end's, so each instance goes to one, evenly."""
        self._recalled = {c for c in self._recalled if c in self.relays and self.relays[c].shares}
        kept = [channel for channel in self.relays if channel not in self._recalled]
        hands = {uplink: [c for c in kept if c in uplink.shares] for uplink in uplinks}
        due = {uplink: len(hand) for uplink, hand in hands.items()}
        for channel in [*(c for c in kept if not self.relays[c].shares), *self._recalled]:
            poorest = min(uplinks, key=due.__getitem__)
            due[poorest] += 1
            if channel not in self._recalled:
                poorest.share(self, channel)
        while max(due.values()) > min(due.values()) + 1:
            richest, poorest = max(uplinks, key=due.__getitem__), min(uplinks, key=due.__getitem__)
            due[richest] -= 1
            due[poorest] += 1
            self._recalled.add(channel := hands[richest].pop())
            richest.wire.post(channel, messages.Recall())
        for uplink in uplinks:
            if not due[uplink]:
                reason = "its worker's instances all hold sequences for other front ends"
                uplink.wire.post(self.channel, messages.Outage(reason))

    def _uplinks(self) -> list["Uplink"]:
        return [uplink for uplink in self._catalog.uplinks if self.channel in uplink.accepted]


class Uplink:
    """A worker's end of its link to one front end."""

    def __init__(
        self,
        catalog: Catalog,
        wire: Wire[messages.ToWorker],
        address: Address,
        on_verdict: Callable[["Uplink"], None],
    ) -> None:
        self.wire = wire
        self.address = address
        self.accepted: set[int] = set()
        self.refused: dict[int, str] = {}
        self._catalog = catalog
        self._on_verdict = on_verdict
        self.shares: dict[int, tuple[Relay, Share]] = {}
        self._visits: dict[int, tuple[Courier, Share]] = {}

    @property
    def is_settled(self) -> bool:
        """Whether the front end has answered every offer."""
        return len(self.accepted) + len(self.refused) == len(self._catalog.models)

    async def run(self, name: str) -> str:
        """Return why the link ended. Its work has then been cancelled."""
        self.wire.post(0, messages.Hello(name))
        if self._catalog.is_open:
            self.offer_all()
        self._catalog.uplinks[self] = None
        self._catalog.news.unpark_all()
        try:
            async with trio.open_nursery() as self._nursery:
                ending = await self.wire.run(self._handle, fenced=True)
                self._nursery.cancel_scope.cancel()
        finally:
            del self._catalog.uplinks[self]
            for relay, share in self.shares.values():
                relay.close(share)
            for courier, share in self._visits.values():
                share.is_open = False
                courier.close(share)
            for model in self._catalog.models.values():
                model.allot()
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

    def visit(self, model: str, courier: Courier) -> Share:
        share = Share(self.wire, next(self._catalog.channels))
        self._visits[share.channel] = courier, share
        share.post(messages.Visiting(model))
        return share

    def end_visit(self, share: Share) -> None:
        del self._visits[share.channel]
        share.post(messages.Gone(died=False))

    def share(self, model: Offered, channel: int) -> None:
        relay, share = self.shares[channel] = model.relays[channel], Share(self.wire, channel)
        share.post(messages.Joined(model.channel, relay.instance.concurrency))
        relay.open(share)

    def unshare(self, channel: int, *, died: bool) -> None:
        _, share = self.shares.pop(channel)
        share.post(messages.Gone(died))

    def _handle(self, channel: int, message: messages.ToWorker) -> None:
        if isinstance(message, messages.ToInstance):
            if shared := self.shares.get(channel):  # Otherwise its `Gone` is on the way.
                shared[0].handle(shared[1], message)
            elif isinstance(message, link.Reply) and (visit := self._visits.get(channel)):
                visit[0].deliver(visit[1], message)
        elif isinstance(message, messages.Returned):
            if shared := self.shares.get(channel):
                self.unshare(channel, died=False)
                shared[0].close(shared[1])
                for offered in self._catalog.models.values():
                    offered.allot()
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
