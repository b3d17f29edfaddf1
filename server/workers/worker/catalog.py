"""The models that a worker offers, and which front ends may use each of their instances."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING

import trio

from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.statistics import Counters
from tercet.server.workers.protocol import messages
from tercet.server.workers.worker.relay import Relay, Runner

if TYPE_CHECKING:
    from tercet.server.workers.worker.front_end_connection import FrontEndConnection


class Catalog:
    def __init__(self, nursery: trio.Nursery) -> None:
        self.nursery = nursery
        self.channels = count(1)
        self.models: dict[int, OfferedModel] = {}
        self.connections: dict[FrontEndConnection, None] = {}
        self.is_open = False
        self.is_complete = False
        # Tasks wait here for a load, a new link or an offer's answer.
        self.changed = trio.lowlevel.ParkingLot()

    def add(self, spec: ModelSpec, offer: messages.Offer) -> OfferedModel:
        model = OfferedModel(self, spec, offer)
        self.models[model.channel] = model
        if self.is_open:
            for connection in self.connections:
                connection.offer(model)
        return model

    def open(self, *, complete: bool = False) -> None:
        """Start to offer the models. `complete` says that no more will be added."""
        self.is_complete |= complete
        if not self.is_open:
            self.is_open = True
            for connection in self.connections:
                connection.offer_all()

    def assign_instances(self) -> None:
        for model in self.models.values():
            model.assign_instances()


class OfferedModel:
    """One version of a model. Its instances attach to it as they would to a scheduler."""

    def __init__(self, catalog: Catalog, spec: ModelSpec, offer: messages.Offer) -> None:
        self.spec = spec
        self.offer = offer
        self.channel = next(catalog.channels)
        self.relays: dict[int, Relay] = {}
        self.counters = Counters()
        self._catalog = catalog
        self._revoked: set[int] = set()  # These instances are yet to be given back.
        self._problem: str | None = None

    @contextmanager
    def attach(self, instance: Runner, index: int = 0) -> Iterator[Relay]:
        catalog, scope = self._catalog, trio.CancelScope()
        channel = next(catalog.channels)
        relay = self.relays[channel] = Relay(instance, self.spec)

        async def run_timers() -> None:
            with scope:
                await relay.run_timers()

        catalog.nursery.start_soon(run_timers)
        self._problem = None
        self.assign_instances()
        try:
            yield relay
        finally:
            scope.cancel()
            del self.relays[channel]
            for connection in self._connections():
                if channel in connection.sessions:
                    connection.close_session(channel, died=True)

    def report_outage(self, reason: str) -> None:
        self._problem = reason
        self.assign_instances()

    def assign_instances(self) -> None:
        """Assign the instances to the front ends that have accepted the model."""
        connections = self._connections()
        if self._problem:
            for connection in connections:
                connection.mux.send(self.channel, messages.Outage(self._problem))
        if self.spec.sequencing is None:
            for connection in connections:
                for channel in self.relays:
                    if channel not in connection.sessions:
                        connection.open_session(self, channel)
        elif connections and self.relays:
            self._assign_exclusively(connections)

    def _assign_exclusively(self, connections: list[FrontEndConnection]) -> None:
        """Divide a sequence model's instances evenly among the front ends.

        Each instance goes to only one, since sequence ids and slots belong to one front end.
        """
        self._revoked = {c for c in self._revoked if c in self.relays and self.relays[c].sessions}
        kept = [channel for channel in self.relays if channel not in self._revoked]
        owned = {each: [c for c in kept if c in each.sessions] for each in connections}
        # This is how many each will have, once the revoked instances are assigned again.
        due = {connection: len(channels) for connection, channels in owned.items()}
        for channel in [*(c for c in kept if not self.relays[c].sessions), *self._revoked]:
            fewest = min(due, key=due.__getitem__)
            due[fewest] += 1
            if channel not in self._revoked:
                fewest.open_session(self, channel)
        while max(due.values()) > min(due.values()) + 1:
            most, fewest = max(due, key=due.__getitem__), min(due, key=due.__getitem__)
            due[most] -= 1
            due[fewest] += 1
            self._revoked.add(channel := owned[most].pop())
            most.mux.send(channel, messages.RevokeInstance())
        for connection in connections:
            if not due[connection]:
                reason = "its worker's instances all hold sequences for other front ends"
                connection.mux.send(self.channel, messages.Outage(reason))

    def _connections(self) -> list[FrontEndConnection]:
        return [each for each in self._catalog.connections if self.channel in each.accepted]
