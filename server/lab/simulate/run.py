"""Runs one simulation: the real engine under the mock clock, with simulated callers."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import trio
from trio.testing import MockClock, wait_all_tasks_blocked

from tercet.scheduler.call import Call
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.scheduler.engine import Engine, open_engine
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.events import Event, Kind
from tercet.scheduler.messages import Parameters, Request
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.statistics import Cause
from tercet.server.lab.determinism import deterministic
from tercet.server.lab.simulate.replay import Replay, ReplayedWorkload
from tercet.server.lab.simulate.scenario import Crash, Reload
from tercet.server.lab.simulate.setup import Setup, sequencings
from tercet.server.lab.simulate.timed import TimedInstance
from tercet.server.lab.simulate.workload import Arrival, Workload, blobs
from tercet.server.lab.trace.measures import Latencies, Measures
from tercet.server.settings.policies import ORDERS, POLICIES, Order, Policy

MAX_DRAIN = 3600  # The engine is shut down this many seconds after the last arrival.


@dataclass(frozen=True, slots=True)
class Variant:
    policy: Policy = POLICIES["structured"]
    order: Order = ORDERS["fifo"]
    load: float = 1


SERVED = Variant(Policy("served"), Order(""))  # This stands for what a log itself shows.


@dataclass(slots=True)
class Result:
    duration: float
    offered: int = 0
    cached: int = 0  # These callers of a log were answered from the cache, and skip the engine.
    # This has the callers who got a whole answer in time.
    latency: Latencies = field(default_factory=Latencies)
    measures: Measures = field(default_factory=Measures)
    events: Counter[Kind] = field(default_factory=Counter)
    drained: bool = False

    @property
    def goodput(self) -> float:
        return self.latency.count / self.duration


def simulate(
    setup: Setup | Replay,
    seed: int,
    variant: Variant,
    record: Callable[[Event], object] | None = None,
) -> Result:
    """Run a scenario once. Raises what `record` raises, and `LoadError` if a plug-in fails."""
    run = _Run(setup, seed, variant, record)
    with deterministic(seed):
        trio.run(run.main, clock=MockClock(autojump_threshold=0))
    if run.error is not None:
        raise run.error
    return run.result


def served(replay: Replay) -> Result:
    """Measure a log as a run is measured."""
    result = Result(replay.scenario.duration_s, len(replay.requests), drained=True)
    result.measures = replay.recording.measures
    for request in replay.requests:
        if request.cause is Cause.DONE and request.left is None:
            result.latency.add(request.answered - request.admitted)
    return result


class _Run:
    def __init__(
        self,
        setup: Setup | Replay,
        seed: int,
        variant: Variant,
        record: Callable[[Event], object] | None,
    ) -> None:
        self._workload = (
            ReplayedWorkload(setup, seed, variant.load)
            if isinstance(setup, Replay)
            else Workload(setup, seed, variant.load)
        )
        self.result = Result(self._workload.duration)
        self.error: Exception | None = None
        self._setup = setup
        self._variant = variant
        self._listener = record
        self._policy = variant.policy.start(self._fail)
        self._order = variant.order.start(self._fail)
        self._instances: dict[tuple[str, int], TimedInstance] = {}
        self._sequencings = {name: sequencings(setup.specs, name) for name in setup.specs}
        self._scope = trio.CancelScope()
        self._released = trio.Event()

    async def main(self) -> None:
        async with (
            open_engine(
                record=self._record,
                cancel_policy=self._policy,
                queue_order=self._order,
            ) as engine,
            trio.open_nursery() as instances,
        ):
            self._start_models(engine, instances)
            instances.start_soon(self._cut_short, engine)
            await wait_all_tasks_blocked()
            with self._scope:
                async with trio.open_nursery() as callers:
                    for arrival in self._workload.arrivals():
                        await trio.sleep_until(arrival.time)
                        self.result.offered += 1
                        number = self.result.offered
                        if arrival.cached:
                            self.result.cached += 1
                            self.result.latency.add(0)
                        elif call := self._send(engine, arrival, number, 0):
                            callers.start_soon(self._wait, engine, call, arrival, number)
                # Work that outlives its caller is what is being measured, so it runs to its end.
                while self.result.events[Kind.ADMITTED] > self.result.events[Kind.RELEASED]:
                    self._released = trio.Event()
                    await self._released.wait()
                self.result.drained = not self._scope.cancel_called
            engine.shut_down()
            instances.cancel_scope.cancel()

    async def _cut_short(self, engine: Engine) -> None:
        await trio.sleep_until(self.result.duration + MAX_DRAIN)
        engine.shut_down()
        self._scope.cancel()

    def _start_models(self, engine: Engine, nursery: trio.Nursery) -> None:
        scenario = self._setup.scenario
        for spec in self._setup.specs.values():
            if spec.steps:
                engine.add_ensemble(spec)
                continue
            grace = spec.cancel_grace
            if not self._variant.policy.enforces:
                grace = None
            elif grace is None:
                grace = scenario.cancel_grace_ms / 1000
            self._load(engine, replace(spec, cancel_grace=grace), nursery)
        for fault in scenario.faults:
            if isinstance(fault, Crash):
                nursery.start_soon(self._crash, fault)
            elif isinstance(fault, Reload):
                nursery.start_soon(self._reload, engine, fault, nursery)

    def _load(self, engine: Engine, spec: ModelSpec, nursery: trio.Nursery) -> None:
        model = engine.add_model(spec)
        for index in range(spec.instances):
            nursery.start_soon(self._supervise, engine, model, index)

    async def _reload(self, engine: Engine, fault: Reload, nursery: trio.Nursery) -> None:
        """The old instances serve while the new ones start, and then finish what they have."""
        await trio.sleep_until(fault.at_s + self._setup.models[fault.model].restart_ms / 1000)
        self._load(engine, engine.model(fault.model).spec, nursery)
        replaced = {fault.model}
        for name, spec in self._setup.specs.items():
            if any(step.model in replaced for step in spec.steps):
                engine.add_ensemble(spec)
                replaced.add(name)

    async def _supervise(self, engine: Engine, batcher: DynamicBatcher, index: int) -> None:
        model = self._setup.models[batcher.spec.name]
        while not batcher.closed.is_set():
            instance = TimedInstance(batcher.spec, model, self._workload, engine)
            if batcher.retired_at is None:
                self._instances[model.name, index] = instance
            await instance.run(batcher)
            await trio.sleep(model.restart_ms / 1000)

    async def _crash(self, fault: Crash) -> None:
        await trio.sleep_until(max(fault.at_s, 1e-9))  # The instances must start first.
        if instance := self._instances.get((fault.model, fault.instance)):
            instance.terminate()

    def _send(self, engine: Engine, arrival: Arrival, number: int, turn: int) -> Call | None:
        """Send request `turn` of caller `number`. Return None if it is refused at admission."""
        callers = arrival.callers
        model = engine.model(callers.model)
        parameters: Parameters = {"priority": callers.priority} if callers.priority else {}
        if rules := self._sequencings[callers.model]:
            parameters["sequence_id"] = str(number) if rules[0].id_type == "BYTES" else number
            parameters["sequence_start"] = turn == 0
            parameters["sequence_end"] = turn == callers.sequence_length - 1
        request = Request(blobs(model.spec.inputs, callers.input_bytes), (), arrival.id, parameters)
        told = callers.sends_deadline and self._variant.policy.sees_deadlines
        deadline = arrival.time + (arrival.timeout if told else arrival.deadline)
        try:
            return engine.infer(model, request, deadline)
        except InferenceError:
            return None

    async def _wait(self, engine: Engine, call: Call, arrival: Arrival, number: int) -> None:
        limit = arrival.time + arrival.timeout
        for turn in range(1, arrival.callers.sequence_length):
            if not await self._read(call, arrival):
                return
            await trio.sleep_until(min(limit, trio.current_time() + arrival.callers.read_ms / 1000))
            if trio.current_time() >= limit:
                return
            if (following := self._send(engine, arrival, number, turn)) is None:
                return
            call = following
        if await self._read(call, arrival):
            self.result.latency.add(trio.current_time() - arrival.time + arrival.overhead)

    async def _read(self, call: Call, arrival: Arrival) -> bool:
        """Read a call, and return whether the whole answer came in time."""
        limit = arrival.time + arrival.timeout
        # A caller is answered by the deadline that it sent. Leaving too would race with that.
        with call, trio.move_on_at(limit if limit < call.deadline else math.inf):
            async for response in call:
                if response.error is not None:
                    return False
                if not response.final and arrival.callers.read_ms:
                    await trio.sleep(arrival.callers.read_ms / 1000)
            return trio.current_time() <= limit
        return False

    def _record(self, event: Event) -> None:
        self.result.events[event.event] += 1
        self.result.measures.feed(event)
        if event.event is Kind.RELEASED:
            self._released.set()
        if self._listener is not None and self.error is None:
            try:
                self._listener(event)
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.error = self.error or error
        self._scope.cancel()
