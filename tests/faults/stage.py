"""Play a script on the real engine, under the mock clock, and judge it by every invariant.

A script is a list of steps, each the name of a method of `Stage` and its arguments. With one seed
it always has one history. After its last step the engine runs on until all is released, or hangs.
"""

import math
from typing import NamedTuple

import trio
from trio.testing import MockClock

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Request
from tercet.scheduler.policies import AdaptiveOrder
from tercet.scheduler.statistics import Cause
from tercet.server.lab.determinism import deterministic
from tercet.server.lab.explore.judge import own_requests
from tests.faults.judge import ScriptJudge
from tests.faults.repositories import TICK, Repository
from tests.support.sim import in_sequence, open_world

_SLOW_READER = 16 * TICK
_SILENCE = 64 * TICK  # Longer than any model, or any limit, goes without an event.


class Setting(NamedTuple):
    repository: Repository
    seed: int = 0
    max_requests: int = 100
    adaptive: bool = False
    in_callers_task: bool = False


class Caller:
    def __init__(self, call, owed):
        self.call = call
        self.parameters = call.request.parameters
        self.owed = owed  # None in a sequence, where it depends on what became of the others.
        self.responses = []
        self.fair_causes = {Cause.DONE}  # Each step that could end it otherwise adds its own.
        self.left = False
        self._allowance = math.inf
        self._allowed = trio.Event()
        self._reading = trio.CancelScope()

    def allow(self, count):
        self._allowance = count
        self._allowed.set()
        if count != math.inf:
            self.fair_causes.add(Cause.SLOW_READER)

    def leave(self):
        self.left = True
        self.fair_causes.add(Cause.CLIENT_LEFT)
        self._reading.cancel()
        self.call.__exit__()

    async def read(self):
        with self._reading:
            while not (self.responses and self.responses[-1].final):
                while self._allowance <= 0 and self.call.has_task:  # Or it must read at once.
                    self._allowed = trio.Event()
                    await self._allowed.wait()
                self._allowance -= 1
                self.responses.append(await anext(self.call))


class Stage(trio.abc.Instrument):
    def __init__(self, setting):
        self.callers = []
        self.judge = ScriptJudge(setting, self.callers)
        self.missed = []  # Steps whose checkpoint never came.
        self._armed = []
        self._repository = setting.repository
        self._setting = setting
        self._checkpoints = 0
        self._stopping = False

    async def perform(self, script):
        setting = self._setting
        limits = {"slow_reader_timeout": _SLOW_READER, "max_requests": setting.max_requests}
        limits["resources"] = {}
        order = AdaptiveOrder() if setting.adaptive else None
        async with (
            open_world(limits, record=self.judge.record, queue_order=order) as self._world,
            trio.open_nursery() as self._nursery,
        ):
            self.judge.world = self._world
            self._world.child_parameters = {f"{model}.count": 1 for model in "abc"}
            self._repository.add_to(self._world)
            await trio.testing.wait_all_tasks_blocked()
            for name, *arguments in script:
                if (waiting := getattr(self, name)(*arguments)) is not None:
                    await waiting
                self.judge.check_state()
            await self._run_out()
            self.judge.check_end()
            # A step that a faulty cancel has missed would keep the engine from closing.
            for call in [call for model in self._world.models for call in model.live]:
                call.fail("the script is over", Code.INTERNAL)
            self._nursery.cancel_scope.cancel()

    # The steps.

    def submit(self, model, count=1, trouble=(), deadline=None):
        """`deadline` is in ticks from now."""
        trouble = dict(trouble)
        callees = [value for key, value in trouble.items() if key.endswith((".calls", ".cleans"))]
        if not all(map(self._world.engine.versions, [model, *callees])):
            return
        name, count = f"r{len(self.callers)}", self._repository.affordable(model, count)
        parameters = trouble | {f"{model}.count": count for model in "abc"}
        if deadline is not None:
            parameters["deadline_ms"] = deadline * TICK * 1000
        home = self._world.engine.model(model).model_for(Request([], parameters=parameters))
        due = not self._stopping and len(own_requests(home)) < self._setting.max_requests
        try:
            inline = self._setting.in_callers_task
            call = self._world.call(model, name, parameters, in_callers_task=inline)
        except InferenceError:
            call = None
        self.judge.check_admission(name, admitted=call is not None, due=due)
        if call is not None:
            owed = self._repository.owed(model, [name], count, trouble)
            caller = Caller(call, None if "sequence_id" in trouble else owed)
            if deadline is not None:
                caller.fair_causes.add(Cause.DEADLINE)
            if self._repository.may_refuse or any(key.endswith(".fail") for key in parameters):
                caller.fair_causes.add(Cause.ERROR)
            if self._repository.joins_unequal_streams(model, count):
                caller.fair_causes = caller.fair_causes - {Cause.DONE} | {Cause.ERROR}
            self.callers.append(caller)
            self._nursery.start_soon(caller.read)

    def converse(self, model, sequence, flags, trouble=(), deadline=None):
        """Submit a request for each of the flags. Each model has ids of its own."""
        for each in flags:
            self.submit(model, 1, in_sequence(f"{model}{sequence}", each) | dict(trouble), deadline)

    def read(self, index, count=math.inf):
        """Read so many more responses, and then stall."""
        for caller in self._pick(index):
            caller.allow(count)

    def stall(self, index):
        self.read(index, 0)

    def cancel(self, index):
        for caller in self._pick(index):
            caller.leave()
            if caller.call.cause is not Cause.ERROR:  # A sequence's step outlives an error.
                self._world.note("left", "", caller.call.request.id)

    def crash(self, model):
        for instance in self._oldest(model):
            instance.terminate()
            self._world.note("crash", model, "")

    def join(self, model):
        self._world.join(model)

    def leave(self, model):
        """The newest instance drains. One of the model's own is then restarted."""
        for instance in self._instances(model)[-1:]:
            self._world.leave(instance)

    def partition(self, model, ticks=3):
        """The oldest instance is silent for so long, and is then dropped."""
        for instance in self._oldest(model):
            self._world.partition(instance, ticks * TICK)
            self._world.note("crash", model, "")

    def reload(self, model):
        if self._world.engine.versions(model):
            self._world.reload(model)

    def shut_down(self):
        self._stopping = True
        for caller in self.callers:
            caller.fair_causes.add(Cause.SHUTDOWN)
            self._world.note("left", "", caller.call.request.id)
        self._world.engine.shut_down()

    async def wait(self, ticks):
        await trio.sleep(ticks * TICK)

    async def settle(self):
        await trio.testing.wait_all_tasks_blocked()

    async def reach_deadline(self):
        now = trio.current_time()
        ahead = [c.call.deadline for c in self.callers if now < c.call.deadline < math.inf]
        await trio.sleep_until(min(ahead, default=now))

    def after(self, checkpoints, *step):
        """Take a step once tasks, whichever they are, have come to so many more checkpoints."""
        self._armed.append((self._checkpoints + checkpoints, step))

    def after_task_step(self, task):
        self._checkpoints += 1
        while self._armed and (due := min(self._armed, key=lambda a: a[0]))[0] <= self._checkpoints:
            self._armed.remove(due)
            name, *arguments = due[1]
            try:
                getattr(self, name)(*arguments)
                self.judge.check_state()
            except Exception as error:  # Trio would only log it.
                self.judge.problems.append(f"crash: {error!r}")

    def _instances(self, model):
        return [instance for instance in self._world.serving if instance.spec.name == model]

    def _oldest(self, model):
        return self._instances(model)[:1]

    def _pick(self, index):
        return [self.callers[index % len(self.callers)]] if self.callers else []

    async def _run_out(self):
        """Readers that have stalled stay so, since nobody else may depend on their return."""
        seen = None
        while self.judge.live and seen != len(self.judge.events) and not self.judge.problems:
            seen = len(self.judge.events)
            await trio.sleep(_SILENCE)
            self.judge.check_state()
        self.missed, self._armed = self._armed, []
        if any(model.retired_at is not None for model in self._world.models):
            await trio.sleep(_SILENCE)  # An old version stays until its sequences time out.
        if not self.judge.live:
            for caller in self.callers:
                caller.allow(math.inf)
            await trio.testing.wait_all_tasks_blocked()


def play(setting, script):
    """Raises `AssertionError`, whose message begins with the name of the broken invariant."""
    stage = Stage(setting)
    with deterministic(setting.seed):
        trio.run(stage.perform, script, clock=MockClock(autojump_threshold=0), instruments=[stage])
    if stage.judge.problems:
        raise AssertionError(stage.judge.problems[0])
    return stage
