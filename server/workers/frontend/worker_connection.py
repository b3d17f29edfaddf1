"""A front end's end of the link to one worker.

It registers the worker's models, attaches their instances to the scheduler, and drains them when
the worker stops.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack

import trio

from tercet.model_repo.instances.child_calls import ChildCallServer
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import LoadError
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.server.system.terminal import printable
from tercet.server.workers.frontend.registry import Entry, Registry
from tercet.server.workers.frontend.remote_instance import RemoteInstance
from tercet.server.workers.protocol import messages
from tercet.server.workers.protocol.frames import LinkError
from tercet.server.workers.protocol.multiplexer import Multiplexer
from tercet.server.workers.protocol.offers import spec_of

log = logging.getLogger("tercet")

_INSTANCES = ("tercet_remote_instances", "Instances that workers have attached")
_MAX_TEXT = 2000


class _Holding:
    """One model that the worker serves. This is a `Provider` to the registry."""

    entry: Entry
    is_leaving = False
    is_draining = False
    problem: str | None = None  # This is the worker's latest `Outage`.

    def __init__(self) -> None:
        self.places: dict[int, _Place] = {}

    @property
    def size(self) -> int:
        return len(self.places)

    @property
    def outage(self) -> str | None:
        if self.is_leaving:
            return "its last worker is stopping"
        return None if self.places else self.problem


class _Place:
    """One of the worker's instances, while it is attached to its model's scheduler."""

    def __init__(
        self,
        holding: _Holding,
        model: DynamicBatcher,
        instance: RemoteInstance,
        child_calls: ChildCallServer,
    ) -> None:
        self.holding = holding
        self.instance = instance
        self._stack = ExitStack()
        self._stack.callback(child_calls.abandon_all)
        self.state = self._stack.enter_context(model.attach(instance))
        instance.instance_state = child_calls.instance_state = self.state
        self.state.measured(*_INSTANCES, 1)

    async def drain(self) -> None:
        """Stop giving the instance work, and wait until it is idle or detached."""
        with trio.CancelScope() as scope:
            self._stack.callback(scope.cancel)
            if self.instance.is_attached:
                await self.state.drain().wait()

    def vacate(self) -> None:
        self.instance.is_attached = False
        self._stack.close()


class WorkerConnection:
    def __init__(
        self, registry: Registry, wire: Multiplexer[messages.FromWorker], peer: str
    ) -> None:
        self._registry = registry
        self._wire = wire
        self._name = self._peer = peer
        self._holdings: dict[int, _Holding] = {}
        self._places: dict[int, _Place] = {}
        self._visits: dict[int, ChildCallServer] = {}
        self._refusals: dict[int, str] = {}
        self._is_leaving = False

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            try:
                ending = await self._wire.run(self._handle)
            finally:
                lost = sum(len(place.state.job_ids) for place in self._places.values())
                self._close()
            self._nursery.cancel_scope.cancel()
        if self._is_leaving and not lost:
            log.info("worker %s has left", self._name)
        else:
            log.warning("lost worker %s, which had %d requests: %s", self._name, lost, ending)

    def _close(self) -> None:
        for place in self._places.values():
            place.state.cut_off = True
            place.state.drain()  # One instance's requeued jobs must not go to another here.
        for holding in self._holdings.values():
            holding.is_leaving = True
        for channel in list(self._places):
            self._unseat(channel)
        for child_calls in self._visits.values():
            child_calls.abandon_all()
        for holding in self._holdings.values():
            self._registry.let_go(holding.entry, holding)

    def _handle(self, channel: int, message: messages.FromWorker) -> None:
        if channel in self._places and isinstance(message, messages.FromInstance):
            self._places[channel].instance.report(message)
        elif channel not in self._visits:
            self._take_news(channel, message)
        elif isinstance(message, link.ChildCallMessage):
            self._visits[channel].handle(message)
        else:
            self._visits.pop(channel).abandon_all()

    def _take_news(self, channel: int, message: messages.FromWorker) -> None:
        match message:
            case messages.Hello(name):
                self._name = f"{_shown(name)} ({self._peer})"
            case messages.Offer():
                self._take_offer(channel, message)
            case messages.Visiting(model):
                _, self._visits[channel] = self._connect(channel, model, 0, lambda: None)
            case messages.Joined():
                self._attach(channel, message)
            case messages.Recall():
                self._nursery.start_soon(self._give_back, channel, self._place(channel))
            case messages.Gone(died):
                self._take_loss(self._unseat(channel).entry, died=died)
            case messages.Outage(reason):
                holding = self._holding(channel)
                holding.problem = _shown(reason)
                self._registry.review(holding.entry)
            case messages.Leaving():
                self._begin_leaving()
            case _:
                raise LinkError("it spoke of an instance that had not joined")

    def _holding(self, channel: int) -> _Holding:
        if channel not in self._holdings:
            raise LinkError("it spoke of a model that was not accepted")
        return self._holdings[channel]

    def _place(self, channel: int) -> _Place:
        if channel not in self._places:
            raise LinkError("it spoke of an instance that had not joined")
        return self._places[channel]

    def _take_offer(self, channel: int, offer: messages.Offer) -> None:
        if self._is_leaving or channel in self._holdings:
            return
        holding = _Holding()
        try:
            holding.entry = self._registry.hold(spec_of(offer), holding)
        except LoadError as error:
            if self._refusals.get(channel) != (reason := _shown(error)):
                log.error("refused a model of worker %s: %s", self._name, reason)
            self._refusals[channel] = reason
            self._wire.post(channel, messages.Refused(reason))
            return
        self._holdings[channel] = holding
        self._registry.review(holding.entry)
        self._wire.post(channel, messages.Accepted())
        spec = holding.entry.spec
        where = "" if offer.endpoint is None else f" at endpoint '{_shown(offer.endpoint)}'"
        log.info(
            "worker %s offers model '%s' version %d%s", self._name, spec.name, spec.version, where
        )

    def _connect(
        self, channel: int, model: str, slots: int, on_room: Callable[[], None]
    ) -> tuple[RemoteInstance, ChildCallServer]:
        instance = RemoteInstance(self._wire, channel, slots, on_room)
        control = self._registry.repository.control
        child_calls = ChildCallServer(control, model, instance.reply, self._nursery)
        instance.on_child_call = child_calls.handle
        return instance, child_calls

    def _attach(self, channel: int, joined: messages.Joined) -> None:
        holding = self._holding(joined.model)
        if (model := holding.entry.model) is None or joined.concurrency < 1:
            raise LinkError("it offered an instance that cannot exist")
        if channel in self._places:
            raise LinkError("it offered an instance twice")
        instance, calls = self._connect(
            channel, model.spec.name, joined.concurrency, model.dispatch
        )
        place = _Place(holding, model, instance, calls)
        self._places[channel] = holding.places[channel] = place
        holding.problem = None
        if holding.is_draining:
            place.state.drain()
        self._registry.review(holding.entry)

    def _unseat(self, channel: int) -> _Holding:
        place = self._place(channel)
        del self._places[channel], place.holding.places[channel]
        place.vacate()
        return place.holding

    def _take_loss(self, entry: Entry, *, died: bool) -> None:
        if died and entry.model is not None:
            entry.model.counters.restarts += 1
            log.warning("worker %s is replacing an instance of '%s'", self._name, entry.spec.name)
        self._registry.review(entry)

    async def _give_back(self, channel: int, place: _Place) -> None:
        await place.drain()
        if self._places.get(channel) is place:
            self._wire.post(channel, messages.Returned())

    def _begin_leaving(self) -> None:
        if self._is_leaving:
            return
        log.info("worker %s is leaving", self._name)
        self._is_leaving = True
        for holding in self._holdings.values():
            holding.is_leaving = True
        for holding in self._holdings.values():
            self._registry.review(holding.entry)
        self._nursery.start_soon(self._see_off)

    async def _see_off(self) -> None:
        # A model that no other worker serves is drained last, since this worker's other models may
        # still call it. A Python program does not declare which models it calls.
        for step in (self._hand_over, self._drain):
            async with trio.open_nursery() as nursery:
                for holding in self._holdings.values():
                    nursery.start_soon(step, holding)
        self._wire.close("it has finished its work")

    async def _hand_over(self, holding: _Holding) -> None:
        if (model := holding.entry.model) is not None and not holding.entry.is_staffed:
            # No other worker can take what has been accepted, so this one serves it all.
            await self._registry.wait_for_callers(model)
        else:
            await self._drain(holding)

    async def _drain(self, holding: _Holding) -> None:
        holding.is_draining = True
        for place in holding.places.values():
            place.state.drain()
        while busy := [place for place in holding.places.values() if not place.state.idle]:
            await busy[0].drain()


def _shown(text: object) -> str:
    return printable(str(text)[:_MAX_TEXT], keep="")
