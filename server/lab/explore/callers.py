"""A caller's request: it arrives, is read and may be left. Its outcome is then judged."""

import math
from collections.abc import Iterator

import trio

from tercet.scheduler.call import Call
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Parameters, Request, Response
from tercet.scheduler.statistics import Cause
from tercet.server.lab.explore.answers import owed_answers, tensors, texts_of
from tercet.server.lab.explore.instance import Action, Surroundings
from tercet.server.lab.simulate.setup import sequencings
from tercet.server.lab.trace.invariants import Invariant

# A server's window is larger. With this one, the shortest stream already waits for its reader.
CALLERS_WINDOW = 1
REFUSED = "refused"


class CallersRequest:
    arrived = False
    outcome: str | None = None
    received = 0
    call: Call | None = None  # It is dropped with the outcome, so that more states are alike.
    _scope: trio.CancelScope | None = None
    _may_read: trio.Event | None = None

    def __init__(self, world: Surroundings, index: int, turn: int, before: "list[CallersRequest]"):
        """It is request `turn` of caller `index`, and `before` are all the earlier requests."""
        self.name = f"r{len(before)}"
        self.fair_causes = {Cause.DONE}  # Each event that could end it otherwise adds its own.
        self._world, self._index, self._turn = world, index, turn
        self._earlier = before[len(before) - turn :]  # These are of its own sequence.
        # Callers that are alike arrive in the file's order, since any other is a mirror image.
        callers = world.setup.scenario.callers
        alike = [r for r in before if not r._turn and callers[r._index] == callers[index]]
        self._follows = next(reversed(self._earlier or alike), None)

    @property
    def in_sequence(self) -> bool:
        setup = self._world.setup
        return bool(sequencings(setup.specs, setup.scenario.callers[self._index].model))

    def actions(self) -> Iterator[Action]:
        if not self.arrived and (self._follows is None or self._follows.arrived):
            yield Action(f"{self.name} arrives", self._arrive, False)
        if self._scope is None or self._scope.cancel_called:
            return
        if self._world.setup.scenario.callers[self._index].may_leave:
            yield Action(f"the caller of {self.name} leaves", self._leave, False)
        gate = self._may_read
        if gate is not None and not gate.is_set() and self.call and self.call.responses.unread:
            yield Action(f"the caller of {self.name} reads", gate.set, False)

    def check_idle(self) -> None:
        """No task can run, so the scheduler has had its chance to notice a deadline or a cancel."""
        if self.call is not None and self.call.cause is None:
            self._expect(not self.call.overdue, Invariant.PROGRESS, "is past its deadline")
            self._expect(Cause.CLIENT_LEFT not in self.fair_causes, Invariant.REACH, "was left")

    def _arrive(self) -> None:
        world, self.arrived = self._world, True
        caller = world.setup.scenario.callers[self._index]
        parameters: Parameters = {}
        if rules := sequencings(world.setup.specs, caller.model):
            number = self._index + 1
            parameters = {
                "sequence_id": str(number) if rules[0].id_type == "BYTES" else number,
                "sequence_start": self._turn == 0,
                "sequence_end": self._turn == caller.sequence_length - 1,
                "turn": self._turn,
            }
        model, deadline = world.engine.model(caller.model), math.inf
        if caller.deadline_ms is not None:
            deadline = trio.current_time() + caller.deadline_ms / 1000
        if caller.reads_slowly:
            self.fair_causes.add(Cause.SLOW_READER)
        inputs = tensors(dict.fromkeys(model.spec.inputs, self.name))
        request = Request(inputs, (), self.name, parameters)
        try:
            self.call = world.engine.infer(
                model, request, deadline, in_callers_task=True, window=CALLERS_WINDOW
            )
        except InferenceError as error:
            is_fair = Cause.SHUTDOWN in self.fair_causes
            self._expect(is_fair, Invariant.HONEST_CAPACITY, f"was refused: {error.message}")
            self._end(REFUSED)
        else:
            self._scope = trio.CancelScope()
            world.nursery.start_soon(self._read, self.call, self._scope)

    def _leave(self) -> None:
        """As a port does at a hang-up, cancel only the scope of the task that reads."""
        assert self._scope is not None
        self.fair_causes.add(Cause.CLIENT_LEFT)
        self._scope.cancel()

    async def _read(self, call: Call, scope: trio.CancelScope) -> None:
        final = None
        with call, scope:
            while final is None:
                if self._world.setup.scenario.callers[self._index].reads_slowly:
                    self._may_read = trio.Event()
                    await self._may_read.wait()
                final = self._receive(await anext(call))
        self._check_outcome(call, final)
        self._end(str(call.cause))

    def _receive(self, response: Response) -> Response | None:
        """Check a response's values, and return it if it is the final one."""
        if response.outputs:
            found, owed = (
                texts_of(response.outputs),
                self._owed()[self.received : self.received + 1],
            )
            self._expect([found] == owed, Invariant.ISOLATION, f"got {found}, not {owed}")
            self.received += 1
        return response if response.final else None

    def _owed(self) -> list[dict[str, str]]:
        setup = self._world.setup
        lengths = {name: model.responses for name, model in setup.models.items()}
        model = setup.scenario.callers[self._index].model
        return owed_answers(setup.specs, lengths, model, self.name)

    def _check_outcome(self, call: Call, final: Response | None) -> None:
        cause, unread = call.cause, call.responses.unread
        error = (final or (unread[-1] if unread else Response())).error
        is_fair = cause in self.fair_causes or (cause is Cause.ERROR and self._excuses(error or ""))
        if cause is Cause.DEADLINE:
            is_fair = call.overdue or "shed" in (error or "")
        if any(earlier._cause not in (None, Cause.DONE) for earlier in self._earlier):
            is_fair |= cause in (Cause.SEQUENCE_ENDED, Cause.ERROR)
        self._expect(is_fair, Invariant.ISOLATION, f"ended as '{cause}': {error}")
        if cause is Cause.DONE:
            is_sound = all(e._cause in (None, Cause.DONE, Cause.ERROR) for e in self._earlier)
            self._expect(is_sound, Invariant.ISOLATION, "went on after its sequence was cancelled")
        if final is not None:
            agrees = (error is None) == (cause is Cause.DONE)
            self._expect(agrees, Invariant.ONE_OUTCOME, f"is '{cause}', and got the error {error}")
            is_whole = cause is not Cause.DONE or self.received == len(self._owed())
            self._expect(is_whole, Invariant.ISOLATION, "is done, and lacks responses")

    @property
    def _cause(self) -> str | None:
        return self.outcome if self.call is None else self.call.cause

    def _excuses(self, error: str) -> bool:
        """Whether the scenario's own limits, or a cycle in it, account for the error."""
        setup = self._world.setup
        fair = ["wait for each other", "are nested more than"] if setup.has_cycle else []
        if any(spec.batching and spec.batching.has_policies for spec in setup.specs.values()):
            fair += ["Exceeds maximum queue size", "Request timeout expired"]
        rules = sequencings(setup.specs, setup.scenario.callers[self._index].model)
        if any(trio.current_time() >= each.idle for each in rules):
            fair.append("it was idle for longer")
        return any(words in error for words in fair)

    def _end(self, outcome: str) -> None:
        self.outcome = outcome
        self.call = self._scope = self._may_read = None
        self.fair_causes.clear()

    def _expect(self, holds: bool, invariant: Invariant, problem: str) -> None:
        self._world.judge.expect(holds, invariant, f"{self.name} {problem}")
