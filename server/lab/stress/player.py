"""Play one scenario against the server, and judge all that comes back."""

import math
import secrets
from collections import Counter
from collections.abc import Callable
from itertools import count

import trio

from tercet.server.client.answers import Answer, Broken, Malformed, Refused
from tercet.server.lab.stress.client import Ask, Client, Target
from tercet.server.lab.stress.judge import Fault, Kind, Outcome, check_answer, judge_refusal
from tercet.server.lab.stress.leftovers import Leftovers, Unseen
from tercet.server.lab.stress.scenario import LEAVING, SLOW_READS, Caller, Manner, Scenario

_MOST_RESPONSES = 1000  # A stream may be endless, so after these its reader leaves.
_POLL = 0.01


class Trials:
    """Each method may run in a different Trio run."""

    def __init__(self, client: Client, target: Target, timeout: float, canary: Caller) -> None:
        self.target = target
        self.timeout = timeout
        self.canary = canary  # The plainest request, which a healthy server answers.
        self.outcomes: Counter[Outcome] = Counter()
        self.elements = 0  # In all the responses so far.
        self.longest_wait = 0.0  # For any response so far.
        self.last_rejection = ""
        self.leftovers: Leftovers | None = None
        self.unseen = ""  # Why there is no `leftovers`.
        self.on_progress: Callable[[], None] = lambda: None
        self._client = client
        self._prefix = f"stress-{secrets.token_hex(3)}-"
        self._numbers = count(1)
        self._restarts = math.inf  # Until they are first read.

    async def play(self, scenario: Scenario, seconds: float = math.inf) -> Fault | None:
        """After `seconds` the callers leave, at the next response: silence may yet be a hang."""
        end = trio.current_time() + seconds
        fault = await self.call(scenario, end)
        if fault is None and any(caller.manner in LEAVING for caller in scenario):
            # What a hang-up breaks shows only afterwards. This also lets abandoned work drain.
            fault = await self._check_released()
            if fault is None and (fault := await self.call((self.canary,), end)):
                detail = f"{fault.detail} (for a plain request, after this scenario)"
                fault = Fault(fault.kind, detail)
            fault = fault or await self.check_restarts()
        return fault

    async def is_well(self) -> bool:
        fault = await self.call((self.canary,)) or await self._check_released()
        await self.check_restarts()  # Those so far are not the next scenario's doing.
        return fault is None

    async def finish(self) -> Fault | None:
        return await self._check_released() or await self.check_restarts()

    async def check_restarts(self) -> Fault | None:
        """Tercet replaces a process that dies, which callers who have left cannot see."""
        before = self._restarts
        try:
            if self.leftovers is not None:
                self._restarts = await self.leftovers.restarts(self.target.lasting)
        except Unseen as error:
            self.leftovers, self.unseen = None, str(error)
        if self._restarts > before:
            return Fault(
                Kind.CRASH, "a model's process died and was replaced; see the server's log"
            )
        return None

    async def call(self, scenario: Scenario, end: float = math.inf) -> Fault | None:
        """Run the callers, with none of the checks that `play` makes afterwards."""
        faults: list[Fault] = []
        silence = trio.CancelScope(relative_deadline=self.timeout)

        def heard() -> None:
            # Callers wait behind one another, so only silence towards all of them is a hang.
            waited = self.timeout - (silence.deadline - trio.current_time())
            self.longest_wait = max(self.longest_wait, waited)
            silence.deadline = trio.current_time() + self.timeout
            if trio.current_time() >= end:
                nursery.cancel_scope.cancel()

        async def run(caller: Caller) -> None:
            try:
                self.outcomes[await self._ask(caller, heard)] += 1
            except Fault as fault:
                faults.append(fault)
                nursery.cancel_scope.cancel()

        async def tick() -> None:
            while True:
                self.on_progress()
                await trio.sleep(0.2)

        async with trio.open_nursery() as ticker:
            ticker.start_soon(tick)
            with silence:
                async with trio.open_nursery() as nursery:
                    for caller in scenario:
                        nursery.start_soon(run, caller)
            ticker.cancel_scope.cancel()
        if silence.cancelled_caught:
            faults.append(Fault(Kind.HANG, f"no response for {self.timeout:g} s (--timeout)"))
        return faults[0] if faults else None

    async def _ask(self, caller: Caller, heard: Callable[[], None]) -> Outcome:
        number = next(self._numbers)
        request_id, responses = f"{self._prefix}{number}", 0
        pauses = [caller.ms / 1000] * SLOW_READS if caller.manner is Manner.READ_SLOWLY else []
        patience = trio.CancelScope()
        if caller.manner is Manner.HANG_UP:
            patience.relative_deadline = caller.ms / 1000
        elif caller.manner is Manner.DEADLINE and not self.target.is_tercet:
            # Over HTTP only Tercet can be told of it. Over gRPC the deadline comes first.
            patience.relative_deadline = 2 * caller.ms / 1000

        def on_answer(answer: Answer) -> None:
            nonlocal responses
            check_answer(self.target, caller, request_id, answer)
            responses += 1
            self.elements += sum(math.prod(o.shape or [len(o.data)]) for o in answer.outputs)
            heard()
            if responses == _MOST_RESPONSES:
                patience.cancel()

        async def before_read() -> None:
            await trio.sleep(pauses.pop() if pauses else 0)

        ask = Ask(caller, request_id, on_answer, before_read)
        if self.target.sequences:  # Each request is a whole sequence.
            sequence = 1 + secrets.randbits(31)
            ask.parameters.update(sequence_id=sequence, sequence_start=True, sequence_end=True)
        try:
            with patience:
                await self._client.infer(self.target, ask)
        except Broken as error:
            raise Fault(Kind.CONNECTION, str(error)) from None
        except Malformed as error:
            raise Fault(Kind.MALFORMED, str(error)) from None
        except Refused as refusal:
            outcome = judge_refusal(refusal, caller, begun=responses > 0)
            if outcome is not Outcome.EXPIRED:
                self.last_rejection = str(refusal)
                heard()
            return outcome
        except trio.Cancelled:
            self.outcomes[Outcome.VERIFIED if responses else Outcome.LEFT] += 1
            raise
        if patience.cancelled_caught and responses < _MOST_RESPONSES:
            return Outcome.EXPIRED if caller.manner is Manner.DEADLINE else Outcome.LEFT
        if responses:
            return Outcome.VERIFIED
        if caller.manner is Manner.CUT_OFF:
            return Outcome.LEFT
        heard()
        return Outcome.EMPTY

    async def _check_released(self) -> Fault | None:
        if self.leftovers is None:
            return None
        fewest, end = math.inf, math.inf
        try:
            while alive := await self.leftovers.alive(self._prefix):
                if len(alive) < fewest:
                    fewest, end = len(alive), trio.current_time() + self.timeout
                elif trio.current_time() > end:
                    detail = f"not released {self.timeout:g} s after its caller left (--timeout)"
                    return Fault(Kind.LEFT_ALIVE, f"request {alive[0]} is {detail}")
                self.on_progress()
                await trio.sleep(_POLL)
        except Unseen as error:
            self.leftovers, self.unseen = None, str(error)
        return None
