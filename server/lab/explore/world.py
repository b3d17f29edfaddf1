"""The real engine, and all that is outside it: callers, instances, faults and the clock."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import trio

from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.scheduler.engine import Engine, open_engine
from tercet.scheduler.exception_groups import unwrap_group
from tercet.scheduler.model import Model
from tercet.scheduler.runtime import Limits
from tercet.scheduler.statistics import Cause
from tercet.server.lab.explore.callers import CALLERS_WINDOW, CallersRequest
from tercet.server.lab.explore.instance import Action, SteppedInstance
from tercet.server.lab.explore.judge import Judge
from tercet.server.lab.explore.scenario import SLOW_READER_TIMEOUT, Fault, Setup
from tercet.server.lab.trace.invariants import Invariant


class World:
    engine: Engine
    nursery: trio.Nursery  # The readers of calls run here.

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.judge = Judge(CALLERS_WINDOW)
        self.judge.world = self
        self.models: list[Model] = []
        self.serving: list[SteppedInstance] = []
        self.requests: list[CallersRequest] = []
        self.error: BaseException | None = None  # What the scheduler raised.
        self.has_stopped = False
        self.noticed = False
        self._restarts: list[DynamicBatcher] = []  # Each entry stands for one missing instance.
        self._unspent = list(range(len(setup.scenario.faults)))
        for index, caller in enumerate(setup.scenario.callers):
            for turn in range(caller.sequence_length):
                self.requests.append(CallersRequest(self, index, turn, self.requests))

    async def run(self) -> None:
        """Keep the engine open until this task is cancelled."""
        limits = Limits(slow_reader_timeout=SLOW_READER_TIMEOUT)
        with self._keeping_errors():
            async with open_engine(limits, record=self.judge.record) as self.engine:
                # An engine that has failed may never close, and the cancel that then ends it
                # would replace an exception that is on its way out.
                with self._keeping_errors():
                    async with trio.open_nursery() as self.nursery:
                        await self._serve()

    async def _serve(self) -> None:
        try:
            for name in self.setup.specs:
                self._load(name)
            await trio.sleep_forever()
        finally:
            self.has_stopped = True
            for instance in self.serving:  # Or the collector would, in a later run.
                with suppress(Exception):
                    instance.detach(is_fault=False)

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except* Exception as group:
            self.error = self.error or unwrap_group(group, first=True)

    def notice(self) -> None:
        self.noticed = True

    def excuse(self, requests: list[str]) -> None:
        for request in self.requests:
            if request.name in requests and request.outcome is None:
                request.fair_causes.add(Cause.ERROR)

    @property
    def next_deadline(self) -> float:
        """The earliest deadline ahead, of a request that is not yet answered."""
        now = trio.current_time()
        calls = [request.call for request in self.requests if request.call]
        ahead = [call.deadline for call in calls if call.cause is None and call.deadline > now]
        return min(ahead, default=math.inf)

    def actions(self) -> Iterator[Action]:
        """List the outside events that could happen now, except the clock's."""
        is_over = not self.judge.live and all(request.arrived for request in self.requests)
        faults = {self.setup.scenario.faults[i]: i for i in self._unspent if not is_over}
        for request in self.requests:
            yield from request.actions()
        for instance in self.serving:
            error = faults.get(Fault("error", instance.spec.name)) if faults else None
            may_fail = None if error is None else partial(self._unspent.remove, error)
            yield from instance.actions(may_fail=may_fail)
            if instance.leaving:
                yield Action(f"{instance.name} exits", partial(self._lose, instance, "exit"), True)
        for model in dict.fromkeys(self._restarts):
            old = "" if model.retired_at is None else f" (load {self.models.index(model)})"
            name = f"an instance of {model.spec.name}{old} restarts"
            yield Action(name, partial(self._restart, model), True)
        for fault, index in faults.items():
            for name, happen, _ in self._fault_actions(fault):
                yield Action(name, partial(self._spend, index, happen), False)

    def check_end(self) -> None:
        """Nothing more is sure to happen, so no request may be left."""
        for instance in self.serving:
            if instance.spec.cancel_grace is not None:
                stuck = any(work.started and work.cancelled for work in instance.works.values())
                problem = f"{instance.name} ignores a cancel, and is never stopped"
                self.judge.expect(not stuck, Invariant.ENFORCEMENT, problem)
        self.judge.check_end()
        for request in self.requests:
            call = request.call
            is_waiting = call is not None and not call.responses.unread
            self.judge.expect(not is_waiting, Invariant.PROGRESS, f"{request.name} got no answer")

    def _fault_actions(self, fault: Fault) -> Iterator[Action]:
        if fault.kind == "shutdown":
            yield Action("the server shuts down", self._shut_down, False)
        elif fault.kind == "reload":
            assert fault.model is not None
            yield Action(f"{fault.model} is reloaded", partial(self._reload, fault.model), False)
        for each in self.serving:
            if each.spec.name != fault.model or each.leaving or each.model.closed.is_set():
                continue
            if fault.kind == "crash":
                yield Action(f"{each.name} crashes", partial(self._lose, each, "crash"), False)
            elif fault.kind == "partition":
                yield Action(f"{each.name} is cut off", partial(self._lose, each, "cut"), False)
            elif fault.kind == "drain" and not each.state.draining:
                yield Action(f"{each.name} drains", partial(self._drain, each), False)

    def _spend(self, index: int, happen: Callable[[], object]) -> None:
        self._unspent.remove(index)
        happen()

    def _load(self, name: str) -> None:
        spec = self.setup.specs[name]
        if spec.steps:
            self.models.append(self.engine.add_ensemble(spec))
        else:
            self.models.append(model := self.engine.add_model(spec))
            self.serving += [SteppedInstance(self, model) for _ in range(spec.instances)]

    def _reload(self, name: str) -> None:
        """Replace the model, and then each ensemble that contains it."""
        replaced = {name}
        for each, spec in self.setup.specs.items():
            if each == name or any(step.model in replaced for step in spec.steps):
                replaced.add(each)
                self._load(each)

    def _lose(self, instance: SteppedInstance, how: str) -> None:
        if instance.spec.sequencing and not instance.state.draining:  # Its sequences end with it.
            self.excuse([request.name for request in self.requests if request.in_sequence])
        self.serving.remove(instance)
        self._restarts.append(instance.model)
        instance.detach(is_fault=how != "exit", cut_off=how == "cut")

    def _restart(self, model: DynamicBatcher) -> None:
        self._restarts.remove(model)
        self.serving.append(SteppedInstance(self, model))

    def _drain(self, instance: SteppedInstance) -> None:
        async def let_go(drained: trio.Event) -> None:
            await drained.wait()
            instance.terminate()

        self.nursery.start_soon(let_go, instance.state.drain())

    def _shut_down(self) -> None:
        for request in self.requests:
            if request.outcome is None:
                request.fair_causes.add(Cause.SHUTDOWN)
        self.engine.shut_down()
